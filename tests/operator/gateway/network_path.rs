//! Large flights, small segments and stalled handshakes.

use std::io::{self, Read};
use std::net::SocketAddr;

use socket2::{SockFilter, SockRef};

use crate::support::backend::{self, Manual};
use crate::support::client::{ping, tcp};
use crate::support::{Fleet, Sandbox, eventually, in_own_network, relay};

const STALLS: &str = "qshield_handshake_stalls_total";
const SECONDARY: &str = "extends = 'hybrid'\nsecondary_key_exchange = 'MLKEM512'";

/// As some firewalls do, it goes silent at a hello that needs a second segment.
fn middlebox(server: SocketAddr) -> SocketAddr {
    backend::with(move |mut client| {
        let mut header = [0; 5];
        client.read_exact(&mut header).unwrap();
        if u16::from_be_bytes([header[3], header[4]]) > 1300 {
            return drop(io::copy(&mut client, &mut io::sink()));
        }
        relay::splice(&header, &client, server);
    })
}

#[test]
fn a_chain_that_will_not_fit_is_named_at_start_with_the_flag() {
    let sandbox = Sandbox::with_ca();
    sandbox.ok("ca issue --dir ca --usage both --name localhost --out big");
    assert!(!sandbox.serve("").log().contains("round trip"));
    for gateway in [
        sandbox.serve("--cert big.crt --key big.key"),
        sandbox.connect("--to 1 --cert big.crt --key big.key"),
    ] {
        gateway.wait_for("TCP starts with 14480, so a full one with a new peer takes another round trip; `--initial-window auto`");
    }
    sandbox.serve("--mss 600").wait_for("TCP starts with 5880");
    sandbox.fails("serve --initial-window 30", 2, "give auto or off");
    sandbox.fails("serve --mss 535", 2, "from 536 to 8960");
}

#[test]
fn the_clamp_holds_toward_clients_and_upstreams_and_follows_a_reload() {
    let (sandbox, upstream) = (Sandbox::new(), Manual::new());
    let file = |mss: &str| {
        format!(
            "initial_window = 'off'\n[[connect]]\nlisten = 0\nto = '{}'\n{mss}",
            upstream.address
        )
    };
    sandbox.write("gateway.toml", file("mss = 1000"));
    let gateway = sandbox.start("run gateway.toml");
    let sizes = || {
        [tcp(gateway.address()), upstream.accept()]
            .map(|socket| SockRef::from(&socket).tcp_mss().unwrap() <= 1000)
    };
    assert_eq!(sizes(), [true; 2]);
    sandbox.write("gateway.toml", file(""));
    gateway.wait_for("reloaded");
    assert_eq!(sizes(), [false; 2]);
}

#[test]
fn a_stalled_handshake_is_counted_and_goes_on_to_the_next_upstream() {
    let sandbox = Sandbox::new();
    let server = sandbox.serve_echo("");
    let client = sandbox.connect(&format!(
        "--to {} --to {} --handshake-timeout 1s",
        middlebox(server.address()),
        server.address()
    ));
    ping(&mut tcp(client.address())).unwrap();
    client.wait_for("if the path drops large packets, set `mss`");
    client.wait_for_metric(STALLS, "role=\"client\",cause=\"silence\"", 1);
}

#[test]
fn after_a_stall_the_secondary_group_is_tried_and_then_goes_first() {
    let sandbox = Sandbox::new();
    sandbox.write("secondary.toml", SECONDARY);
    sandbox.write("servers.toml", SECONDARY);
    let server = sandbox.serve_echo("--policy servers.toml");
    let connect = |to: SocketAddr| {
        sandbox.connect(&format!("--to {to} --policy secondary.toml --handshake-timeout 1s"))
    };
    let (direct, hindered) = (connect(server.address()), connect(middlebox(server.address())));
    for client in [&direct, &hindered, &hindered] {
        ping(&mut tcp(client.address())).unwrap();
    }
    hindered.wait_for("stalled, so new handshakes offer the secondary group MLKEM512");
    server.wait_for_metric("qshield_handshakes_total", "group=\"X25519MLKEM768\"", 1);
    server.wait_for_metric("qshield_handshakes_total", "group=\"MLKEM512\"", 2);
    assert_eq!(
        (hindered.metric(STALLS, ""), hindered.metric("qshield_secondary_handshakes_total", "")),
        (1, 2)
    );

    // A server that no longer takes it is asked in the usual way again, which here stalls.
    sandbox.write("servers.toml", "extends = 'hybrid'");
    server.wait_for("reloaded");
    assert!(ping(&mut tcp(hindered.address())).is_err());
    hindered.wait_for_metric(STALLS, "", 2);
}

#[test]
fn no_other_group_follows_a_refusal_or_a_policy_that_names_none() {
    let sandbox = Sandbox::new();
    sandbox.write("secondary.toml", SECONDARY);
    let server = sandbox.serve_echo("--policy compatible");
    let hangs_up = backend::with(drop);
    for (to, policy) in [(middlebox(server.address()), "compatible"), (hangs_up, "secondary.toml")]
    {
        let client =
            sandbox.connect(&format!("--to {to} --policy {policy} --handshake-timeout 500ms"));
        assert!(ping(&mut tcp(client.address())).is_err());
        assert_eq!(client.metric("qshield_handshakes_total", ""), 1);
    }
    assert_eq!(server.metric("qshield_handshakes_total", ""), 0);
    sandbox.write("classical.toml", "extends = 'compatible'\nsecondary_key_exchange = 'X25519'");
    sandbox.fails(
        "policy show classical.toml",
        1,
        "X25519 is classical, and anyone on the path could force it",
    );
}

#[test]
#[ignore = "needs a network namespace; run scripts/ci/system-tests"]
fn segments_that_vanish_are_counted_here_and_at_the_control_plane() {
    in_own_network("", || {
        let (fleet, hole) = (Fleet::new(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
        // Load the length; past 200 bytes, drop.
        let filter = [(0x80, 0, 0, 0), (0x25, 0, 1, 200), (0x06, 0, 0, 0), (0x06, 0, 0, u32::MAX)];
        SockRef::from(&hole)
            .attach_filter(
                &filter.map(|(code, yes, no, value)| SockFilter::new(code, yes, no, value)),
            )
            .unwrap();
        let to = hole.local_addr().unwrap();
        let client = fleet
            .join("app", &format!("connect --listen 0 --admin 0 --to {to} --handshake-timeout 1s"));
        assert!(ping(&mut tcp(client.address())).is_err());
        client.wait_for_metric(STALLS, "cause=\"unacknowledged\"", 1);
        let resent = client.metric("qshield_retransmissions_total", "role=\"client\"");
        eventually("the control plane has the counts", || {
            // A preview asks every node for its report.
            fleet.run("preview hybrid");
            let node = fleet.node("app");
            node["handshake_stalls"] == 1 && node["retransmissions"] == resent
        });
        assert!(resent > 0);
    });
}
