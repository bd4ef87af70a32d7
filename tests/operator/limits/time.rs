//! Limits of time that no setting shortens, passed by moving the clock.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use serde_json::json;

use super::numbered;
use crate::http::proxy::PUBLIC;
use crate::support::backend::{self, Manual};
use crate::support::client::{read_until_reset, tcp};
use crate::support::http::{read_answer, read_head, send};
use crate::support::qkd::Simulator;
use crate::support::{Sandbox, column, relay};

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn a_connection_to_the_admin_listener_has_10_seconds() {
    let sandbox = Sandbox::with_own_clock();
    // One thread takes them in order, so an answer shows that the silent one's time has begun.
    let gateway = sandbox.serve("--workers 1");
    let silent = tcp(gateway.admin_address());
    gateway.admin("/healthz");
    sandbox.set_clock("+10");
    gateway.admin("/healthz");
    // Too short for a longer limit to run out meanwhile.
    silent.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
    assert!(read_until_reset(silent).is_empty());
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn a_connection_to_a_simulated_key_manager_has_10_seconds() {
    let sandbox = Sandbox::with_own_clock();
    let simulator = Simulator::start(&sandbox, ["a", "b"], "");
    let _silent = tcp(simulator.a.address);
    simulator.a.stock(&sandbox);
    sandbox.set_clock("+10");
    simulator.a.stock(&sandbox);
    simulator.process.wait_for("its request wasn't over within 10 seconds");
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn an_upstream_connection_takes_requests_for_a_minute_and_a_client_idles_for_75_seconds() {
    let (sandbox, service) = (Sandbox::with_own_clock(), Manual::new());
    let gateway = sandbox.serve_http(service.address, PUBLIC);
    let (mut client, mut upstreams) = (sandbox.open(&gateway, None), Vec::new());
    for (index, (clock, is_new)) in [("+0", true), ("+50", false), ("+60", true)].iter().enumerate()
    {
        sandbox.set_clock(clock);
        send(&mut client, "GET /", "").unwrap();
        upstreams.extend(is_new.then(|| service.accept()));
        let upstream = upstreams.last_mut().unwrap();
        read_head(upstream).unwrap();
        upstream.write_all(b"HTTP/1.1 204 \r\n\r\n").unwrap();
        assert_eq!(read_answer(&mut client).unwrap().code, 204);
        gateway.access(index);
    }
    // A client then has three seconds to close by itself.
    sandbox.set_clock(&format!("+{}", 60 + 75 + 3));
    let _waking = tcp(gateway.address());
    assert_eq!(gateway.outcome("idle_timeout")["reason"], "idle for 1m 15s");
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn a_files_keys_and_its_code_have_20_seconds_each() {
    let sandbox = Sandbox::with_own_clock();
    sandbox.ok("key generate --algorithm Ed25519 --out a.key");
    sandbox.write("a.py", numbered(1000, "x# = 1\n"));
    sandbox.step_clock(21.0);
    let scan = sandbox.json("scan files a.key a.py");
    assert_eq!(column(&scan["findings"], "risk"), json!(["unknown", "unknown"]));
    assert!(scan["findings"].to_string().contains("over 20 s to open"));
    assert!(scan["findings"].to_string().contains("parsing took over 20 s"), "{scan}");
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn a_survey_stops_after_12_timeouts_time() {
    let (sandbox, elsewhere) = (Arc::new(Sandbox::with_own_clock()), Sandbox::new());
    let gateway = elsewhere.serve("--policy compatible");
    let probes = Arc::new(AtomicUsize::new(0));
    let (clock, counted, server) = (sandbox.clone(), probes.clone(), gateway.address());
    let slow = backend::with(move |client| {
        clock.set_clock(&format!("+{}m", 59 * (counted.fetch_add(1, SeqCst) + 1)));
        relay::carry(&client, server, &Default::default());
    });
    let scan = sandbox.json(&format!("scan hosts tls://{slow} --timeout 1h"));
    assert_eq!(scan["findings"][0]["supported"]["complete"], false, "{scan}");
    // The survey begins once the first probe is answered.
    assert_eq!(probes.load(SeqCst), 1 + 13);
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn the_timing_screen_takes_fewer_samples_after_a_minute() {
    let sandbox = Sandbox::with_own_clock();
    // A call takes two readings, so three batches of 100 calls just pass a minute.
    sandbox.step_clock(0.101);
    let report = sandbox.json("bench timing --algorithm ML-KEM-512 --samples 1000");
    assert_eq!(report["results"][0]["samples"], 200, "{report}");
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn a_benchmark_goes_on_without_a_servers_close() {
    let (sandbox, (_service, address)) = (Sandbox::with_own_clock(), backend::silent());
    let server = sandbox.serve(&format!(
        "--to {address} --policy compatible --handshake-timeout 1h --dial-timeout 1h"
    ));
    sandbox.set_clock("+0 x50");
    let report = sandbox.json(&format!(
        "bench handshake --to {} --ca home/local-ca/ca.crt --count 5 --duration 1h --timeout 1h",
        server.address()
    ));
    assert_eq!(column(&report["results"], "completed"), json!([5, 5]));
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn a_keyrings_lock_is_waited_for_a_minute() {
    let sandbox = Sandbox::with_own_clock();
    sandbox.ok("key rotate ring --algorithm encryption");
    let (folder, before) = (std::fs::File::open(sandbox.path(".")).unwrap(), sandbox.bytes("ring"));
    folder.lock().unwrap();
    sandbox.set_clock("+0 x30");
    let start = Instant::now();
    sandbox.fails("key rotate ring", 1, "another process keeps its folder locked");
    assert!(start.elapsed() * 30 >= Duration::from_mins(1));
    assert_eq!(sandbox.bytes("ring"), before);
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn a_cas_lock_is_waited_for_a_minute() {
    let sandbox = Sandbox::with_own_clock();
    sandbox.ok("ca init --dir ca --root-algorithm ML-DSA-65");
    let folder = std::fs::File::open(sandbox.path("ca")).unwrap();
    folder.lock().unwrap();
    sandbox.set_clock("+0 x30");
    let (start, issue) = (Instant::now(), "ca issue --dir ca --usage both --name a.test --out a");
    sandbox.fails(issue, 1, "another process keeps it locked");
    assert!(start.elapsed() * 30 >= Duration::from_mins(1));
    drop(folder);
    sandbox.ok(issue);
}
