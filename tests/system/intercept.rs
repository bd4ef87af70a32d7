//! From a flagged flow to a protected one, with curl, Python's web server and tshark.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};

use rustix::process::Signal;
use serde_json::json;

use crate::support::hosts::{Host, shell, with_hosts};
use crate::support::{Fleet, Gateway, PATIENCE, Sandbox, column, eventually, logged};

const PASSWORD: &str = "correct-horse-battery";
const PAGE: &str = "the balance is 12";

/// All that crosses the bridge meanwhile, into a file.
pub fn capture(sandbox: &Sandbox, db: &Host, file: &str, traffic: impl FnOnce()) {
    let mut dumpcap = Gateway::spawn(sandbox.command("dumpcap", &format!("-q -i db -w {file}")));
    let probe = UdpSocket::bind("0.0.0.0:0").unwrap();
    let reach = |mark: &str| {
        eventually("the capture has caught up", || {
            probe.send_to(mark.as_bytes(), db.port(9)[0]).unwrap();
            has(sandbox, file, mark)
        });
    };
    reach("the start");
    traffic();
    reach("the end");
    dumpcap.signal(Signal::INT);
    dumpcap.wait_for_exit();
}

pub fn has(sandbox: &Sandbox, file: &str, text: &str) -> bool {
    String::from_utf8_lossy(&std::fs::read(sandbox.path(file)).unwrap_or_default()).contains(text)
}

fn log_in(address: SocketAddr) -> String {
    shell(&format!("curl -sSg --noproxy '*' -m 20 'http://{address}/page?password={PASSWORD}'"))
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_flagged_password_goes_on_over_post_quantum_tls_and_neither_program_changes() {
    with_hosts(|app, db| {
        let (fleet, addresses) = (Fleet::between_hosts(""), db.port(8080));
        let sandbox = &fleet.sandbox;
        sandbox.write("www/page", PAGE);
        let web = sandbox.command("python3", "-m http.server -b :: -d www 8080");
        let web = db.run(|| Gateway::spawn(web));
        eventually("it serves", || addresses.iter().all(|one| TcpStream::connect(one).is_ok()));
        let _sidecars = [(&app, "app"), (&db, "db")]
            .map(|(host, name)| host.join(&fleet, name, "[intercept]\norders = true"));
        let log_in_from_app = || assert_eq!(app.run(|| addresses.map(log_in)), [PAGE; 2]);

        let mut scan = Gateway::spawn(sandbox.qshield("scan live -i db --send --interval 1s"));
        scan.wait_for("watching db");
        capture(sandbox, &db, "before.pcapng", log_in_from_app);
        assert!(has(sandbox, "before.pcapng", PASSWORD));
        eventually("both are proposed", || fleet.json("flows")["flows"][1].is_object());
        scan.kill();
        let worst = &fleet.json("inventory")["findings"][1];
        logged(worst, json!({"risk": "critical", "sensitive": ["password"]}));
        let flows = fleet.json("flows")["flows"].take();
        assert_eq!(column(&flows, "address"), json!(addresses));
        assert_eq!(column(&flows, "state"), json!(["proposed", "proposed"]));

        let ids = [0, 1].map(|index| flows[index]["id"].as_str().unwrap()).join(" ");
        let open = app.run(|| addresses.map(|one| TcpStream::connect(one).unwrap()));
        let done = fleet.json(&format!("protect {ids}"));
        assert_eq!(column(&done["flows"], "state"), json!(["protected", "protected"]));
        let earlier = web.log().matches("GET /page").count();
        capture(sandbox, &db, "after.pcapng", || {
            for mut stream in open {
                stream.set_read_timeout(Some(PATIENCE)).unwrap();
                assert_ne!(stream.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
                assert!(stream.write_all(PASSWORD.as_bytes()).is_err());
            }
            log_in_from_app();
        });
        assert!(!has(sandbox, "after.pcapng", PASSWORD) && !has(sandbox, "after.pcapng", PAGE));
        let tshark = |filter: &str, field: &str| {
            let file = sandbox.path("after.pcapng");
            shell(&format!(
                "tshark -r {} -d tcp.port==8080,tls -Y '{filter}' -T fields -e {field}",
                file.display()
            ))
        };
        // 4588 is X25519MLKEM768.
        assert_eq!(
            tshark("tls.handshake.type == 2", "tls.handshake.extensions_key_share_group"),
            "4588\n4588\n"
        );
        let mut streams = Vec::from_iter(
            tshark("tcp.port == 8080 && tcp.len > 0", "tcp.stream").lines().map(str::to_owned),
        );
        streams.sort();
        streams.dedup();
        assert_eq!(streams.len(), 2);
        for (index, ip) in db.ips.iter().enumerate() {
            assert!(web.wait_for_nth(earlier + index, "GET /page").contains(&format!("{ip} - -")));
        }
        // Its other clients go on as they were.
        assert_eq!(addresses.map(log_in), [PAGE; 2]);

        fleet.json(&format!("unprotect {ids}"));
        capture(sandbox, &db, "undone.pcapng", log_in_from_app);
        assert!(has(sandbox, "undone.pcapng", PASSWORD));
    });
}
