//! One past each of ACME's limits.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use serde_json::{Value, json};

use super::raw::{Account, Answer};
use super::{SERVER_CA, sandbox_with_key, start_server, with_key};
use crate::support::client::tcp;
use crate::support::http::read_head;
use crate::support::{Sandbox, assert_says, backend, eventually, in_own_network};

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
fn a_binding_key_makes_1000_orders_at_once_and_10_000_of_an_hours_100_000_names() {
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
    let names = Vec::from_iter(names.iter().map(String::as_str));
    assert_eq!(order_many(&web, &names, 100).0, 100);
    web.order(&["10.0.0.1"]).assert_problem("rateLimited", "10000 names");

    let mut ordered = count + 10_000;
    for key in 0..9 {
        sandbox.ok(&format!("ca acme add-key key{key} --dir ca --out key{key}.key"));
        let account = Account::registered(&sandbox, address, &format!("key{key}"));
        ordered += 100 * order_many(&account, &names, 100).0;
    }
    assert!((99_901..=100_000).contains(&ordered), "{ordered}");
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn an_order_lasts_an_hour() {
    let (sandbox, address) = (with_key(Sandbox::with_own_clock()), backend::lasting_address());
    let _server = start_server(&sandbox, address, FLAGS);
    let account = Account::registered(&sandbox, address, "team");
    let order = account.order(&["10.0.0.1"]).header("location");
    for (clock, status) in [("+50m", 200), ("+60m", 404)] {
        sandbox.set_clock(clock);
        assert_eq!(account.post(&order, Value::Null).status, status);
    }
}

#[test]
#[ignore = "needs namespaces; run scripts/ci/system-tests"]
fn it_dials_4_of_a_names_addresses() {
    let hosts = "file=$(mktemp); for n in 1 2 3 4 5; do echo 127.0.1.$n many.test; done > $file; \
                 mount --bind $file /etc/hosts; rm $file";
    in_own_network(hosts, || {
        let (sandbox, address) = (sandbox_with_key(), backend::lasting_address());
        let _server = start_server(&sandbox, address, "--allow many.test --network 127.0.1.0/24");
        let account = Account::registered(&sandbox, address, "team");
        let url = account.order(&["many.test"]).get("/authorizations/0") + "/http-01";
        let fourth = ("many.test", 80).to_socket_addrs().unwrap().nth(3).unwrap();
        assert_says(&account.post(&url, json!({})).get("/error/detail"), &format!("at {fourth}"));
    });
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn a_gateway_has_4_names_talk_to_a_ca_at_once_for_30_seconds() {
    let (sandbox, address) = (with_key(Sandbox::with_own_clock()), backend::lasting_address());
    let flags = format!(
        "--name a.test --name b.test --name c.test --name d.test --name e.test --acme-ca {SERVER_CA} \
         --acme https://{address}/directory --acme-eab-kid team --acme-eab-key-file team.key"
    );
    // Until it has an account, one name goes at a time.
    let server = start_server(&sandbox, address, FLAGS);
    sandbox.serve(&flags).wait_for("can't get a certificate");
    drop(server);

    let (silent, dialled) = (TcpListener::bind(address).unwrap(), Arc::new(AtomicUsize::new(0)));
    let counted = dialled.clone();
    std::thread::spawn(move || {
        Vec::from_iter(silent.incoming().inspect(|_| _ = counted.fetch_add(1, SeqCst)))
    });
    let gateway = sandbox.serve(&flags);
    eventually("four have dialled", || dialled.load(SeqCst) >= 4);
    gateway.admin("/healthz");
    assert_eq!(dialled.load(SeqCst), 4);
    sandbox.set_clock("+30");
    gateway.admin("/healthz");
    gateway.wait_for("no whole answer within 30 seconds");
    eventually("the fifth has its turn", || dialled.load(SeqCst) >= 5);
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn an_order_has_5_minutes() {
    let (sandbox, elsewhere) = (Arc::new(Sandbox::with_own_clock()), Sandbox::new());
    let (address, requests) = (backend::lasting_address(), Arc::new(AtomicUsize::new(0)));
    let (clock, counted) = (sandbox.clone(), requests.clone());
    // Each answer takes 20 seconds, and neither validation nor issuing reaches its own limit.
    let slow = backend::with(move |mut stream| {
        let (head, count) = (read_head(&mut stream).unwrap(), counted.fetch_add(1, SeqCst) + 1);
        clock.set_clock(&format!("+{}", 20 * count.min(15)));
        let status = match count {
            _ if head.contains(" /authorization ") => "valid",
            ..9 => "pending",
            9 => "ready",
            _ => "processing",
        };
        let url = format!("https://{address}/");
        let body = json!({
            "newNonce": url, "newAccount": url, "newOrder": url, "finalize": url,
            "authorizations": [format!("{url}authorization")], "challenges": [],
            "identifier": {"type": "dns", "value": "a.test"}, "status": status,
        });
        let headers = format!("Replay-Nonce: a\r\nLocation: {url}\r\nConnection: close");
        _ = stream.write_all(format!("HTTP/1.1 200 OK\r\n{headers}\r\n\r\n{body}").as_bytes());
        _ = stream.shutdown(Shutdown::Write);
        _ = stream.read_to_end(&mut Vec::new());
    });
    let _ca =
        elsewhere.start(&format!("serve --listen {address} --name {} --to {slow}", address.ip()));
    let trust = elsewhere.path("home/local-ca/ca.crt");
    let flags =
        format!("--name a.test --acme https://{address}/directory --acme-ca {}", trust.display());
    assert_says(&sandbox.serve(&flags).wait_for("can't get a certificate"), "the CA took too long");
    assert!(requests.load(SeqCst) >= 15);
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
