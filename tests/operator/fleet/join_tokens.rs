//! The limits of join tokens, what a replica can prove, and the enroller role.

use std::io::Write;
use std::sync::Arc;

use qshield_crypto::SigningKey;
use qshield_crypto::algorithm::{ML_DSA_65, SLH_DSA_SHA2_128F};
use qshield_fleet::node::messages::{ALPN, ENROLMENT_ALPN, renewal_binding};
use qshield_fleet::{Token, base64};
use qshield_tls::{Client, ClientSettings, Policy};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;

use super::api::call;
use super::channel::{CONTROL_PLANE, Channel};
use super::replicas::public_echo;
use crate::support::client::tcp;
use crate::support::http::bearer;
use crate::support::{Fleet, Sandbox, assert_says, each};

const JOIN: &str = "serve --listen 0 --public --join";

/// A replica's keys, and what the control plane made of them.
pub struct Enrolled {
    member: Value,
    request: Value,
    renewal_key: SigningKey,
}

fn public(key: &SigningKey) -> Value {
    json!({ "algorithm": key.algorithm().name(), "public": base64::encode(key.public_key().as_bytes()) })
}

/// Its certificate and key are in `replica.key`.
fn enrol_by_hand(fleet: &Fleet, token: &str) -> Enrolled {
    let [renewal_key, key] =
        [&SLH_DSA_SHA2_128F, &ML_DSA_65].map(|one| SigningKey::generate_for(one).unwrap());
    let secret = token.parse::<Token>().unwrap().secret;
    let request = json!({ "enrol_replica": { "secret": *secret, "renewal_key": public(&renewal_key), "keys": [public(&key)] } });
    let mut channel = Channel::to(fleet, None);
    channel.send(&request);
    let mut answer = channel.receive_a("enrolled");
    let certificate = answer["issued"]["certificates"][0].as_str().unwrap();
    fleet
        .sandbox
        .write("replica.key", format!("{}{certificate}", *qshield_pki::key_pem(&key).unwrap()));
    Enrolled { member: answer["member"].take(), request, renewal_key }
}

pub fn attach_by_hand(fleet: &Fleet, token: &str) -> (Channel, Enrolled) {
    let enrolled = enrol_by_hand(fleet, token);
    let mut channel = Channel::to(fleet, Some("replica.key"));
    channel.send(&json!({ "attach": { "member": enrolled.member, "held": null } }));
    channel.receive_a("directive");
    (channel, enrolled)
}

#[test]
fn an_expired_used_up_revoked_or_out_of_network_token_is_refused_with_the_reason() {
    let mut fleet = Fleet::new();
    let [expired, used_up, elsewhere, here] = [
        "--valid 1ms",
        "--max-uses 1",
        "--network 192.0.2.0/24,2001:db8::/32",
        "--network 127.0.0.0/8",
    ]
    .map(|limit| fleet.invite(&format!("web --replicas {limit}")));
    let closed = fleet.json("invite --name web --replicas");
    let (id, closed) =
        (closed["id"].as_str().unwrap(), closed["token"].as_str().unwrap().to_owned());
    fleet.json("backup backup.db");
    let kept = [&used_up, &here, &closed].map(|token| fleet.replica(token, &public_echo()));
    fleet.json(&format!("remove --join-token {id} --keep-replicas"));
    for (token, why) in [
        (&expired, "expired at"),
        (&used_up, "is used up"),
        (&elsewhere, "doesn't work from 127."),
        (&closed, "was revoked"),
    ] {
        fleet.sandbox.fails(&format!("{JOIN} {token}"), 1, why);
    }
    assert_eq!((fleet.names().len(), fleet.latest_revision()), (kept.len(), json!(1)));
    assert_says(&fleet.fails("remove --join-token 400000000000"), "is unknown");
    fleet.sandbox.fails("control invite --name web --max-uses 2", 2, "--replicas");
    fleet.sandbox.fails("control invite --name web --replicas --max-uses 0", 2, "--max-uses");

    fleet.kill_plane();
    fleet.restore_backup();
    fleet.start_plane();
    for token in [&used_up, &closed] {
        fleet.sandbox.fails(&format!("{JOIN} {token}"), 1, "was revoked");
    }
    fleet.replica(&here, &public_echo());
}

