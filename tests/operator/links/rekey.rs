//! What makes a link re-key, and what happens when it can't.

use std::time::{Duration, SystemTime};

use qshield_pki::Usage;

use super::{Ends, HQC, ML_KEM};
use crate::support::client::{ping, read_until_reset, tcp};
use crate::support::{Load, Sandbox, assert_reason, backend};

#[test]
fn a_renewed_certificate_at_either_end_rekeys_the_link() {
    let sandbox = Sandbox::new();
    let ca = sandbox.link_files();
    let ends = Ends::new(&sandbox, backend::echo());
    let (mut stream, load) = (ends.open(), Load::on(&[ends.client.address()]));
    ca.client("web.pem", "web");
    assert_eq!(ends.client.link_line("rekeyed", 0)["cause"], "certificate");
    assert_eq!(ends.server.link_line("rekeyed", 0)["cause"], "peer");
    ca.server("db.pem", "db");
    assert_eq!(ends.server.link_line("rekeyed", 1)["cause"], "certificate");
    assert_eq!(ends.client.link_line("rekeyed", 1)["cause"], "peer");
    load.go_on_for(10);
    load.finish();
    ping(&mut stream).unwrap();
    assert_eq!(ends.client.metric("qshield_rekeys_total", "outcome=\"ok\""), 2);
    assert_eq!(ends.server.handshakes(), 3);
}

#[test]
fn either_ends_greatest_session_age_rekeys_the_link_again_and_again() {
    for end in ["db", "web"] {
        let sandbox = Sandbox::for_links();
        sandbox.set_policy(end, &[ML_KEM], "max_session_age = '2s'");
        let ends = Ends::new(&sandbox, backend::echo());
        let mut stream = ends.open();
        let asker = if end == "db" { &ends.server } else { &ends.client };
        assert_eq!(asker.link_line("rekeyed", 1)["cause"], "age");
        ping(&mut stream).unwrap();
    }
}

#[test]
fn a_session_that_cannot_be_replaced_is_not_used_past_its_age() {
    let sandbox = Sandbox::new();
    let ca = sandbox.link_files();
    sandbox.set_policy("db", &[ML_KEM], "max_session_age = '3s'");
    let ends = Ends::new(&sandbox, backend::echo());
    let stream = ends.open();
    drop(ca);
    crate::support::pki::Ca::new(&sandbox, "other.crt", &qshield_crypto::algorithm::ML_DSA_65)
        .client("web.pem", "web");
    ends.client.reload();
    read_until_reset(stream);
    assert_reason(&ends.server.connection_line(0), "drained", "max_session_age");
}

#[test]
fn a_refused_plan_leaves_streams_their_drain_and_starts_no_new_one() {
    for (narrowed, other) in [("web", "db"), ("db", "web")] {
        let sandbox = Sandbox::for_links();
        sandbox.set_policy(other, &[ML_KEM], "");
        let ends = Ends::new(&sandbox, backend::echo());
        let gateway = if narrowed == "db" { &ends.server } else { &ends.client };
        let mut stream = ends.open();

        sandbox.set_policy(narrowed, &[HQC], "drain = '1h'");
        gateway.reload();
        assert_eq!(ends.server.link_line("rekey_failed", 0)["outcome"], "refused_policy");
        ends.client.link_line("rekey_failed", 0);
        read_until_reset(tcp(ends.client.address()));
        ping(&mut stream).unwrap();

        sandbox.set_policy(narrowed, &[HQC], "drain = '100ms'");
        gateway.reload();
        read_until_reset(stream);
        assert_reason(&gateway.link_line("closed", 0), "drained", "forbids X25519MLKEM768");
    }
}

#[test]
fn a_plan_that_the_other_end_accepts_late_still_saves_the_streams() {
    let sandbox = Sandbox::for_links();
    sandbox.set_policy("db", &[ML_KEM], "drain = '1h'");
    let ends = Ends::new(&sandbox, backend::echo());
    let mut stream = ends.open();
    sandbox.set_policy("web", &[HQC], "drain = '1h'");
    ends.client.link_line("rekey_failed", 0);
    sandbox.set_policy("db", &[HQC], "drain = '1h'");
    assert_eq!(ends.client.link_line("rekeyed", 0)["group"], HQC);
    ping(&mut stream).unwrap();
    ends.open();
}

#[test]
fn streams_never_pass_to_another_identity() {
    let sandbox = Sandbox::new();
    let ca = sandbox.link_files();
    sandbox.set_policy("db", &[ML_KEM], "drain = '2s'");
    let ends = Ends::new(&sandbox, backend::echo());
    let stream = ends.open();
    ca.client("web.pem", "admin");
    assert_reason(&ends.server.link_line("rekey_failed", 0), "refused_name", "\"web\"");
    assert_eq!(ends.server.link_line("opened", 1)["identity"], "admin");
    let mut later = ends.open();
    read_until_reset(stream);
    let line = ends.server.connection_line(0);
    assert_reason(&line, "drained", "a link keeps one identity");
    assert!(line["identity"] == "web" && line["link"]["rekeys"] == 0);
    ping(&mut later).unwrap();
}

#[test]
fn a_link_starts_no_stream_for_a_peer_whose_certificate_has_expired() {
    let sandbox = Sandbox::new();
    let ca = sandbox.link_files();
    let server = sandbox.serve_links(backend::echo(), "");
    ca.issue("web.pem", "web", Usage::Client, SystemTime::now() + Duration::from_secs(4));
    let client = sandbox.dial_links(server.address(), "");
    let mut stream = super::open(&client);
    assert_reason(&server.link_line("rekey_failed", 0), "refused_certificate", "expired");
    client.link_line("rekey_failed", 0);
    read_until_reset(tcp(client.address()));
    ping(&mut stream).unwrap();
}

#[test]
fn a_peer_stays_itself_when_the_allow_list_turns_to_another_of_its_names() {
    let sandbox = Sandbox::new();
    let ca = sandbox.link_files();
    ca.client("web.pem", "web spiffe://example/web");
    let file = |allow: &str| {
        let ours =
            "listen = 0\nlink = true\ncert = 'db.pem'\nclient_ca = 'ca.crt'\npolicy = 'db.toml'";
        format!("[[serve]]\n{ours}\nto = '{}'\nallow = '{allow}'", backend::echo())
    };
    sandbox.write("q.toml", file("web"));
    let server = sandbox.start("run q.toml");
    let client = sandbox.dial_links(server.address(), "");
    let mut stream = super::open(&client);
    sandbox.write("q.toml", file("spiffe://example/web"));
    server.wait_for("reloaded");
    sandbox.set_policy("web", &[HQC], "");
    assert_eq!(server.link_line("rekeyed", 0)["identity"], "spiffe://example/web");
    ping(&mut stream).unwrap();
}
