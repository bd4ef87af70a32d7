//! Real servers that offer TLS and may take cleartext too, and the commands that a scan suggests for
//! them, run as they are printed.

use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::peers::certificates::{Chain, P256};
use crate::peers::postgres::{Postgres, psql};
use crate::peers::{Process, openssl};
use crate::support::expect::scanned;
use crate::support::{Gateway, Sandbox, backend, logged};

const SMTP_SERVER: &str = "
import ssl, sys
from aiosmtpd.controller import Controller
from aiosmtpd.handlers import Sink
host, port, name, required = sys.argv[1:]
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.set_ecdh_curve('prime256v1')
tls.load_cert_chain(name + '.chain', name + '.key')
Controller(Sink(), host, int(port), server_hostname='mail.test', tls_context=tls, require_starttls=required == 'true').start()
print('listening', flush=True)
sys.stdin.read()
";
const SMTP_CLIENT: &str = "
import smtplib, sys
with smtplib.SMTP('127.0.0.1', int(sys.argv[1]), 'client.test') as mail:
    mail.starttls()
    mail.sendmail('a@client.test', 'b@mail.test', 'hello')
";

/// The finding, and whether it passes `--fail-on cleartext`.
fn probe(sandbox: &Sandbox, target: &str) -> (Value, bool) {
    let done = sandbox.run(&format!("scan hosts {target} --fail-on cleartext --format json"));
    (done.json()["findings"][0].take(), done.code == 0)
}

/// Runs a finding's commands, with free ports in place of the suggested ones. Gives `serve` and `connect`.
fn follow(sandbox: &Sandbox, finding: &Value) -> [Gateway; 2] {
    let line =
        |command: &Value| command.as_str().unwrap().strip_prefix("qshield ").unwrap().to_owned();
    for command in finding["setup_commands"].as_array().unwrap() {
        sandbox.ok(&line(command));
    }
    let server = sandbox.start(&line(&finding["command"]).replace("0.0.0.0:8443", "0.0.0.0:0"));
    let connect = line(&finding["client_command"]).replace("--listen 9080", "--listen 0");
    let client = sandbox.start(&connect.replace(":8443", &format!(":{}", server.address().port())));

    let mut stranger =
        openssl::command(sandbox, &format!("s_client -ign_eof -connect {}", local(&server)));
    let is_postgres = connect.contains("--protocol postgres");
    stranger.args(is_postgres.then_some(["-starttls", "postgres"]).into_iter().flatten());
    Process::run(stranger).assert_says("alert certificate required");
    [server, client]
}

