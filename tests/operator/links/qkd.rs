//! QKD keys in a link's sessions.

use std::io::Write;

use hyper::header::HeaderValue;

use super::bad_peer::{Rogue, rekey_request};
use super::{Ends, HQC, ML_KEM};
use crate::support::backend::{self, Manual};
use crate::support::client::{Abilities, Client, ping, read_until_reset, tcp};
use crate::support::pki::Ca;
use crate::support::qkd::{Call, Mock, Reply, Simulator};
use crate::support::{Sandbox, assert_reason, echoes, eventually};

const PREFERRED: &str = "--qkd-mode preferred";

fn with_mock() -> (Sandbox, Mock) {
    let sandbox = Sandbox::for_links();
    let mock = Mock::start(&sandbox, ["web", "db"]);
    (sandbox, mock)
}

fn keyed(sandbox: &Sandbox, mock: &Mock, to: std::net::SocketAddr, mode: &str) -> Ends {
    let [serving, dialling] = [&mock.b, &mock.a].map(|site| format!("{} {mode}", site.flags()));
    Ends::with(sandbox, to, &serving, &dialling)
}

fn dry() -> Reply {
    Reply::Http(400, r#"{"message": "no keys left"}"#.to_owned())
}

#[test]
fn each_session_takes_a_fresh_key_that_no_log_shows() {
    let (sandbox, mock) = with_mock();
    let ends = keyed(&sandbox, &mock, backend::echo(), "");
    let mut stream = ends.open();
    for (round, group) in [HQC, ML_KEM, HQC].into_iter().enumerate() {
        sandbox.set_policy("web", &[group], "");
        ends.client.reload();
        let line = ends.server.link_line("rekeyed", round + 1);
        assert!(line["group"] == group && line["qkd"] == true);
        ping(&mut stream).unwrap();
        echoes(ends.client.address()).unwrap();
    }
    assert_eq!((mock.drawn(), mock.redeemed()), (4, 4));
    assert!(mock.requests(Call::Draw)[0].contains("/db/"));
    assert!(mock.requests(Call::Redeem)[0].contains("/web/"));
    for end in ends.both() {
        assert_eq!(end.metric("qshield_qkd_keys_total", "used"), 4);
        assert!(mock.keys().iter().all(|key| !end.log().contains(key)));
    }
}

#[test]
fn a_wrong_key_at_either_end_fails_the_handshake() {
    for call in [Call::Draw, Call::Redeem] {
        let ((sandbox, mock), service) = (with_mock(), Manual::new());
        mock.always(call, Reply::WrongKey);
        let ends = keyed(&sandbox, &mock, service.address, "");
        read_until_reset(tcp(ends.client.address()));
        assert_eq!(ends.client.connection_line(0)["outcome"], "wrong_qkd_key");
        assert!(!service.was_dialled() && !ends.server.log().contains("\"rekeyed\""));
    }
}

#[test]
fn a_key_that_is_handed_out_again_is_refused_and_the_link_waits_for_a_fresh_one() {
    for call in [Call::Draw, Call::Redeem] {
        let (sandbox, mock) = with_mock();
        let ends = keyed(&sandbox, &mock, backend::echo(), "");
        let mut stream = ends.open();
        mock.once(call, Reply::RepeatedKey);
        sandbox.set_policy("web", &[HQC], "");
        ends.client.reload();
        assert_reason(&ends.client.link_line("rekey_failed", 0), "no_qkd_key", "used twice");
        let line = ends.client.link_line("rekeyed", 1);
        assert!(line["group"] == HQC && line["qkd"] == true);
        ping(&mut stream).unwrap();
    }
}

#[test]
fn a_key_that_reaches_the_servers_site_late_is_waited_for() {
    let (sandbox, mock) = with_mock();
    (0..4).for_each(|_| mock.once(Call::Redeem, dry()));
    keyed(&sandbox, &mock, backend::echo(), "").open();
    assert_eq!((mock.drawn(), mock.redeemed()), (1, 1));
}

#[test]
fn a_used_key_is_refused_after_a_restart_and_after_an_upgrade() {
    for (call, is_upgrade) in [(Call::Draw, false), (Call::Redeem, false), (Call::Draw, true)] {
        let (sandbox, mock) = with_mock();
        let mut ends = keyed(&sandbox, &mock, backend::echo(), "");
        let _kept_by_the_old_process = ends.open();
        mock.once(call, Reply::RepeatedKey);
        if is_upgrade {
            ends.client.upgrade();
        } else {
            drop(ends);
            ends = keyed(&sandbox, &mock, backend::echo(), "");
        }
        ends.client.wait_for("no key is used twice");
        eventually("a fresh key is taken", || echoes(ends.client.address()).is_ok());
        assert_eq!(sandbox.mode("home/qkd/used-keys"), 0o600);
    }
}

#[test]
fn a_released_ledger_still_refuses_its_key() {
    let (sandbox, mock) = with_mock();
    sandbox.copy_stored("v2", ".");
    std::fs::rename(sandbox.path("qkd-home"), sandbox.path("home")).unwrap();
    let used =
        r#"{"keys": [{"key_ID": "one", "key": "BwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwc="}]}"#;
    mock.once(Call::Draw, Reply::Http(200, used.to_owned()));
    keyed(&sandbox, &mock, backend::echo(), "").client.wait_for("no key is used twice");
}

#[test]
fn a_ledger_that_cannot_be_stored_gets_a_warning_and_stops_no_link() {
    let (sandbox, mock) = with_mock();
    sandbox.write("home/qkd", "a file in the folder's place");
    let ends = keyed(&sandbox, &mock, backend::echo(), "");
    ends.open();
    ends.server.wait_for("used QKD keys are remembered only until this process ends");
}

#[test]
fn a_ledger_of_4_mib_keeps_its_later_half() {
    let (sandbox, mock) = with_mock();
    let entries = Vec::from_iter((0..1_u32 << 17).flat_map(|key| [key.to_be_bytes(); 8]));
    std::fs::create_dir_all(sandbox.path("home/qkd")).unwrap();
    sandbox.write("home/qkd/used-keys", entries.as_flattened());
    keyed(&sandbox, &mock, backend::echo(), "").open();
    let kept = sandbox.bytes("home/qkd/used-keys");
    assert!(kept.starts_with(&entries.as_flattened()[2 << 20..]) && kept.len() < 3 << 20);
}

#[test]
fn no_byte_moves_before_a_required_key_is_in() {
    let ((sandbox, mock), service) = (with_mock(), Manual::new());
    mock.once(Call::Redeem, Reply::Held);
    let ends = keyed(&sandbox, &mock, service.address, "");
    let mut near = tcp(ends.client.address());
    near.write_all(b"ping").unwrap();
    ends.client.wait_for_metric("qshield_connections_live", "", 1);
    eventually("the key is asked for", || mock.requests(Call::Redeem).len() == 1);
    assert_eq!(ends.server.metric("qshield_connections_live", ""), 0);
    assert!(!service.was_dialled());

    mock.release();
    ping(&mut service.accept()).unwrap();
    assert_eq!(ends.server.link_line("rekeyed", 0)["streams"], 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_client_that_skips_a_required_key_gets_neither_a_stream_nor_a_session() {
    let ((sandbox, mock), service) = (with_mock(), Manual::new());
    let server = sandbox.serve_links(service.address, &mock.b.flags());
    let rogue = Rogue::dial(&sandbox, server.address()).await;
    let (mut incoming, _outgoing) = rogue.open().await;
    assert!(incoming.data().await.unwrap().is_err());
    assert_eq!(server.connection_line(0)["outcome"], "no_qkd_key");
    assert_eq!(rogue.ask(rekey_request("1")).await.0.status(), 503);
    let mut invented = rekey_request("1");
    let id = HeaderValue::from_static("bc490419-7d60-487f-adc1-4ddcc177c139");
    invented.headers_mut().insert("qshield-key-id", id);
    assert_eq!(rogue.ask(invented).await.0.status(), 503);
    assert!(!service.was_dialled());
}

#[test]
fn an_unauthenticated_peer_burns_no_key() {
    let (sandbox, mock) = with_mock();
    let echo = backend::echo();
    let server = sandbox.serve_links(echo, &format!("--allow web {}", mock.b.flags()));
    let genuine = (sandbox.read("web.pem"), sandbox.read("db.pem"));
    let other = Ca::new(&sandbox, "other.crt", &qshield_crypto::algorithm::ML_DSA_65);
    other.client("web.pem", "web");
    let false_client = sandbox.dial_links(server.address(), &mock.a.flags());
    read_until_reset(tcp(false_client.address()));
    assert_eq!(false_client.connection_line(0)["outcome"], "peer_refused");
    drop((false_client, server));

    sandbox.write("web.pem", genuine.0);
    other.server("db.pem", "db");
    let false_server = keyed(&sandbox, &mock, echo, "");
    read_until_reset(tcp(false_server.client.address()));
    assert_eq!(false_server.client.connection_line(0)["outcome"], "refused_certificate");
    assert!(mock.requests(Call::Draw).is_empty() && mock.requests(Call::Redeem).is_empty());
}

#[test]
fn a_listener_that_requires_keys_serves_no_plain_tls() {
    let ((sandbox, mock), service) = (with_mock(), Manual::new());
    let server = sandbox.serve_links(service.address, &mock.b.flags());
    let abilities = Abilities { ca: "ca.crt", identity: Some("web.pem"), ..Abilities::default() };
    assert!(Client::new(&sandbox, abilities).handshake(tcp(server.address()), "db").is_err());
    assert_reason(&server.connection_line(0), "no_qkd_key", "only links");
    assert!(!service.was_dialled());
}

#[test]
fn required_at_either_end_refuses_a_peer_with_no_key_manager() {
    let (sandbox, mock) = with_mock();
    for (serving, dialling) in [(mock.b.flags(), String::new()), (String::new(), mock.a.flags())] {
        let ends = Ends::with(&sandbox, backend::echo(), &serving, &dialling);
        read_until_reset(tcp(ends.client.address()));
        assert_reason(&ends.client.connection_line(0), "no_qkd_key", "--qkd");
    }
    assert_eq!(mock.drawn(), 0);
}

#[test]
fn preferred_goes_on_without_a_key_says_so_and_takes_one_when_it_can() {
    for (call, reply) in
        [(Call::Draw, dry()), (Call::Redeem, dry()), (Call::Redeem, Reply::WrongKey)]
    {
        let (sandbox, mock) = with_mock();
        mock.always(call, reply);
        let ends = keyed(&sandbox, &mock, backend::echo(), PREFERRED);
        let mut stream = ends.open();
        assert_eq!(ends.server.link_line("unkeyed", 0)["outcome"], "no_qkd_key");
        assert!(ends.client.metric("qshield_qkd_keys_total", "missing") >= 1);
        sandbox.set_policy("web", &[HQC], "");
        ends.client.reload();
        let line = ends.client.link_line("rekeyed", 0);
        assert!(line["group"] == HQC && line["qkd"] == false);

        mock.always(call, Reply::Honest);
        let line = ends.client.link_line("rekeyed", 1);
        assert!(line["cause"] == "qkd" && line["qkd"] == true);
        ping(&mut stream).unwrap();
    }
}

#[test]
fn when_the_simulator_runs_dry_a_required_link_ends_at_its_age() {
    let sandbox = Sandbox::for_links();
    sandbox.set_policy("web", &[ML_KEM], "max_session_age = '2s'");
    let simulator = Simulator::start(&sandbox, ["site-a", "site-b"], "--stock 2 --rate 0");
    let serving = format!("{} --qkd-peer web=site-a", simulator.b.flags());
    let dialling = format!("{} --qkd-peer db=site-b", simulator.a.flags());
    let ends = Ends::with(&sandbox, backend::echo(), &serving, &dialling);
    let stream = ends.open();
    ends.client.wait_for_metric("qshield_qkd_up", "", 1);
    read_until_reset(stream);
    let line = ends.client.connection_line(0);
    assert_reason(&line, "drained", "max_session_age");
    assert_eq!(line["link"]["rekeys"], 2);
    assert!(
        ends.client
            .admin("/metrics")
            .lines()
            .any(|line| { line.starts_with("qshield_qkd_keys_stored{") && line.ends_with(" 0") })
    );
    read_until_reset(tcp(ends.client.address()));
    assert_eq!(ends.client.connection_line(1)["outcome"], "no_qkd_key");
}

#[test]
fn a_reload_that_changes_the_need_for_keys_reaches_open_connections() {
    let (sandbox, mock) = with_mock();
    sandbox.set_policy("web", &[ML_KEM], "drain = '100ms'");
    let server = sandbox.serve_links(backend::echo(), &format!("{} {PREFERRED}", mock.b.flags()));
    let plain = format!(
        "[[connect]]\nlisten = 0\nto = '{}'\nca = 'ca.crt'\ncert = 'web.pem'\nserver_name = 'db'\n\
         policy = 'web.toml'\n",
        server.address()
    );
    sandbox.write("c.toml", &plain);
    let client = sandbox.start("run c.toml");
    let unlinked = super::open(&client);

    let (url, ca, cert) = (mock.a.url(), &mock.a.ca, &mock.a.cert);
    let qkd = format!("[connect.qkd]\nurl = '{url}'\nca = '{ca}'\ncert = '{cert}'");
    sandbox.write("c.toml", format!("{plain}link = true\n{qkd}"));
    read_until_reset(unlinked);
    assert_reason(&client.connection_line(0), "drained", "a QKD key is now required");

    let mut linked = super::open(&client);
    sandbox.write("c.toml", format!("{plain}link = true"));
    client.wait_for_nth(1, "reloaded");
    sandbox.set_policy("web", &[HQC], "");
    assert_eq!(server.link_line("unkeyed", 0)["rekeys"], 2);
    ping(&mut linked).unwrap();
}
