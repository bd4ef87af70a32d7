//! Bytes and endings, carried faithfully.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::time::Duration;

use socket2::SockRef;

use serde_json::json;

use crate::support::backend::{self, Manual};
use crate::support::client::{Client, Tls, finish, ping, read_until_reset, tcp};
use crate::support::{Gateway, Sandbox, logged};

/// `connect`, and the `serve` that it leads to.
fn tunnel(sandbox: &Sandbox, to: std::net::SocketAddr) -> (Gateway, Gateway) {
    let server = sandbox.serve(&format!("--to {to}"));
    (sandbox.connect(&format!("--to {}", server.address())), server)
}

/// Once nothing more goes through, the gateway is waiting to write upstream.
fn write_until_blocked(Tls { conn, sock }: &mut Tls) {
    sock.set_write_timeout(Some(Duration::from_millis(200))).unwrap();
    while conn.writer().write(&[0; 16_384]).is_ok() && conn.write_tls(sock).is_ok() {}
}

pub(crate) fn reset(socket: std::net::TcpStream) {
    SockRef::from(&socket).set_linger(Some(Duration::ZERO)).unwrap();
}

#[test]
fn large_streams_cross_both_ways_at_once_unchanged() {
    let sandbox = Sandbox::new();
    let (client, server) = tunnel(&sandbox, backend::echo());
    let sent: Vec<u8> = (0..3_000_000u32).flat_map(u32::to_le_bytes).collect();
    std::thread::scope(|scope| {
        for write_size in [1000, 16_385, 1 << 20] {
            let (socket, sent) = (tcp(client.address()), &sent);
            let mut writer = socket.try_clone().unwrap();
            scope.spawn(move || {
                sent.chunks(write_size).for_each(|chunk| writer.write_all(chunk).unwrap());
                writer.shutdown(Shutdown::Write).unwrap();
            });
            scope.spawn(move || {
                let mut received = Vec::new();
                (&socket).read_to_end(&mut received).unwrap();
                assert!(received == *sent);
            });
        }
    });
    let line = server.access(2);
    logged(&line, json!({"outcome": "ok", "bytes_in": sent.len(), "bytes_out": sent.len()}));
}

#[test]
fn each_direction_closes_on_its_own() {
    let (sandbox, service) = (Sandbox::new(), Manual::new());
    let (client, _server) = tunnel(&sandbox, service.address);
    for client_first in [true, false] {
        let (near, far) = (tcp(client.address()), service.accept());
        let (first, second) = if client_first { (near, far) } else { (far, near) };
        for (mut speaker, listener) in [(&first, &second), (&second, &first)] {
            speaker.write_all(b"all of it").unwrap();
            speaker.shutdown(Shutdown::Write).unwrap();
            assert_eq!(io::read_to_string(listener).unwrap(), "all of it");
        }
    }
}

#[test]
fn a_reset_at_either_end_arrives_as_a_reset_after_the_data() {
    let (sandbox, service) = (Sandbox::new(), Manual::new());
    let (client, server) = tunnel(&sandbox, service.address);
    for (index, outcome) in ["upstream_aborted", "client_aborted"].into_iter().enumerate() {
        let (mut near, mut far) = (tcp(client.address()), service.accept());
        far.write_all(b"!").unwrap();
        near.read_exact(&mut [0]).unwrap();
        let (mut quitter, survivor) = if index == 0 { (far, near) } else { (near, far) };
        quitter.write_all(b"partial").unwrap();
        reset(quitter);
        assert_eq!(read_until_reset(survivor), b"partial");
        assert_eq!(server.access(index)["outcome"], outcome);
    }
}

#[test]
fn killing_a_gateway_resets_its_cleartext_program() {
    let (sandbox, service) = (Sandbox::new(), Manual::new());
    for kills_the_client_side in [true, false] {
        let (mut client, mut server) = tunnel(&sandbox, service.address);
        let (near, far) = (tcp(client.address()), service.accept());
        let (victim, mut reader, mut writer) = match kills_the_client_side {
            true => (&mut client, near, far),
            false => (&mut server, far, near),
        };
        writer.write_all(b"the first half").unwrap();
        reader.read_exact(&mut [0; 14]).unwrap();
        victim.kill();
        assert!(read_until_reset(reader).is_empty() && read_until_reset(writer).is_empty());
    }
}

