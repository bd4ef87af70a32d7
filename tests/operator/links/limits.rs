//! A client that goes just past what a link allows.

use std::io::{Read, Write};
use std::time::Instant;

use hyper::Request;
use rustix::process::Signal;

use super::bad_peer::{Rogue, rekey_request};
use super::{Ends, open};
use crate::limits::frames::{DATA, FLOW_CONTROL_ERROR, Frames, REFUSED_STREAM};
use crate::limits::memory::{flooder, stall_until_dropped};
use crate::support::client::{Abilities, Client, tcp};
use crate::support::relay::Counter;
use crate::support::{Gateway, Sandbox, assert_reason, backend, eventually};

const CONNECT: [(&str, &str); 2] = [(":method", "CONNECT"), (":authority", "upstream:0")];

fn dial(sandbox: &Sandbox, server: &Gateway) -> Frames {
    let (ca, identity, alpn) = ("ca.crt", Some("web.pem"), &["qshield-link/1"]);
    let client = Client::new(sandbox, Abilities { ca, identity, alpn, ..Abilities::default() });
    let mut stream = client.handshake(tcp(server.address()), "db").unwrap();
    let mut notice = [0; 9];
    stream.read_exact(&mut notice).unwrap();
    Frames::new(stream)
}

#[test]
fn a_server_refuses_a_links_513th_stream() {
    let (sandbox, (_service, address)) = (Sandbox::for_links(), backend::silent());
    let server = sandbox.serve_links(address, "");
    let mut link = dial(&sandbox, &server);
    (0..513).for_each(|index| link.open(2 * index + 1, &CONNECT, true));
    assert_eq!(link.next_reset(), (1025, REFUSED_STREAM));
}

#[test]
fn a_link_is_closed_at_its_65_537th_frame_for_no_stream() {
    let (sandbox, (_service, address)) = (Sandbox::for_links(), backend::silent());
    let server = sandbox.serve_links(address, "--keepalive off");
    let mut link = dial(&sandbox, &server);
    // No stream with a lower number can be opened after this one.
    link.open(999_999, &CONNECT, true);
    link.ping().unwrap();
    for index in 0..65_536 {
        link.queue(DATA, 0, 2 * index + 1, &[0]);
        if index % 1024 == 1023 {
            link.ping().unwrap();
        }
    }
    link.queue(DATA, 0, 999_997, &[0]);
    link.flush().unwrap();
    assert_reason(&server.link_line("closed", 0), "link_lost", "excessive load");
}

#[test]
fn a_stream_with_over_1_mib_unread_is_reset() {
    // With its backlog full the service is never reached, so the gateway reads nothing.
    let (sandbox, (service, address)) = (Sandbox::new(), backend::dead());
    service.listen(0).unwrap();
    let _queued = tcp(address);
    sandbox.link_files();
    let server = sandbox.serve_links(address, "--dial-timeout 1h");
    let mut link = dial(&sandbox, &server);
    link.ping().unwrap();
    link.acknowledge_settings();
    for (stream, bytes) in [(1, 1 << 20), (3, (1 << 20) + 1)] {
        link.open(stream, &CONNECT, true);
        vec![0; bytes].chunks(16 << 10).for_each(|chunk| link.queue(DATA, 0, stream, chunk));
    }
    assert_eq!(link.next_reset(), (3, FLOW_CONTROL_ERROR));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_requests_headers_on_a_link_have_16_kib() {
    let sandbox = Sandbox::for_links();
    let server = sandbox.serve_links(backend::echo(), "");
    let rogue = Rogue::dial(&sandbox, server.address()).await;
    // HTTP/2 counts 32 bytes more for each header.
    let rest: usize =
        CONNECT.iter().chain([&("a", "")]).map(|(name, value)| name.len() + value.len() + 32).sum();
    for (bytes, status) in [((16 << 10) - 1, 200), ((16 << 10) + 1, 431)] {
        let request = Request::connect("upstream:0").header("a", "a".repeat(bytes - rest));
        assert_eq!(rogue.ask(request.body(()).unwrap()).await.0.status(), status);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_server_takes_16_rekeys_at_once_and_then_20_a_second() {
    let sandbox = Sandbox::for_links();
    let server = sandbox.serve_links(backend::echo(), "");
    let rogue = Rogue::dial(&sandbox, server.address()).await;
    // One for the wrong session counts, and is refused with 409 before it costs a handshake.
    let (began, mut counted) = (Instant::now(), 0);
    for _ in 0..1000 {
        match rogue.ask(rekey_request("9")).await.0.status().as_u16() {
            409 => counted += 1,
            status => {
                assert_eq!(status, 429);
                assert!((16..=17 + began.elapsed().as_millis() / 50).contains(&counted));
                return;
            }
        }
    }
    panic!("no re-key was refused");
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn a_second_link_is_closed_after_60_idle_seconds() {
    let sandbox = Sandbox::with_own_clock();
    sandbox.link_files();
    let ends = Ends::with(&sandbox, backend::echo(), "--keepalive off", "--keepalive off");
    drop(Vec::from_iter((0..257).map(|_| ends.open())));
    ends.client.wait_for_metric("qshield_connections_live", "", 0);
    // A link notes its last use when it next wakes, as it does for a reload.
    ends.client.reload();
    ends.client.wait_for_metric("qshield_reloads_total", "", 1);
    sandbox.set_clock("+61");
    ends.open();
    assert_eq!(ends.client.link_line("closed", 0)["outcome"], "ok");
    assert_eq!(ends.server.handshakes(), 2);
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn a_rekey_that_stalls_is_given_up_after_two_minutes() {
    let sandbox = Sandbox::with_own_clock();
    let ca = sandbox.link_files();
    let server = sandbox.serve_links(backend::echo(), "--keepalive off");
    let path = Counter::before(server.address());
    let client = sandbox.dial_links(path.address, "--keepalive off");
    let _stream = open(&client);
    server.signal(Signal::STOP);
    path.take();
    ca.client("web.pem", "web");
    client.reload();
    eventually("the re-key begins", || path.take()[0] > 0.0);
    sandbox.set_clock("+120");
    client.admin("/healthz");
    let failure = client.link_line("rekey_failed", 0);
    assert_reason(&failure, "handshake_timeout", "stalled for 120 seconds");
}

#[test]
fn past_max_memory_stalled_streams_are_dropped_and_their_link_goes_on() {
    let sandbox = Sandbox::for_links();
    let ends = Ends::with(&sandbox, flooder(), "", "--max-memory 32MiB");
    stall_until_dropped(&ends.client, 40, || tcp(ends.client.address()));
    assert_eq!(ends.server.handshakes(), 1);
}

#[test]
fn a_stalled_stream_times_out_at_the_end_that_has_its_reader() {
    let sandbox = Sandbox::for_links();
    let ends = Ends::with(&sandbox, flooder(), "--write-timeout 100ms", "--write-timeout 1s");
    let mut stalled = tcp(ends.client.address());
    stalled.write_all(&[0]).unwrap();
    ends.client.assert_outcome("write_timeout", "the client took no data for 1s");
}