fn local(gateway: &Gateway) -> SocketAddr {
    ([127, 0, 0, 1], gateway.address().port()).into()
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn postgresql_passes_only_with_hostssl_and_either_way_is_reached_as_suggested() {
    let mut database = Postgres::start("on");
    for has_hostssl in [false, true] {
        let sandbox = Sandbox::new();
        sandbox.write("database-ca", database.root_pem());
        if has_hostssl {
            let rule =
                "COPY (SELECT 'hostssl all all all scram-sha-256') TO PROGRAM 'cat > pg_hba.conf'";
            Process::run(psql(&sandbox, database.address, "", rule)).assert_success();
            database.stop();
            database.start_again();
        }
        let (finding, passes) = probe(&sandbox, &format!("postgres://{}", database.address));
        logged(&finding["supported"], json!({"accepts_cleartext": !has_hostssl}));
        assert_eq!(passes, has_hostssl);
        assert!(finding["advice"].to_string().contains("verify-full, channel binding and hostssl"));

        let [_server, client] = follow(&sandbox, &finding);
        let strict = "sslmode=verify-full sslrootcert=database-ca channel_binding=require";
        let options = if has_hostssl { strict } else { "" };
        Process::run(psql(&sandbox, client.address(), options, "SELECT 6 * 7"))
            .assert_success()
            .assert_says("42");
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn postgresql_that_takes_cleartext_only_from_its_own_user_doesnt_pass() {
    let (sandbox, mut database) = (Sandbox::new(), Postgres::start("on"));
    let rule = "COPY (SELECT 'host app app all scram-sha-256') TO PROGRAM 'cat > pg_hba.conf'";
    Process::run(psql(&sandbox, database.address, "", rule)).assert_success();
    database.stop();
    database.start_again();
    let (finding, passes) = probe(&sandbox, &format!("postgres://{}", database.address));
    assert!(!passes && finding["supported"]["accepts_cleartext"].is_null(), "{finding}");
    assert!(finding["notes"].to_string().contains("check pg_hba.conf"));
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn an_smtp_server_passes_only_if_it_requires_starttls_and_takes_mail_through_connect() {
    for is_required in [false, true] {
        let (sandbox, address) = (Sandbox::new(), backend::lasting_address());
        let chain = Chain::uniform(&sandbox, P256);
        sandbox.write("server.py", SMTP_SERVER);
        sandbox.write("client.py", SMTP_CLIENT);
        let arguments =
            format!("server.py {} {} {} {is_required}", address.ip(), address.port(), chain.name);
        let mut mail = Process::spawn(sandbox.command("/usr/bin/python3", &arguments));
        mail.wait_for("listening");
        let (finding, passes) = probe(&sandbox, &format!("smtp://{address}"));
        logged(&finding["supported"], json!({"accepts_cleartext": !is_required}));
        assert_eq!(passes, is_required);

        let [_server, client] = follow(&sandbox, &finding);
        let arguments = format!("client.py {}", client.address().port());
        Process::run(sandbox.command("/usr/bin/python3", &arguments)).assert_success();
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn mariadb_cant_be_shown_to_refuse_cleartext_and_is_reached_through_connect() {
    let (sandbox, address) = (Sandbox::new(), backend::lasting_address());
    let (folder, name) = (sandbox.path("."), Chain::uniform(&sandbox, P256).name);
    let user = if crate::peers::running_as_root() { "--user=root" } else { "" };
    std::fs::create_dir(sandbox.path("data")).unwrap();
    let arguments = format!(
        "--no-defaults {user} --datadir={0}/data --socket=socket --innodb-log-file-size=4M --skip-grant-tables \
         --bind-address={1} --port={2} --tls-version=TLSv1.2 --ssl-cert={0}/{name}.chain --ssl-key={0}/{name}.key",
        folder.display(),
        address.ip(),
        address.port()
    );
    let mut database = Process::spawn(sandbox.command("/usr/sbin/mariadbd", &arguments));
    database.wait_for("ready for connections");

    let (finding, passes) = probe(&sandbox, &format!("mysql://{address}"));
    logged(&finding, json!({"starttls": "mysql", "status": "classical"}));
    assert!(!passes && finding["notes"].to_string().contains("require_secure_transport"));
    assert!(probe(&sandbox, &format!("mysql://{address} --allow-unknown")).1);

    let [_server, client] = follow(&sandbox, &finding);
    let mut query = sandbox
        .command("mariadb", &format!("--no-defaults -h 127.0.0.1 -P {}", client.address().port()));
    query.args(["--execute", "SELECT 6 * 7"]);
    Process::run(query).assert_success().assert_says("42");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn clients_that_were_seen_with_no_hybrid_are_admitted_as_suggested() {
    let (sandbox, service) = (Sandbox::new(), backend::echo());
    let line = json!({"server": service, "sni": "localhost", "ssl_protocol": "TLSv1.2", "ssl_curve": "X25519"});
    sandbox.write("log", line.to_string());
    let [server, _client] = follow(&sandbox, &scanned(&sandbox, "scan logs log")["findings"][0]);
    let old = "-tls1_2 -CAfile qshield-ca/root.crt -cert qshield-client.crt -cert_chain qshield-client.crt -key qshield-client.key";
    let mut client = openssl::client(&sandbox, local(&server), old);
    client.type_line(openssl::PROBE);
    client.wait_for(openssl::PROBE);
}