#[test]
fn a_tokens_limits_and_labels_cannot_be_changed_in_the_database() {
    let fleet = Fleet::new();
    for change in [
        "UPDATE join_tokens SET networks = '[]'",
        "UPDATE join_tokens SET max_uses = NULL",
        "UPDATE join_tokens SET expires_at = expires_at + 1",
        r#"UPDATE join_tokens SET labels = '{"tenant":"other"}'"#,
        "UPDATE join_tokens SET name = 'db'",
    ] {
        let token = fleet.invite("web --replicas --max-uses 9 --network 127.0.0.0/8");
        fleet.sql(change);
        fleet.sandbox.fails(&format!("{JOIN} {token}"), 1, "is unknown here");
    }
    assert_says(&fleet.fails("remove db"), "was changed in the database");
}

#[test]
fn a_lost_answer_costs_no_use() {
    let fleet = Fleet::new();
    let first = enrol_by_hand(&fleet, &fleet.invite("web --replicas --max-uses 1"));
    let mut again = Channel::to(&fleet, None);
    again.send(&first.request);
    assert_eq!(
        again.receive_a("enrolled")["member"]["replica"]["node_id"],
        first.member["replica"]["node_id"]
    );
    assert_eq!(fleet.names().len(), 1);
}

#[test]
fn a_replica_can_change_nothing_of_its_record_and_renews_only_with_its_key() {
    let fleet = Fleet::new();
    let Enrolled { member, renewal_key, .. } =
        enrol_by_hand(&fleet, &fleet.invite("web --replicas"));
    let other_key = SigningKey::generate_for(&SLH_DSA_SHA2_128F).unwrap();
    let certify = |member: &Value, key: &SigningKey, bound_to: &Channel| {
        let signature =
            base64::encode(&key.sign(&renewal_binding(&bound_to.stream).unwrap()).unwrap());
        json!({ "certify_replica": { "member": member, "keys": [public(&other_key)], "signature": signature } })
    };
    let refusal = |member: &Value, key: &SigningKey| {
        let channel = Channel::to(&fleet, None);
        let request = certify(member, key, &channel);
        channel.refusal_of(&request)
    };
    for (field, value) in [
        ("/name", json!("db")),
        ("/labels", json!({ "tenant": "other" })),
        ("/replica/expires", json!(i64::MAX)),
        ("/replica/node_id", json!("4".repeat(24))),
        ("/replica/renewal_key", public(&other_key)["public"].take()),
    ] {
        let mut changed = member.clone();
        *changed.pointer_mut(field).unwrap() = value;
        assert_says(&refusal(&changed, &renewal_key), "enrolled no replica");
        Channel::to(&fleet, Some("replica.key"))
            .refusal_of(&json!({ "attach": { "member": changed } }));
    }
    assert_says(&refusal(&member, &other_key), "isn't signed by the key");
    let relayed = certify(&member, &renewal_key, &Channel::to(&fleet, None));
    assert_says(&Channel::to(&fleet, None).refusal_of(&relayed), "isn't signed by the key");
    // Its ML-DSA certificate alone renews nothing.
    let as_single_node =
        json!({ "certify": { "keys": [public(&SigningKey::generate_for(&ML_DSA_65).unwrap())] } });
    Channel::to(&fleet, Some("replica.key")).refusal_of(&as_single_node);

    let mut channel = Channel::to(&fleet, None);
    let request = certify(&member, &renewal_key, &channel);
    channel.send(&request);
    channel.receive_a("issued_to_replica");
    fleet.json("remove web");
    let mut channel = Channel::to(&fleet, None);
    let request = certify(&member, &renewal_key, &channel);
    channel.send(&request);
    assert_eq!(channel.receive()["directive"]["position"]["revision"], 2);
    assert!(channel.receive().is_null());
}

