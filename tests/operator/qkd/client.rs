//! The client that links use, against a key manager that misbehaves.

use std::time::Duration;

use serde_json::json;

use super::{SAES, assert_says};
use crate::support::qkd::{Call, Mock, Reply};
use crate::support::{PATIENCE, Sandbox};

#[tokio::test]
async fn each_error_in_the_standard_is_explained_and_the_next_call_works() {
    let sandbox = Sandbox::new();
    let mock = Mock::start(&sandbox, SAES);
    let (a, b) = (mock.a.client(&sandbox), mock.b.client(&sandbox));
    let (id, key) = a.draw(&mock.a.peer).await.unwrap();
    let errors = [
        (400, "bad request format", "check that"),
        (400, "size shall be a multiple of 8", "check that"),
        (400, "not all extension_mandatory parameters are supported", "check that"),
        (400, "not all extension_mandatory request options could be met", "check that"),
        (400, "not all extension_optional request options handled", "check that"),
        (400, "one or more keys specified are not found on KME", "check that"),
        (401, "", "our certificate"),
        (503, "key data access error", " its "),
    ];
    for (code, message, next_step) in errors {
        let body =
            if code == 401 { String::new() } else { json!({ "message": message }).to_string() };
        for call in [Call::Status, Call::Draw, Call::Redeem] {
            mock.once(call, Reply::Http(code, body.clone()));
        }
        for (site, error) in [
            (&mock.a, a.status(&mock.a.peer).await.unwrap_err()),
            (&mock.a, a.draw(&mock.a.peer).await.unwrap_err()),
            (&mock.b, b.redeem(&mock.b.peer, &id, Duration::ZERO).await.unwrap_err()),
        ] {
            assert_says(error, &[&site.url(), &format!("answered {code}"), message, next_step]);
        }
    }
    assert_eq!(b.redeem(&mock.b.peer, &id, Duration::ZERO).await.unwrap(), key);
    // No call was repeated.
    let draw = "/api/v1/keys/site-b/enc_keys?number=1&size=256";
    assert_eq!(mock.requests(Call::Draw), vec![draw; errors.len() + 1]);
    assert_eq!(mock.requests(Call::Redeem)[0], format!("/api/v1/keys/site-a/dec_keys?key_ID={id}"));
}

#[tokio::test]
async fn a_broken_or_oversized_answer_gives_no_key() {
    let sandbox = Sandbox::new();
    let mock = Mock::start(&sandbox, SAES);
    let client = mock.a.client(&sandbox);
    let raw = |head: &str, body: &str| Reply::Raw(format!("HTTP/1.1 {head}\r\n\r\n{body}").into());
    let huge = "x".repeat((64 << 10) + 1);
    let moved = format!("302 Found\r\nContent-Length: 0\r\nLocation: {}", mock.b.url());
    for (reply, expected) in [
        (Reply::Http(200, "<html>Log in</html>".into()), "isn't a key container"),
        (Reply::Http(200, "[".repeat(64 << 10)), "isn't a key container"),
        (Reply::Http(200, r#"{"keys":[]}"#.into()), "sent no key"),
        (Reply::Http(200, huge.clone()), "over the limit of 64 KiB"),
        (raw("200 OK", &huge), "over the limit of 64 KiB"),
        (raw(&format!("200 OK\r\nX: {huge}"), ""), "too large"),
        (raw("200 OK\r\nContent-Length: 99", "{"), "broke off"),
        (raw(&moved, ""), "answered 302"),
        (Reply::Raw(b"SSH-2.0\r\n".into()), "broke off"),
        (Reply::Raw(Vec::new()), "broke off"),
    ] {
        mock.once(Call::Draw, reply);
        assert_says(client.draw(&mock.a.peer).await.unwrap_err(), &[expected]);
    }
    assert_eq!(mock.drawn(), 0);
}

#[tokio::test]
async fn a_key_manager_that_never_answers_is_given_up_on() {
    let sandbox = Sandbox::new();
    let mock = Mock::start(&sandbox, SAES);
    mock.once(Call::Draw, Reply::Held);
    let error = mock.a.client(&sandbox).draw(&mock.a.peer).await.unwrap_err();
    assert_says(error, &["no answer within 5 seconds"]);
}

#[tokio::test]
async fn a_repeated_key_is_refused_even_by_a_new_client() {
    let sandbox = Sandbox::new();
    let mock = Mock::start(&sandbox, SAES);
    let draw = async || mock.a.client(&sandbox).draw(&mock.a.peer).await;
    let redeem = async |id| mock.b.client(&sandbox).redeem(&mock.b.peer, &id, Duration::ZERO).await;
    let (first, key) = draw().await.unwrap();
    assert_eq!(redeem(first).await.unwrap(), key);

    mock.once(Call::Draw, Reply::RepeatedKey);
    assert_says(draw().await.unwrap_err(), &["no key is used twice"]);
    mock.once(Call::Redeem, Reply::RepeatedKey);
    assert_says(redeem(draw().await.unwrap().0).await.unwrap_err(), &["no key is used twice"]);
}

#[tokio::test]
async fn a_key_stays_out_of_errors_and_debug_output() {
    let sandbox = Sandbox::new();
    let mock = Mock::start(&sandbox, SAES);
    let client = mock.a.client(&sandbox);
    let (_, key) = client.draw(&mock.a.peer).await.unwrap();
    let (in_base64, in_hex) = (&mock.keys()[0], hex::encode(key.as_slice()));
    assert!(!format!("{key:?}").contains(&format!("{}, {}", key[0], key[1])));

    for (code, body) in [
        (503, json!({ "message": format!("lost {in_base64}"), "details": [{ "key": in_hex }] })),
        (200, json!({ "keys": in_base64 })),
    ] {
        mock.once(Call::Draw, Reply::Http(code, body.to_string()));
        let error = format!("{:?}", client.draw(&mock.a.peer).await.unwrap_err());
        assert!(!error.contains(&in_base64[..12]) && !error.contains(&in_hex[..12]), "{error}");
    }
}

#[tokio::test]
async fn only_a_key_that_may_still_arrive_is_asked_for_again() {
    let sandbox = Sandbox::new();
    let mock = Mock::start(&sandbox, SAES);
    let (a, b) = (mock.a.client(&sandbox), mock.b.client(&sandbox));
    let (id, key) = a.draw(&mock.a.peer).await.unwrap();
    let redeem = async |patience| b.redeem(&mock.b.peer, &id, patience).await;
    mock.once(Call::Redeem, Reply::Http(200, "<html>".into()));
    assert_says(redeem(PATIENCE).await.unwrap_err(), &["isn't a key container"]);

    for (code, body) in [(400, ""), (404, ""), (503, ""), (200, r#"{"keys":[]}"#)] {
        mock.once(Call::Redeem, Reply::Http(code, body.into()));
    }
    assert_eq!(redeem(PATIENCE).await.unwrap(), key);
    assert_eq!(mock.requests(Call::Redeem).len(), 6);
    let error = redeem(Duration::from_millis(50)).await.unwrap_err();
    assert_says(error, &["not found", "raise handshake_timeout"]);
}
