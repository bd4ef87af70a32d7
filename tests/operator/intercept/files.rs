//! What a file may say, with no privileges.

use crate::support::{Finished, Sandbox};

const TLS: &str = "[intercept]\nca = 'ca.crt'\ncert = 'app.crt'\n";

fn outbound(address: &str) -> String {
    format!("[[intercept.outbound]]\naddress = {address}\nnode = 'db.test'\n")
}

fn inbound(address: &str, rest: &str) -> String {
    format!("[[intercept.inbound]]\naddress = {address}\nallow = 'app.test'\n{rest}\n")
}

#[test]
fn rules_hold_only_parsed_addresses_and_touch_one_table() {
    let sandbox = Sandbox::new();
    let from = "from = ['10.1.2.3/16', '10.1.9.0/24', 'fd00::/8']";
    let rules = outbound("['[::ffff:10.0.0.2]:5432', '[FD00:0::2%7]:80']")
        + &inbound("'10.0.0.1:25'", from);
    sandbox.write("q.toml", format!("{TLS}mark = 0x20\n{rules}"));
    let script = sandbox.ok("intercept print q.toml");
    let elements = Vec::from_iter(script.lines().filter_map(|line| line.strip_prefix("\t\t\t")));
    assert_eq!(elements, ["10.0.0.2 . 5432", "10.1.0.0/16 . 10.0.0.1 . 25", "fd00::2 . 80"]);
    assert!(script.contains("meta mark 32 return") && !script.contains(".test"));
    let outermost = script.lines().filter(|line| line.starts_with(char::is_alphabetic));
    assert!(outermost.eq([
        "table inet qshield",
        "delete table inet qshield",
        "table inet qshield {"
    ]));
    assert_eq!(sandbox.json("intercept print q.toml")["script"], script);
}

#[test]
fn a_mistake_names_its_line_and_the_mend() {
    let (sandbox, db) = (Sandbox::new(), "'10.0.0.2:5432'");
    let ports =
        |count| format!("{:?}", Vec::from_iter((1..=count).map(|port| format!("10.0.0.2:{port}"))));
    let networks =
        format!("from = {:?}", Vec::from_iter((0..=100).map(|last| format!("10.0.0.{last}"))));
    for (rules, message) in [
        (outbound("'db:5432'"), "5: `address`: \"db:5432\" isn't IP:PORT"),
        (outbound("'10.0.0.2:1 }; flush ruleset'"), "isn't IP:PORT"),
        (outbound("'10.0.0.2:0'"), "isn't where other hosts reach"),
        (inbound("'127.0.0.1:80'", ""), "isn't where other hosts reach"),
        (inbound("'[::ffff:127.0.0.1]:80'", ""), "isn't where other hosts reach"),
        (inbound("'0.0.0.0:80'", ""), "isn't where other hosts reach"),
        (inbound("'[fe80::1]:80'", ""), "isn't where other hosts reach"),
        (inbound("'10.0.0.1:302'", ""), "port 302 is the sidecar's own"),
        (
            inbound("'[fd00::1]:80'", "from = '10.0.0.0/8'"),
            "7: `from`: it has no network in the family",
        ),
        (inbound(db, &networks), "at most 100 networks"),
        (format!("[[intercept.inbound]]\naddress = {db}"), "in `allow` the nodes"),
        (format!("[[intercept.outbound]]\naddress = {db}"), "in `node` the name"),
        (outbound(db).repeat(2), "8: `address`: 10.0.0.2:5432 is listed twice"),
        (outbound(&ports(501)), "over the limit of 500 addresses"),
        (format!("mark = 0\n{}", outbound(db)), "other than 0"),
        (format!("inbound_port = 301\n{}", outbound(db)), "different ports"),
        ("order_ports = 1".to_owned(), "it goes with `orders = true`"),
        ("orders = true".to_owned(), "enrol this node with --join"),
        (String::new(), "nothing to intercept"),
    ] {
        sandbox.write("q.toml", format!("{TLS}{rules}"));
        sandbox.fails("intercept print q.toml", 1, message);
    }
    sandbox.write("q.toml", format!("{TLS}{}", outbound(&ports(500))));
    sandbox.ok("intercept print q.toml");
    sandbox.write("q.toml", format!("[intercept]\nca = 'ca.crt'\n{}", outbound(db)));
    sandbox.fails("run q.toml", 1, "both ends must prove who they are");
    sandbox.write("q.toml", "[[serve]]\nlisten = 0");
    sandbox.fails("intercept print q.toml", 1, "has no [intercept] table");
}

#[test]
fn the_example_has_both_directions() {
    let sandbox = Sandbox::new();
    sandbox.write("q.toml", include_str!("../../../examples/sidecar.toml"));
    let script = sandbox.ok("intercept print q.toml");
    assert!(script.contains("10.0.0.0/24 . 10.0.0.3 . 5432") && script.contains("fd00::4 . 6379"));
}

#[test]
fn a_missing_nft_is_named() {
    let sandbox = Sandbox::new();
    sandbox.write("q.toml", format!("{TLS}{}", outbound("'10.0.0.2:5432'")));
    let mut apply = sandbox.qshield("intercept apply q.toml");
    apply.env("PATH", sandbox.path("none"));
    let done = Finished::run(apply);
    assert!(done.code == 1 && done.stderr.contains("install nftables"), "{done:?}");
}
