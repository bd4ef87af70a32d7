//! psql and a real PostgreSQL, with qshield at either end or both.

use std::net::SocketAddr;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::peers::postgres::{PASSWORD, Postgres, psql, psql_session};
use crate::peers::{Process, Report};
use crate::support::ca::{QUICK_ROOT, presenting, sandbox_with_ca};
use crate::support::expect::refused;
use crate::support::{Fleet, Gateway, Sandbox, eventually, logged};

const WHO_AM_I: &str = "select 'logged in as ' || current_user";
const LOGGED_IN: &str = "logged in as tester";

fn query(sandbox: &Sandbox, server: SocketAddr, options: &str, query: &str) -> Report {
    Process::run(psql(sandbox, server, options, query))
}

fn serve(sandbox: &Sandbox, database: &Postgres, policy: &str) -> Gateway {
    sandbox.serve(&format!("--protocol postgres --policy {policy} --to {}", database.address))
}

/// `serve` in front of the database, and `connect` in front of that.
fn both_ends(sandbox: &Sandbox, database: &Postgres) -> (Gateway, Gateway) {
    let serve = serve(sandbox, database, "post-quantum");
    let flags = format!("--protocol postgres --policy post-quantum --to {}", serve.address());
    (serve, sandbox.connect(&flags))
}

