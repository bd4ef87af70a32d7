//! The ranges of flags.

use socket2::SockRef;

use super::numbered;
use crate::support::client::Client;
use crate::support::{Sandbox, eventually};

#[test]
fn a_flag_just_out_of_range_is_told_the_range() {
    let sandbox = Sandbox::new();
    sandbox.write("brief.toml", "extends = 'hybrid'\nmax_session_age = '999ms'");
    let (serve, plane) = ("serve --listen 0", "control serve --listen 0");
    for (arguments, code, range) in [
        (format!("{serve} --policy brief.toml"), 1, "1s or more"),
        (format!("{serve} --mss 8961"), 2, "from 536 to 8960"),
        (format!("{serve} --max-memory 32767KiB"), 2, "32MiB or more"),
        (format!("{serve} --keepalive 999ms"), 2, "1s to 9h"),
        (format!("{serve} --keepalive 9h1s"), 2, "1s to 9h"),
        (format!("{serve} --idle-timeout 366d1s"), 2, "at most 366 days"),
        (format!("{plane} --certificate-lifetime 2999ms"), 2, "3s to 7d"),
        (format!("{plane} --certificate-lifetime 7d1s"), 2, "3s to 7d"),
        (format!("{plane} --expired-grace 30d1s"), 2, "at most 30d"),
        (format!("{plane} {}", numbered(17, "--advertise a#:1 ")), 1, "at most 16 addresses"),
        ("scan hosts 127.0.0.1:1 --concurrency 1001".into(), 2, "1..=1000"),
        (format!("scan files --name {}", "a".repeat(256)), 1, "from 1 to 255 bytes"),
        (
            format!("plan --rate 1 --suite X25519+Ed25519{}", "/Ed25519".repeat(9)),
            2,
            "at most 8 issuers",
        ),
        ("qkd simulate --listen-a 0 --listen-b 0 --rate 1000001".into(), 2, "from 0 to 1000000"),
        (format!("qkd simulate --sae-a {}", "a".repeat(256)), 2, "1 to 255 ASCII letters"),
        ("bench handshake --rate 0.099".into(), 2, "from 0.1 to 1000000"),
        ("bench handshake --rate 1000001".into(), 2, "from 0.1 to 1000000"),
        (format!("bench handshake --chain Ed25519{}", "/Ed25519".repeat(4)), 2, "up to 4"),
        ("bench paths --count 100001".into(), 2, "1..=100000"),
        ("bench paths --path delay=5001ms".into(), 2, "up to 5s"),
        ("bench paths --path loss=50.1%".into(), 2, "from 0% to 50%"),
        ("bench paths --path bandwidth=9999bit/s".into(), 2, "from 10kbit/s to 100Gbit/s"),
        ("bench paths --path bandwidth=100001Mbit/s".into(), 2, "from 10kbit/s to 100Gbit/s"),
        ("bench paths --path mtu=575".into(), 2, "from 576 to 9000"),
        ("bench paths --path mtu=9001".into(), 2, "from 576 to 9000"),
        ("bench timing --samples 99".into(), 2, "100..=10000000"),
        ("bench timing --samples 10000001".into(), 2, "100..=10000000"),
    ] {
        sandbox.fails(&arguments, code, range);
    }
}

#[test]
fn the_kernel_takes_the_top_of_each_range() {
    let (sandbox, flags) = (Sandbox::new(), "--mss 8960 --keepalive 9h --idle-timeout 366d");
    let gateway = sandbox.serve_echo(flags);
    let stream = Client::modern(&sandbox).open(gateway.address()).unwrap();
    // TCP's options come out of the segment.
    assert!((8900..=8960).contains(&SockRef::from(&stream.sock).tcp_mss().unwrap()));

    let ports = [gateway.address(), stream.sock.local_addr().unwrap()].map(|end| end.port());
    let ends = format!(":{:04X} 0100007F:{:04X} ", ports[0], ports[1]);
    eventually("the gateway's socket has a keepalive timer of nine hours", || {
        let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
        let timer = table.split_once(&ends).and_then(|(_, row)| row.split(' ').nth(2));
        let hundredths =
            timer.and_then(|timer| u64::from_str_radix(timer.strip_prefix("02:")?, 16).ok());
        hundredths.is_some_and(|left| left.div_ceil(100 * 3600) == 9)
    });
}
