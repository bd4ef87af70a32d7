//! Peers that don't read: the budgets for a connection and for the process, and `write_timeout`.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::frames::{DATA, Frames, SETTINGS};
use crate::http::proxy::{ENDLESS, PUBLIC, SWITCHING, WEBSOCKET};
use crate::support::backend::{self, Manual};
use crate::support::client::{Abilities, Client, ping};
use crate::support::http::{ask, read_head, send};
use crate::support::{Gateway, Sandbox, eventually};

const WINDOW_UPDATE: u8 = 8;
const MIB: u64 = 1 << 20;

fn flood(mut stream: impl Write) {
    while stream.write_all(&[0; 64 << 10]).is_ok() {}
}

/// Only `/small` has an answer that ends. It reads no upload.
fn service() -> SocketAddr {
    backend::with(|mut stream| {
        socket2::SockRef::from(&stream).set_send_buffer_size(64 << 10).unwrap();
        let head = read_head(&mut stream).unwrap_or_default();
        if head.starts_with("GET /small") {
            let _ = stream
                .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\nconnection: close\r\n\r\n");
        } else if head.starts_with("PUT") {
            while matches!(stream.take_error(), Ok(None)) {
                sleep(Duration::from_millis(200));
            }
        } else {
            let start =
                if head.contains("websocket") { SWITCHING } else { "HTTP/1.1 200 OK\r\n\r\n" };
            let _ = stream.write_all(start.as_bytes());
            flood(stream);
        }
    })
}

/// Echoes, unless the first byte is 0.
pub fn flooder() -> SocketAddr {
    backend::with(|stream| {
        socket2::SockRef::from(&stream).set_send_buffer_size(256 << 10).unwrap();
        let mut first = [1];
        if stream.peek(&mut first).is_ok() && first == [0] {
            return flood(stream);
        }
        let _ = std::io::copy(&mut &stream, &mut &stream);
    })
}

/// Opens connections to a [`flooder`] that read nothing, beside a quiet one that must survive.
pub fn stall_until_dropped<S: Read + Write>(gateway: &Gateway, count: usize, open: impl Fn() -> S) {
    allow_many_files();
    let mut quiet = open();
    ping(&mut quiet).unwrap();
    let mut clients = Vec::from_iter((0..count).map(|_| open()));
    for client in &mut clients {
        client.write_all(&[0]).and_then(|()| client.flush()).unwrap();
    }
    gateway.assert_outcome("memory_limit", "one of the largest backlogs");
    eventually("it is within the limit", || used(gateway) < 32 * MIB);
    ping(&mut quiet).unwrap();
    ping(&mut open()).unwrap();
}

fn allow_many_files() {
    let files = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files }).unwrap();
}

fn serve_within(sandbox: &Sandbox, max_memory: &str) -> Gateway {
    serve_to(sandbox, service(), max_memory, "")
}

fn serve_to(sandbox: &Sandbox, to: SocketAddr, max_memory: &str, more: &str) -> Gateway {
    allow_many_files();
    sandbox.configure_http(to, &format!("{more}{PUBLIC}"));
    sandbox.write("q.toml", format!("max_memory = '{max_memory}'\n{}", sandbox.read("q.toml")));
    sandbox.start("run q.toml")
}

/// An HTTP/2 client that offers `window` on each stream, and then reads nothing.
fn stalled(
    sandbox: &Sandbox,
    gateway: &Gateway,
    method: &str,
    streams: u32,
    window: u32,
) -> Frames {
    let client = Client::new(sandbox, Abilities { alpn: &["h2"], ..Abilities::default() });
    let mut frames = Frames::new(client.connect(gateway.address()).unwrap());
    frames.queue(SETTINGS, 0, 0, &[&[0, 4][..], &window.to_be_bytes()].concat());
    frames.queue(WINDOW_UPDATE, 0, 0, &(1u32 << 30).to_be_bytes());
    frames.ping().unwrap();
    frames.acknowledge_settings();
    let head =
        [(":method", method), (":scheme", "https"), (":authority", "localhost"), (":path", "/")];
    (0..streams).for_each(|index| frames.open(2 * index + 1, &head, method == "PUT"));
    if method == "PUT" {
        // Whole stream windows, within the smallest connection window.
        for index in (0..24).cycle().take(24 * 16) {
            frames.queue(DATA, 0, 2 * index + 1, &[0; 16 << 10]);
        }
    }
    let _may_be_dropped = frames.flush();
    frames
}

fn used(gateway: &Gateway) -> u64 {
    gateway.metric("qshield_memory_used_bytes", "")
}

#[test]
fn an_http2_client_that_reads_nothing_holds_little() {
    let sandbox = Sandbox::new();
    let gateway = serve_within(&sandbox, "1Gi");
    assert_eq!(gateway.metric("qshield_memory_limit_bytes", ""), 1 << 30);
    let before = used(&gateway);
    let _client = stalled(&sandbox, &gateway, "GET", 100, 1 << 30);
    gateway.wait_for_metric("qshield_upstream_active", "", 100);
    let mut last = 0;
    eventually("its memory has settled", || {
        sleep(Duration::from_millis(300));
        let now = used(&gateway);
        std::mem::replace(&mut last, now) == now
    });
    assert!((4 * MIB..24 * MIB).contains(&(last - before)), "{} MiB", (last - before) / MIB);
}

