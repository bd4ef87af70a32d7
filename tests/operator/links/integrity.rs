//! Streams stay whole through many re-keys.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use aws_lc_rs::digest::{Context, SHA256};

use super::{Ends, HQC, ML_KEM};
use crate::support::{Sandbox, backend, eventually, in_own_network};

const STREAMS: u64 = 100;
const REKEYS: usize = 200;

/// Sends seeded bytes until told to stop. Gives their hash and their count.
fn pour(mut stream: &TcpStream, seed: u64, stop: &AtomicBool) -> (Vec<u8>, usize) {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize
    };
    let noise: Vec<u8> = (0..1 << 16).map(|_| next() as u8).collect();
    let (mut hash, mut count) = (Context::new(&SHA256), 0);
    while !stop.load(Relaxed) {
        let chunk = &noise[next() % 40_000..][..1 + next() % 20_000];
        // One stream is enough to fill small buffers, and the pauses leave time for the re-keys.
        let chunk = if seed == 0 { chunk } else { &chunk[..chunk.len().div_ceil(16)] };
        stream.write_all(chunk).unwrap();
        hash.update(chunk);
        count += chunk.len();
        std::thread::sleep(Duration::from_millis(next() as u64 % if seed == 0 { 10 } else { 200 }));
    }
    stream.shutdown(Shutdown::Write).unwrap();
    (hash.finish().as_ref().to_vec(), count)
}

fn hash_to_the_end(mut stream: &TcpStream) -> io::Result<(Vec<u8>, usize)> {
    let (mut hash, mut count, mut buffer) = (Context::new(&SHA256), 0, vec![0; 1 << 16]);
    while let read @ 1.. = stream.read(&mut buffer)? {
        hash.update(&buffer[..read]);
        count += read;
    }
    Ok((hash.finish().as_ref().to_vec(), count))
}

/// Moves the link to the other group each time: at the client's wish, the server's, and both.
fn rekey_back_and_forth(sandbox: &Sandbox, ends: &Ends) {
    let rounds = [[HQC, ML_KEM], [ML_KEM, HQC]].into_iter().cycle().take(REKEYS);
    for (round, groups) in rounds.enumerate() {
        let (only, either) = (&groups[..1], &groups[..]);
        let changes = match round * 3 / REKEYS {
            0 => vec![("web", &ends.client, only)],
            1 => vec![("db", &ends.server, only)],
            _ => vec![("web", &ends.client, either), ("db", &ends.server, either)],
        };
        // The end that stops choosing allows both groups again, as it did at first.
        if let (1, 0) = (round * 3 / REKEYS, round.saturating_sub(1) * 3 / REKEYS) {
            let reloads = ends.client.metric("qshield_reloads_total", "ok");
            sandbox.set_policy("web", &[groups[1], groups[0]], "drain = '1h'");
            ends.client.reload();
            eventually("it reloads", || {
                ends.client.metric("qshield_reloads_total", "ok") > reloads
            });
        }
        for (name, _, groups) in &changes {
            sandbox.set_policy(name, groups, "drain = '1h'");
        }
        changes.iter().for_each(|(_, gateway, _)| gateway.reload());
        for end in ends.both() {
            eventually(&format!("round {round} ends on {}", groups[0]), || {
                end.metric("qshield_link_rekeys", &format!("link=\"1\",group=\"{}\"", groups[0]))
                    > 0
            });
        }
    }
}

#[test]
fn a_hundred_streams_stay_whole_through_two_hundred_rekeys() {
    let sandbox = Sandbox::for_links();
    let ends = Ends::new(&sandbox, backend::echo());
    let (streams, stop) =
        (Vec::from_iter((0..STREAMS).map(|_| ends.open())), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let running = Vec::from_iter(streams.iter().zip(0..).map(|(stream, seed)| {
            let stop = &stop;
            (scope.spawn(move || pour(stream, seed, stop)), scope.spawn(|| hash_to_the_end(stream)))
        }));
        let rekeyed = scope.spawn(|| rekey_back_and_forth(&sandbox, &ends)).join();
        stop.store(true, Relaxed);
        rekeyed.unwrap();
        let mut total = 0;
        for (sent, received) in running {
            let sent = sent.join().unwrap();
            assert!(sent.1 > 0 && sent == received.join().unwrap().unwrap());
            total += sent.1;
        }
        println!("{total} bytes went each way");
    });
    for end in ends.both() {
        assert!(end.metric("qshield_link_rekeys", "") >= REKEYS as u64);
        end.wait_for_metric("qshield_connections_total", "\"ok\"", STREAMS);
        assert_eq!(end.log().matches("\"change\":\"opened\"").count(), 1);
    }
    let asked = |cause: &str| ends.client.log().matches(&format!("\"cause\":\"{cause}\"")).count();
    assert!(asked("policy") >= REKEYS / 3 && asked("peer") >= REKEYS / 3);
}

#[test]
#[ignore = "needs a network namespace; run scripts/ci/system-tests"]
fn and_with_4_kib_socket_buffers() {
    let setup = "ip link set lo mtu 1500; for way in r w; do echo 4096 4096 4096 > /proc/sys/net/ipv4/tcp_${way}mem; done";
    in_own_network(setup, a_hundred_streams_stay_whole_through_two_hundred_rekeys);
}
