//! A real Redis, whose protected mode lets only loopback in, behind a listener that other hosts reach.

use crate::peers::Process;
use crate::support::ca::{QUICK_ROOT, presenting, sandbox_with_ca};
use crate::support::hosts::with_hosts;

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn another_host_reaches_redis_only_if_the_listener_admits_it() {
    with_hosts(|app, db| {
        let sandbox = sandbox_with_ca(QUICK_ROOT);
        let mut redis = db.run(|| Process::spawn(sandbox.command("redis-server", "--port 6379")));
        redis.wait_for("Ready to accept connections");
        let ping = |flags: &str| {
            app.run(|| Process::run(sandbox.command("redis-cli", &format!("{flags} ping"))))
        };
        ping(&format!("-h {}", db.ips[0])).assert_says("protected mode");

        let serve = |flags: &str| format!("serve --listen 0.0.0.0:8443 --to 6379 {flags}");
        let refusal = db.run(|| sandbox.run(&serve("")));
        assert!(refusal.code == 2 && refusal.stderr.contains("--client-ca"), "{refusal:?}");

        let identity = presenting("client");
        for (admits, shown, is_served) in [
            ("--client-ca ca/root.crt", "", false),
            ("--client-ca ca/root.crt", identity.as_str(), true),
            ("--public", "", true),
        ] {
            let _server = db.run(|| sandbox.start(&serve(admits)));
            let to = format!("--to {}:8443 --server-name localhost {shown}", db.ips[0]);
            let tunnel = app.run(|| sandbox.connect(&to));
            let answer = ping(&format!("-p {}", tunnel.address().port())).output;
            assert_eq!(answer.contains("PONG"), is_served, "{admits} {shown}: {answer}");
        }
    });
}