#[test]
fn a_flood_of_enrolments_is_turned_away_while_enrolled_nodes_renew_and_reconnect() {
    let fleet = Fleet::with(Sandbox::new(), "--replica-certificate-lifetime 10s");
    let token = fleet.invite("web --replicas");
    let replica = fleet.replica(&token, &public_echo());
    let hello = enrolment_hello(&token);
    // More than one source may have open, each stalling after its hello.
    let flood = Vec::from_iter((0..600).map(|count| {
        let mut socket = tcp(fleet.address);
        let _ = socket.write_all(&hello);
        if count == 300 {
            fleet.plane.wait_for("too many nodes are enrolling");
        }
        socket
    }));
    let renewals = replica.log().matches("renewed its").count();
    assert_eq!(fleet.json("apply lattice-free")["confirmed"], 1);
    replica.wait_for_nth(renewals, "renewed its certificates");
    assert!(!replica.log().contains("no control plane"), "{}", replica.log());
    drop(flood);
}

/// The first flight of a node that comes to enrol.
fn enrolment_hello(token: &str) -> Vec<u8> {
    let settings = ClientSettings {
        policy: Policy::control_channel([]).into(),
        trust: Arc::new(token.parse::<Token>().unwrap().trust().unwrap()),
        server_name: CONTROL_PLANE.try_into().unwrap(),
        credentials: Vec::new(),
        resumption: false,
        alpn: vec![ALPN.to_owned(), ENROLMENT_ALPN.to_owned()],
        follows_fleet: false,
    };
    let client = Client::new(settings, &mut Vec::new()).unwrap();
    let (near, mut far) = tokio::io::duplex(1 << 16);
    let mut hello = Vec::with_capacity(1 << 16);
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        tokio::select! {
            _ = client.connect(near) => unreachable!(),
            read = far.read_buf(&mut hello) => read.unwrap(),
        }
    });
    hello
}

#[test]
fn an_enroller_only_invites_and_only_for_its_names_and_labels() {
    let fleet = Fleet::new();
    let token =
        fleet.grant("deploy --role enroller --may-invite web,*.acme.example --label tenant=acme");
    fleet.sandbox.write("token", &token);
    let invite = |flags: &str| format!("invite --token-file token --name {flags}");
    for allowed in ["WEB --replicas", "api.acme.example --label tenant=acme"] {
        assert_eq!(fleet.json(&invite(allowed))["labels"], json!({ "tenant": "acme" }));
    }
    for name in ["db", "acme.example", "a.b.acme.example", "web.evil --replicas"] {
        assert_says(&fleet.fails(&invite(name)), "may invite only web, *.acme.example");
    }
    for label in ["tenant=other", "policy=legacy"] {
        assert_says(
            &fleet.fails(&invite(&format!("web --replicas --label {label}"))),
            "only those of its grant",
        );
    }
    for route in [
        "GET /",
        "GET /v1/nodes",
        "GET /v1/invites",
        "POST /v1/remove",
        "POST /v1/apply",
        "POST /v1/grants",
        "POST /v1/findings",
    ] {
        assert_eq!(call(&fleet, route, &bearer(&token), &json!({})).code, 403, "{route}");
    }
    let issued = fleet.json(&invite("web --replicas"));
    fleet.replica(issued["token"].as_str().unwrap(), &public_echo());
    assert_eq!(each(&fleet.json("nodes")["join_tokens"], "created_by"), ["deploy", "deploy"]);
    assert_eq!(fleet.json("grants")["grants"][0]["names"], json!(["web", "*.acme.example"]));

    fleet.sql(r#"UPDATE grants SET scope = '{"names":["db"]}'"#);
    assert_says(&fleet.fails(&invite("db")), "neither expired nor revoked");
    fleet.sandbox.fails("control grant --name x --role enroller", 2, "--may-invite");
    assert_says(&fleet.fails("grant --name x --may-invite web"), "go with the role enroller");
}
