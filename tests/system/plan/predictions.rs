//! The planner's counts, beside those of the kernel's TCP and of OpenSSH.

use serde_json::Value;

use crate::gateway::network_path::columns;
use crate::peers::Process;
use crate::peers::openssh;
use crate::support::Sandbox;
use crate::support::relay::Counter;

fn predicted(suite: &str, tcp: &str) -> Value {
    let (sandbox, hosts) = (Sandbox::new(), "host = [{name = 'a'}, {name = 'b'}]");
    let demand = "demand = [{from = 'a', to = 'b', suite = 's', rate = 1}]";
    let scenario = format!("{hosts}\n{demand}\n[tcp]\n{tcp}\n[[suite]]\nname = 's'\n{suite}");
    sandbox.write("plan.toml", scenario);
    sandbox.json("plan plan.toml")["demands"][0].take()
}

#[test]
#[ignore = "needs root; run scripts/ci/system-tests"]
fn round_trips_are_predicted_exactly() {
    for (group, chain, mutual, mtu, control) in [
        ("X25519MLKEM768", "ML-DSA-44/ML-DSA-44/ML-DSA-44", false, 1500, None),
        ("X25519MLKEM768", "ML-DSA-87/ML-DSA-87/ML-DSA-87", true, 1500, Some("reno")),
        ("X25519HQC3", "ML-DSA-87/ML-DSA-87/ML-DSA-87", true, 1500, None),
        ("X25519HQC3", "ML-DSA-87/ML-DSA-87/ML-DSA-87", true, 700, Some("reno")),
    ] {
        let (leaf, issuers) = chain.split_once('/').unwrap();
        let suite = format!(
            "key_exchange = '{group}'\nsignature = '{leaf}'\nissuers = {:?}\nclient_auth = {mutual}",
            Vec::from_iter(issuers.split('/'))
        );
        let control_flag = control.map(|name| format!("--congestion-control {name}"));
        let arguments = format!(
            "--path delay=100ms,mtu={mtu} --group {group} --chain {chain} --count 3 --rate 5 {} {}",
            if mutual { "--mutual" } else { "" },
            control_flag.unwrap_or_default()
        );
        let measured = columns(&arguments, ["round_trips", "congestion_control"]);
        let used = &measured[0][1];
        assert!(control.is_none_or(|name| used == name));
        for (row, window) in [(1, "10"), (2, "'auto'")] {
            let tcp = format!(
                "mss = {}\ninitial_window = {window}\ncongestion_control = {used}",
                mtu - 52
            );
            let wanted = &measured[row][0];
            assert_eq!(&predicted(&suite, &tcp)["round_trips"], wanted, "{arguments} {window}");
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_bytes_of_a_login_are_within_three_percent_of_opensshs() {
    let sandbox = Sandbox::new();
    openssh::make_key(&sandbox, "user");
    let keys = sandbox.path("user.pub");
    let (_sshd, address) = openssh::serve(
        &sandbox,
        &format!("-o StrictModes=no -o ForceCommand=true -o AuthorizedKeysFile={}", keys.display()),
    );
    let counter = Counter::before(address);
    let known = format!("[127.0.0.1]:{} {}", counter.address.port(), sandbox.read("host.pub"));
    sandbox.write("known", known);
    for exchange in ["curve25519-sha256", "sntrup761x25519-sha512@openssh.com"] {
        let options = "-F none -i user -o UserKnownHostsFile=known -o IdentitiesOnly=yes";
        let to = format!("-p {} 127.0.0.1 true", counter.address.port());
        let ssh = sandbox.command("ssh", &format!("{options} -o KexAlgorithms=^{exchange} {to}"));
        Process::run(ssh).assert_success();
        let cycles = "cycles = { keygen = 1, encaps = 1, decaps = 1 }";
        let suite = format!(
            "protocol = 'ssh'\nkey_exchange = '{exchange}'\nsignature = 'ssh-ed25519'\nclient_auth = true\n{cycles}"
        );
        let demand = predicted(&suite, "");
        let predicted = ["up", "down"].map(|way| demand[format!("payload_bytes_{way}")].as_f64());
        let (predicted, measured) = (predicted.map(Option::unwrap), counter.take());
        println!("{exchange}: predicted {predicted:?}, measured {measured:?}");
        let ratio = predicted.iter().sum::<f64>() / measured.iter().sum::<f64>();
        assert!((ratio - 1.0).abs() < 0.03);
    }
}
