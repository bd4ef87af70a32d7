//! `scan live` on real programs' traffic, in a network of its own.

use std::io::{Read, Write};
use std::net::TcpStream;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::peers::certificates::{Chain, P256, RSA};
use crate::peers::{Process, openssl, python};
use crate::support::{Gateway, Sandbox, backend, eventually, in_own_network, logged};

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn traffic_is_judged_as_it_passes() {
    // A hybrid hello then takes two packets, and DTLS's certificates come in IP fragments.
    in_own_network("ip link set lo mtu 1280", || {
        let sandbox = Sandbox::new();
        let (p256, rsa) = (Chain::uniform(&sandbox, P256), Chain::uniform(&sandbox, RSA));
        let mut watcher =
            Gateway::spawn(sandbox.qshield("scan live --out live.json --interval 1s"));
        watcher.wait_for("watching");

        let mut open = TcpStream::connect(backend::echo()).unwrap();
        open.write_all(b"POST /login HTTP/1.1\r\n\r\nuser=joe&password=hunter2").unwrap();
        open.read_exact(&mut [0; 4]).unwrap();
        for (address, serving, dialling) in [
            ("[::1]:1001", p256.openssl_flags(), ""),
            ("127.0.0.1:1002", p256.openssl_flags(), "-groups X25519:P-384"),
            (
                "127.0.0.1:1003",
                format!("{} -groups MLKEM768", p256.openssl_flags()),
                "-groups X25519:MLKEM768",
            ),
            ("127.0.0.1:1004", format!("{} -dtls1_2 -mtu 4000", rsa.openssl_flags()), "-dtls1_2"),
        ] {
            let mut server = Process::spawn(openssl::command(
                &sandbox,
                &format!("s_server -accept {address} {serving}"),
            ));
            server.wait_for("ACCEPT");
            let mut client = Process::spawn(openssl::command(
                &sandbox,
                &format!("s_client -connect {address} {dialling}"),
            ));
            client.type_line("there");
            server.wait_for("there");
        }
        for arguments in ["1005 1", "1006 0x6b3343cf"] {
            let files = format!("{0}.chain {0}.key retry", p256.name);
            Process::run(python::command(
                &sandbox,
                "quic_pair.py",
                &format!("{arguments} {files}"),
            ))
            .assert_success();
        }
        assert!(watcher.wait_for("critical").contains("password"));
        eventually("the file is kept up", || sandbox.read("live.json").contains("critical"));
        watcher.signal(Signal::INT);
        assert_eq!(watcher.wait_for_exit(), 0);

        let text = sandbox.read("live.json");
        assert!(!text.contains("hunter2") && !watcher.log().contains("hunter2"));
        let scan: Value = serde_json::from_str(&text).unwrap();
        let expected = [
            json!({"protocol": "http", "risk": "critical", "sensitive": ["password"], "connections": 1}),
            json!({"server": "127.0.0.1:1002", "key_exchange": "X25519", "connections": 1}),
            json!({"protocol": "dtls", "version": "DTLSv1.2", "key_exchange": "X25519", "weakest_link": "RSA-2048, the key of CN=RSA"}),
            json!({"server": "127.0.0.1:1003", "key_exchange": "MLKEM768", "hello_retry": true}),
            json!({"server": "127.0.0.1:1005", "protocol": "quic", "sni": "quic.test", "key_exchange": "X25519MLKEM768"}),
            json!({"server": "127.0.0.1:1006", "protocol": "quic", "sni": "quic.test", "key_exchange": "X25519MLKEM768"}),
            json!({"server": "[::1]:1001", "key_exchange": "X25519MLKEM768", "authentication": "unknown"}),
        ];
        assert_eq!(scan["findings"].as_array().unwrap().len(), expected.len(), "{scan:#}");
        expected
            .into_iter()
            .enumerate()
            .for_each(|(index, fields)| logged(&scan["findings"][index], fields));

        sandbox.fails("scan live --interface nowhere", 1, "no interface \"nowhere\"");
        let mut unprivileged = sandbox.command("unshare", "--user");
        unprivileged.args([env!("CARGO_BIN_EXE_qshield"), "scan", "live"]);
        Process::run(unprivileged).assert_failure().assert_says("CAP_NET_RAW");
    });
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_filter_keeps_the_connections_with_an_end_that_fits() {
    in_own_network("", || {
        let sandbox = Sandbox::new();
        let flags = "--ports 1000-1001 --network 127.0.1.0/24 --out live.json";
        let mut watcher = Gateway::spawn(sandbox.qshield(&format!("scan live {flags}")));
        watcher.wait_for("watching");
        for address in ["127.0.1.1:1002", "127.0.2.1:1001", "127.0.1.1:1001"] {
            let _server = std::net::UdpSocket::bind(address).unwrap();
            let client = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
            client.send_to(b"a line of text in the clear", address).unwrap();
        }
        watcher.wait_for("127.0.1.1:1001");
        watcher.signal(Signal::INT);
        assert_eq!(watcher.wait_for_exit(), 0);
        assert_eq!(sandbox.read_json("live.json")["findings"].as_array().unwrap().len(), 1);
    });
}