fn connect_straight_to(sandbox: &Sandbox, database: &Postgres, policy: &str) -> Gateway {
    sandbox.write("root.crt", database.root_pem());
    let server = format!("--to {} --server-name localhost --ca root.crt", database.address);
    sandbox.connect(&format!("--protocol postgres --policy {policy} {server}"))
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn psql_logs_in_and_reads_through_connect_and_serve() {
    let (sandbox, mut database) = (Sandbox::new(), Postgres::start("off"));
    let (serve, tunnel) = both_ends(&sandbox, &database);
    let row = |number: usize| format!("{number}|{}\n", "x".repeat(100));
    let expected: String = (1..=100_000).map(row).collect();
    let many_rows = "select n, repeat('x', 100) from generate_series(1, 100000) n";
    for (index, options) in ["sslmode=prefer", "sslmode=disable"].into_iter().enumerate() {
        let report = query(&sandbox, tunnel.address(), options, many_rows);
        assert!(report.assert_success().output == expected, "the rows changed on the way");
        for line in [serve.access(index), tunnel.access(index)] {
            logged(&line, json!({"outcome": "ok", "group": "X25519MLKEM768"}));
            logged(&line, json!({"authentication": "quantum-safe"}));
        }
    }
    database.process.wait_for_times(2, "method=scram-sha-256");
    query(&sandbox, tunnel.address(), "password=wrong", WHO_AM_I)
        .assert_failure()
        .assert_says("password authentication failed");
}

/// Presses Ctrl-C in a psql whose query is running on `database`.
#[track_caller]
fn interrupt(sandbox: &Sandbox, database: &Postgres, mut sleeper: Process) {
    sleeper.type_line("select pg_sleep(600);");
    eventually("the query is running", || {
        let sleeping = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'";
        query(sandbox, database.address, "", sleeping).assert_success().output == "1\n"
    });
    sleeper.signal(Signal::INT);
    sleeper.wait_for("canceling statement due to user request");
}

/// The request is 16 bytes on a connection of its own, and has no answer.
fn cancel_line(gateway: &Gateway) -> Value {
    gateway.json_line(0, "\"bytes_in\":16,\"bytes_out\":0,")
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_cancel_request_passes_through_connect_and_serve() {
    let (sandbox, database) = (Sandbox::new(), Postgres::start("off"));
    let (serve, tunnel) = both_ends(&sandbox, &database);
    interrupt(&sandbox, &database, Process::spawn(psql_session(&sandbox, tunnel.address(), "")));
    logged(&cancel_line(&serve), json!({"outcome": "ok", "group": "X25519MLKEM768"}));
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn psql_and_jdbc_cancel_in_cleartext_through_serve() {
    let (sandbox, database) = (Sandbox::new(), Postgres::start("off"));
    let serve = serve(&sandbox, &database, "compatible");
    let session = psql_session(&sandbox, serve.address(), "sslmode=require");
    interrupt(&sandbox, &database, Process::spawn(session));
    logged(&cancel_line(&serve), json!({"outcome": "ok", "group": null}));

    let table = "create table kept as select 1 as id";
    query(&sandbox, database.address, "", table).assert_success();
    sandbox.write("QueryTimeout.java", include_str!("../peers/QueryTimeout.java"));
    let mut jdbc = sandbox.command("java", "-cp /usr/share/java/postgresql.jar QueryTimeout.java");
    let login = format!("user=tester&password={PASSWORD}&sslmode=require");
    jdbc.arg(format!("jdbc:postgresql://{}/postgres?{login}", serve.address()));
    jdbc.arg("delete from kept where pg_sleep(20) is not null");
    Process::run(jdbc).assert_failure().assert_says("canceling statement due to user request");
    assert_eq!(query(&sandbox, database.address, "", "select count(*) from kept").output, "1\n");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_cancel_request_finds_its_server_among_routes_and_after_a_failover() {
    let sandbox = Sandbox::new();
    let [mut first, second] = [(); 2].map(|()| Postgres::start("off"));
    let (one, other) = (first.address, second.address);
    sandbox.write(
        "q.toml",
        format!(
            "[[serve]]\nlisten = 0\nprotocol = 'postgres'\npolicy = 'compatible'\nto = '{one}'\n\
             [[serve.route]]\nsni = 'localhost'\nto = '{other}'"
        ),
    );
    let routed = sandbox.start("run q.toml");
    let session = psql_session(&sandbox, routed.address(), "sslmode=require");
    interrupt(&sandbox, &second, Process::spawn(session));

    first.stop();
    let serve = sandbox.serve(&format!("--protocol postgres --to {one} --to {other}"));
    let tunnel = sandbox.connect(&format!("--protocol postgres --to {}", serve.address()));
    let mut session = Process::spawn(psql_session(&sandbox, tunnel.address(), ""));
    session.type_line(&format!("{WHO_AM_I};"));
    session.wait_for(LOGGED_IN);
    first.start_again();
    // A reload forgets the failure, so the first goes first again.
    serve.signal(Signal::HUP);
    serve.wait_for("reloaded");
    interrupt(&sandbox, &second, session);
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_server_that_trusts_loopback_admits_only_clients_with_a_certificate() {
    let (sandbox, mut database) = (sandbox_with_ca(QUICK_ROOT), Postgres::start("on"));
    let rules = query(&sandbox, database.address, "", "show hba_file").output;
    database.stop();
    // As initdb writes it when it is given no `--auth`.
    let trusting = std::fs::read_to_string(rules.trim()).unwrap().replace("scram-sha-256", "trust");
    std::fs::write(rules.trim(), trusting).unwrap();
    database.start_again();
    let no_password = "password=none";
    query(&sandbox, database.address, no_password, WHO_AM_I).assert_says(LOGGED_IN);

    let open = serve(&sandbox, &database, "compatible");
    let through = |server: &Gateway, flags: &str| {
        sandbox.connect(&format!("--to {} {flags}", server.address()))
    };
    // The last asks the server for TLS of its own, inside the gateways'.
    let tunnels = ["--protocol postgres", "--alpn postgresql"].map(|flags| through(&open, flags));
    for address in [open.address(), tunnels[0].address(), tunnels[1].address()] {
        query(&sandbox, address, no_password, WHO_AM_I)
            .assert_failure()
            .assert_says("neither a password nor a client certificate");
    }
    refused(&open.outcome("unauthenticated"), "unauthenticated", "pg_hba.conf");

    let flags = format!("--protocol postgres --client-ca ca/root.crt --to {}", database.address);
    let mutual = sandbox.serve(&flags);
    let tunnel = through(&mutual, &format!("--protocol postgres {}", presenting("client")));
    query(&sandbox, tunnel.address(), no_password, WHO_AM_I)
        .assert_success()
        .assert_says(LOGGED_IN);
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn psql_verifies_serve_directly_and_is_told_when_it_needs_tls() {
    let (sandbox, database) = (Sandbox::new(), Postgres::start("off"));
    let serve = serve(&sandbox, &database, "compatible");

    let verified = "sslmode=verify-full sslrootcert=home/local-ca/ca.crt";
    query(&sandbox, serve.address(), verified, WHO_AM_I).assert_success().assert_says(LOGGED_IN);
    logged(&serve.access(0), json!({"outcome": "ok", "version": "TLSv1.3", "sni": "localhost"}));

    query(&sandbox, serve.address(), "sslmode=disable", WHO_AM_I)
        .assert_failure()
        .assert_says("FATAL:  this gateway requires TLS")
        .assert_says("HINT:  Use sslmode=verify-full");
    refused(&serve.access(1), "refused_policy", "didn't ask for TLS");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn connect_reaches_a_classical_postgres_only_under_compatible() {
    let (sandbox, database) = (Sandbox::new(), Postgres::start("on"));
    let encryption = "select version from pg_stat_ssl where pid = pg_backend_pid()";

    // The server offers channel binding here, and psql gives up if that offer reaches it.
    let tunnel = connect_straight_to(&sandbox, &database, "compatible");
    query(&sandbox, tunnel.address(), "", encryption).assert_success().assert_says("TLSv1.3");
    let line = tunnel.access(0);
    logged(&line, json!({"outcome": "ok", "group": "secp256r1", "status": "classical"}));

    let tunnel = connect_straight_to(&sandbox, &database, "hybrid");
    query(&sandbox, tunnel.address(), "", WHO_AM_I).assert_failure();
    refused(&tunnel.access(0), "peer_refused", "policy hybrid offers");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn connect_never_falls_back_to_a_postgres_without_tls() {
    let (sandbox, database) = (Sandbox::new(), Postgres::start("off"));
    query(&sandbox, database.address, "", WHO_AM_I).assert_success().assert_says(LOGGED_IN);
    let tunnel = connect_straight_to(&sandbox, &database, "compatible");
    query(&sandbox, tunnel.address(), "", WHO_AM_I).assert_failure();
    refused(&tunnel.access(0), "refused_policy", "the PostgreSQL server has TLS off");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn an_open_transaction_on_a_link_outlives_a_move_to_hqc_and_a_renewal() {
    let fleet = Fleet::with(Sandbox::new(), "--certificate-lifetime 12s");
    let (sandbox, database) = (&fleet.sandbox, Postgres::start("off"));
    let linked = "--link --protocol postgres";
    let serve = fleet.serve("db", &format!("{linked} --allow app --to {}", database.address));
    let to = format!("--to {} --server-name db", serve.address());
    let tunnel = fleet.join("app", &format!("connect --listen 0 --admin 0 {linked} {to}"));
    let mut session = Process::spawn(psql_session(sandbox, tunnel.address(), ""));
    session.type_line(
        "begin; create table kept as select txid_current() as id; select 'be' || 'gun';",
    );
    session.wait_for("begun");

    fleet.json("apply hqc");
    for end in [&serve, &tunnel] {
        let renewals = end.log().matches("\"cause\":\"certificate\"").count();
        let rekey = end.json_line(renewals, "\"cause\":\"certificate\"");
        logged(&rekey, json!({"change": "rekeyed", "group": "X25519HQC3"}));
        assert!(end.metric("qshield_link_rekeys", "link=\"1\",group=\"X25519HQC3\"") >= 2);
        assert_eq!(end.metric("qshield_connections_draining", ""), 0);
    }

    session.type_line("select 'same ' || (id = txid_current()) from kept; commit; \\q");
    session.finish().assert_success().assert_says("same true").assert_says("COMMIT");
    let line = serve.json_line(0, "\"event\":\"connection\"");
    logged(&line, json!({"outcome": "ok", "group": "X25519MLKEM768"}));
    logged(&line["link"], json!({"group": "X25519HQC3"}));
}
