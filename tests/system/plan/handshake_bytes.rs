//! The benchmark's byte counts, beside tshark's and a published table's.

use rustix::process::Signal;
use serde_json::Value;

use crate::peers::{Process, openssl};
use crate::support::{Sandbox, in_own_network, items};

/// TCP payload of one handshake with a self-signed RSA-2048 or ML-DSA-44 certificate, from Kudaloor
/// and Aijaz, "Toward Quantum-Safe 6G".
const PUBLISHED: [(&str, [f64; 2]); 5] = [
    ("X25519", [1893.0, 7257.0]),
    ("X25519MLKEM768", [4157.0, 9521.0]),
    ("MLKEM512", [3389.0, 8753.0]),
    ("MLKEM768", [4093.0, 9457.0]),
    ("MLKEM1024", [4957.0, 10321.0]),
];

fn server(sandbox: &Sandbox, key: &str) -> openssl::Server {
    let extensions = "-addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE";
    openssl::run(
        sandbox,
        &format!(
            "req -x509 -newkey {key} -noenc -keyout key -out cert -subj /CN=localhost {extensions}"
        ),
    );
    openssl::Server::start(
        sandbox,
        &format!("-cert cert -key key -groups {}", PUBLISHED.map(|(group, _)| group).join(":")),
    )
}

fn bench(sandbox: &Sandbox, server: &openssl::Server) -> Vec<Value> {
    let groups = PUBLISHED.map(|(group, _)| group).join(",");
    let flags = format!("--server-name localhost --ca cert --group {groups} --count 1");
    let report = sandbox.json(&format!("bench handshake --to {} {flags}", server.address));
    items(&report["results"]).cloned().collect()
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_published_differences_are_reproduced_within_two_percent() {
    let (sandbox, mut pairs) = (Sandbox::new(), Vec::new());
    for (column, key) in ["rsa:2048", "ML-DSA-44"].into_iter().enumerate() {
        let rows = bench(&sandbox, &server(&sandbox, key));
        pairs.push(Vec::from_iter(
            rows.iter().zip(PUBLISHED).map(|(row, (_, theirs))| {
                (row["handshake_bytes"].as_f64().unwrap(), theirs[column])
            }),
        ));
    }
    println!("{pairs:?}");
    let within_columns = pairs.iter().flat_map(|column| {
        column.iter().flat_map(move |one| column.iter().map(move |other| (one, other)))
    });
    for (one, other) in within_columns.chain(pairs[0].iter().zip(&pairs[1])) {
        let (ours, theirs) = (one.0 - other.0, one.1 - other.1);
        assert!((ours - theirs).abs() <= 0.02 * theirs.abs(), "{ours} for {theirs}");
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn tshark_counts_the_same_bytes_each_way() {
    in_own_network("", || {
        let sandbox = Sandbox::new();
        let server = server(&sandbox, "ML-DSA-44");
        let fields =
            "-T fields -e tcp.stream -e tcp.dstport -e tcp.len -e tcp.analysis.retransmission";
        let mut tshark =
            Process::spawn(sandbox.command("tshark", &format!("-l -n -i lo -f tcp {fields}")));
        tshark.wait_for("Capture started");
        let count = |row: &Value| {
            ["connection_bytes_up", "connection_bytes_down"]
                .map(|field| row[field].as_f64().unwrap() as usize)
        };
        let ours: Vec<_> = bench(&sandbox, &server).iter().map(count).collect();
        // When one more connection shows, all before it have.
        drop(std::net::TcpStream::connect(server.address));
        tshark.wait_for(&format!("\n{}\t", 2 * ours.len()));
        tshark.signal(Signal::TERM);

        let mut streams = vec![[0; 2]; 2 * ours.len() + 1];
        for line in tshark.finish().output.lines() {
            // A retransmission has a fourth field.
            let numbers: Vec<usize> = line.split('\t').filter_map(|it| it.parse().ok()).collect();
            if let [stream, port, length] = numbers[..] {
                streams[stream][usize::from(port != usize::from(server.address.port()))] += length;
            }
        }
        // Each group's warm-up comes first.
        assert_eq!(streams[ours.len()..][..ours.len()], ours);
    });
}