#[test]
fn past_max_memory_stalled_http2_clients_are_dropped_and_others_served() {
    for (method, window) in [("GET", 1 << 30), ("GET", 0), ("PUT", 0)] {
        let sandbox = Sandbox::new();
        let gateway = serve_within(&sandbox, "32MiB");
        let mut quiet = sandbox.open(&gateway, None);
        let mut clients = Vec::new();
        while gateway.metric("qshield_connections_total", "memory_limit") < 2 {
            assert!(clients.len() < 60, "{} MiB are in use", used(&gateway) / MIB);
            clients.push(stalled(&sandbox, &gateway, method, 100, window));
            assert_eq!(ask(&mut quiet, "GET /small", "").unwrap().code, 200);
        }
        gateway.assert_outcome("memory_limit", "max_memory is 32 MiB");
        eventually("it is within the limit", || used(&gateway) < 32 * MIB);
        assert_eq!(ask(&mut sandbox.open(&gateway, None), "GET /small", "").unwrap().code, 200);
    }
}

#[test]
fn stalled_responses_from_an_http2_upstream_hold_up_no_other_client() {
    let sandbox = Sandbox::new();
    sandbox.configure_http(service(), PUBLIC);
    sandbox.write("upstream.toml", sandbox.read("q.toml"));
    let upstream = sandbox.start("run upstream.toml");
    let over_http2 = "upstream_tls = {}\nupstream_http = 2\n";
    let gateway = serve_to(&sandbox, upstream.address(), "32MiB", over_http2);
    let _clients = [(); 6].map(|()| stalled(&sandbox, &gateway, "GET", 90, 0));
    gateway.assert_outcome("memory_limit", "one of the largest backlogs");
    eventually("it is within the limit", || used(&gateway) < 32 * MIB);
    assert_eq!(ask(&mut sandbox.open(&gateway, None), "GET /small", "").unwrap().code, 200);
}

#[test]
fn past_max_memory_stalled_tcp_connections_are_dropped_and_quiet_ones_kept() {
    let sandbox = Sandbox::new();
    // With an idle timeout the kernel queues little. Otherwise this would fill the host's `tcp_mem`.
    let gateway =
        sandbox.serve(&format!("--max-memory 32MiB --idle-timeout 1h --to {}", flooder()));
    let client = Client::modern(&sandbox);
    stall_until_dropped(&gateway, 600, || client.connect(gateway.address()).unwrap());
}

#[test]
fn a_write_without_progress_times_out_in_http() {
    let sandbox = Sandbox::new();
    let gateway = sandbox.serve_http(service(), &format!("write_timeout = '300ms'\n{PUBLIC}"));
    let mut quiet = sandbox.open(&gateway, None);
    let _http2 = [0, 1 << 30].map(|window| stalled(&sandbox, &gateway, "GET", 2, window));
    let _http1 = ["", WEBSOCKET].map(|headers| {
        let mut client = sandbox.open(&gateway, None);
        send(&mut client, "GET /", headers).unwrap();
        client
    });
    gateway.wait_for_metric("qshield_timeouts_total", "write", 4);
    gateway.assert_outcome("write_timeout", "the client took no data for 300ms");

    let mut uploader = sandbox.open(&gateway, None);
    send(&mut uploader, "PUT /", ENDLESS).unwrap();
    flood(uploader);
    gateway.wait_for("the upstream took no data for 300ms");
    assert_eq!(ask(&mut quiet, "GET /small", "").unwrap().code, 200);
}

#[test]
fn a_slow_reader_outlasts_write_timeout_until_it_stops() {
    let (sandbox, service) = (Sandbox::new(), Manual::new());
    let gateway = sandbox.serve(&format!("--write-timeout 1s --to {}", service.address));
    let client = Client::modern(&sandbox).connect(gateway.address()).unwrap();
    let mut upstream = service.accept();
    std::thread::spawn(move || flood(client));
    // Too slow for the kernel to make room for another write within the timeout.
    for _ in 0..25 {
        sleep(Duration::from_millis(100));
        upstream.read_exact(&mut [0; 48 << 10]).unwrap();
    }
    assert_eq!(gateway.metric("qshield_connections_live", ""), 1);
    gateway.assert_outcome("write_timeout", "the upstream took no data for 1s");
}

#[test]
fn a_toml_file_of_tiny_entries_is_refused_before_it_is_parsed() {
    let sandbox = Sandbox::new();
    for (text, cause) in [
        (format!("a = [{}]", "1,".repeat(199_998)), "unknown key `a`"),
        (format!("a = [{}]", "1,".repeat(199_999)), "over 200000 keys, tables and list items"),
        ("\n".repeat(1_000_001), "over 1000000 words, marks and line ends"),
    ] {
        sandbox.write("q.toml", text);
        sandbox.fails("run --check q.toml", 1, cause);
    }
}

#[test]
fn routes_share_their_certificates_and_cas() {
    let sandbox = Sandbox::with_ca();
    sandbox.issue("a", "");
    let route = |index| format!("[[serve.route]]\nsni = 'r{index}.test'\nallow = 'c{index}'\n");
    let routes = String::from_iter((0..500).map(route));
    let files = "cert = 'a.crt'\nkey = 'a.key'\nclient_ca = 'a.crt'";
    sandbox.write("q.toml", format!("admin = 0\n[[serve]]\nlisten = 0\n{files}\n{routes}"));
    let each = used(&sandbox.start("run q.toml")) / 500;
    assert!(each < 20 << 10, "{each} bytes for each route");
}