#[test]
fn a_reset_that_a_write_meets_first_is_still_no_clean_end() {
    let (sandbox, service) = (Sandbox::new(), Manual::new());
    let gateway = sandbox.serve(&format!("--to {}", service.address));
    let mut stream = Client::modern(&sandbox).connect(gateway.address()).unwrap();
    let mut far = service.accept();
    far.write_all(b"too large").unwrap();
    stream.read_exact(&mut [0; 9]).unwrap();

    write_until_blocked(&mut stream);
    reset(far);
    assert_eq!(gateway.access(0)["outcome"], "upstream_aborted");
    assert!(read_until_reset(&stream.sock).is_empty());
}

#[test]
fn a_truncated_or_altered_tls_stream_resets_the_service() {
    let (sandbox, service) = (Sandbox::new(), Manual::new());
    let gateway = sandbox.serve(&format!("--to {}", service.address));
    let forged = [&[23, 3, 3, 0, 32][..], &[7; 32]].concat();
    for (index, tail) in [&[][..], &forged[..9], &forged].into_iter().enumerate() {
        let mut stream = Client::modern(&sandbox).connect(gateway.address()).unwrap();
        let far = service.accept();
        stream.write_all(b"DELETE /records").unwrap();
        stream.sock.write_all(tail).unwrap();
        // A whole forged record may have had the gateway reset us already.
        assert!(stream.sock.shutdown(Shutdown::Write).is_ok() || tail == forged);
        assert_eq!(read_until_reset(far), b"DELETE /records");
        assert_eq!(gateway.access(index)["outcome"], "client_aborted");
    }
}

#[test]
fn an_idle_connection_closes_only_if_asked() {
    let sandbox = Sandbox::new();
    let patient = sandbox.serve_echo("");
    let strict = sandbox.serve_echo("--idle-timeout 500ms");
    let mut kept = Client::modern(&sandbox).open(patient.address()).unwrap();
    read_until_reset(Client::modern(&sandbox).connect(strict.address()).unwrap());
    strict.wait_for_metric("qshield_timeouts_total", "idle", 1);
    ping(&mut kept).unwrap();
    finish(&mut kept).unwrap();
}

#[test]
fn keepalive_is_on_unless_switched_off() {
    let sandbox = Sandbox::new();
    for (flags, expected) in [("", true), ("--keepalive off", false)] {
        let gateway = sandbox.serve_echo(flags);
        let stream = Client::modern(&sandbox).open(gateway.address()).unwrap();
        let ends = format!(
            ":{:04X} 0100007F:{:04X}",
            gateway.address().port(),
            stream.sock.local_addr().unwrap().port()
        );
        let mut timer = String::new();
        // The kernel shows timer 1 while it may retransmit, then 2 for keepalive or 0 for none.
        crate::support::eventually("all is acknowledged", || {
            let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
            let row = table.lines().find(|row| row.contains(&ends));
            timer = row.map_or("01", |row| &row.split_whitespace().nth(5).unwrap()[..2]).to_owned();
            timer != "01"
        });
        assert_eq!(timer == "02", expected);
    }
}

#[test]
fn a_slow_steady_download_isnt_idle() {
    let sandbox = Sandbox::new();
    let endless = backend::with(|mut stream| drop(io::copy(&mut io::repeat(0), &mut stream)));
    let gateway = sandbox.serve(&format!("--idle-timeout 2s --to {endless}"));
    let socket = tcp(gateway.address());
    SockRef::from(&socket).set_recv_buffer_size(64 << 10).unwrap();
    let mut stream = Client::modern(&sandbox).handshake(socket, "localhost").unwrap();
    for _ in 0..60 {
        stream.read_exact(&mut [0; 16 << 10]).unwrap();
        // The pace is the point: the kernel's queue would take longer than the timeout to empty.
        std::thread::sleep(Duration::from_millis(50));
    }
    assert_eq!(gateway.metric("qshield_timeouts_total", "idle"), 0);
}

#[test]
fn a_client_that_dies_while_the_service_isnt_reading_frees_its_connection() {
    let (sandbox, service) = (Sandbox::new(), Manual::new());
    let gateway = sandbox.serve(&format!("--to {}", service.address));
    let mut stream = Client::modern(&sandbox).connect(gateway.address()).unwrap();
    let _not_reading = service.accept();
    write_until_blocked(&mut stream);
    reset(stream.sock);
    assert_eq!(gateway.access(0)["outcome"], "client_aborted");
}
