//! One past each limit of `ca acme serve`.

use std::io::{Read, Write};
use std::time::Instant;

use serde_json::{Value, json};

use super::raw::{Account, Answer};
use super::{sandbox_with_key, start_server};
use crate::support::client::tcp;
use crate::support::{assert_says, backend};

const FLAGS: &str = "--allow 127.0.0.1,10.0.0.0/24 --network 127.0.0.1";

/// Orders until one is refused, or `most` are made. Gives how many were, and the last answer.
fn order_many(account: &Account, names: &[&str], most: usize) -> (usize, Answer) {
    let (url, order) = (account.at("new-order"), Account::order_for(names));
    let (mut header, mut count) = (account.header(&url), 0);
    loop {
        let answer = account.send("POST", &url, &account.sign(&header, &order).to_string());
        count += usize::from(answer.status == 201);
        if answer.status != 201 || count == most {
            return (count, answer);
        }
        header["nonce"] = answer.header("replay-nonce").into();
    }
}

#[test]
fn a_binding_key_has_10_000_accounts_and_the_ca_100_000() {
    let (sandbox, address) = (sandbox_with_key(), backend::lasting_address());
    sandbox.ok("ca acme add-key web --dir ca --out web.key");
    let team = qshield_fleet::sha256(sandbox.read("team.key"));
    for (digest, count) in [(&*team, 9999), ("removed", 45_000), ("gone", 44_999)] {
        let account = json!({ "jwk": { "kty": "" }, "key_name": "a", "key_digest": digest, "contact": [], "is_deactivated": false });
        sandbox.write(digest, account.to_string());
        for number in 0..count {
            let link = sandbox.path(&format!("ca/acme/accounts/{digest:.8}{number}.json"));
            std::fs::hard_link(sandbox.path(digest), link).unwrap();
        }
    }
    let _server = start_server(&sandbox, address, FLAGS);
    for key in ["team", "web"] {
        Account::registered(&sandbox, address, key);
        let more = Account::new(&sandbox, address);
        more.register(more.binding(key, &sandbox.read(&format!("{key}.key"))))
            .assert_problem("rateLimited", "10000 accounts, and the CA 100000");
    }
}

#[test]
fn a_binding_key_makes_1000_orders_at_once_and_10_000_names_in_an_hour() {
    let (sandbox, address) = (sandbox_with_key(), backend::lasting_address());
    sandbox.ok("ca acme add-key web --dir ca --out web.key");
    let _server = start_server(&sandbox, address, FLAGS);
    let [team, web] = ["team", "web"].map(|key| Account::registered(&sandbox, address, key));

    let began = Instant::now();
    let (count, refusal) = order_many(&team, &["10.0.0.1"], 2000);
    assert!((1000..=1001 + began.elapsed().as_secs() as usize).contains(&count), "{count}");
    refusal.assert_problem("rateLimited", "1000 orders at once");
    refusal.header("retry-after");

    let names = Vec::from_iter((0..100).map(|host| format!("10.0.0.{host}")));
    assert_eq!(order_many(&web, &Vec::from_iter(names.iter().map(String::as_str)), 100).0, 100);
    web.order(&["10.0.0.1"]).assert_problem("rateLimited", "10000 names");
}

#[test]
fn it_runs_256_validations_of_15_seconds_and_waits_10_for_a_body() {
    let (sandbox, address, web) =
        (sandbox_with_key(), backend::lasting_address(), backend::Manual::new());
    let _server =
        start_server(&sandbox, address, &format!("{FLAGS} --http-port {}", web.address.port()));
    let account = Account::registered(&sandbox, address, "team");
    let mut requests = Vec::from_iter((0..257).map(|_| {
        let url = account.order(&["127.0.0.1"]).get("/authorizations/0") + "/http-01";
        (account.sign(&account.header(&url), &json!({})).to_string(), url)
    }));
    // Connected beforehand, so that the first validation is far from its end when the last begins.
    let mut streams = Vec::from_iter(requests.iter().map(|_| account.connect()));
    let (mut last, (last_body, last_url)) = (streams.pop().unwrap(), requests.pop().unwrap());
    for (stream, (body, url)) in streams.iter_mut().zip(&requests) {
        account.write(stream, "POST", url, body);
    }
    let _unanswered = Vec::from_iter(requests.iter().map(|_| web.accept()));
    account.write(&mut last, "POST", &last_url, &last_body);
    Answer::read(last).assert_problem("rateLimited", "too many challenges");

    let mut slow = account.connect();
    slow.write_all(
        b"POST /new-order HTTP/1.1\r\nHost: ca\r\nConnection: close\r\nContent-Length: 1\r\n\r\n",
    )
    .unwrap();
    Answer::read(slow).assert_problem("malformed", "take 10 seconds");
    assert_says(
        &Answer::read(streams.remove(0)).get("/error/detail"),
        "no answer within 15 seconds",
    );
    assert_eq!(account.post(&last_url, Value::Null).get("/status"), "pending");
}

#[test]
fn past_1024_connections_the_oldest_is_closed() {
    let (sandbox, address) = (sandbox_with_key(), backend::lasting_address());
    let _server = start_server(&sandbox, address, FLAGS);
    let account = Account::new(&sandbox, address);
    let [mut oldest, mut next] = [(); 2].map(|()| account.connect());
    // With a handshake, so that none times out before the last is open.
    let _others = Vec::from_iter((0..1022).map(|_| account.connect()));
    let _one_more = tcp(address);
    let end = oldest.read(&mut [0]).unwrap_err();
    assert_ne!(end.kind(), std::io::ErrorKind::WouldBlock);
    account.write(&mut next, "GET", &account.at("directory"), "");
    assert_eq!(Answer::read(next).status, 200);
}
