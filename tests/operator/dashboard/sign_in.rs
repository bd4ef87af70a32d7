//! Sessions, their cookies, and forms.

use std::io::Write;
use std::time::Instant;

use serde_json::json;

use super::{between, get, post};
use crate::support::http::{Answer, read_answer, read_head, send};
use crate::support::{Finished, Fleet, Gateway, Sandbox, assert_says, backend};

struct Session {
    /// As a header.
    cookie: String,
    /// As a form's field.
    form_token: String,
}

fn try_sign_in(fleet: &Fleet, token: &str, headers: &str) -> Answer {
    post(fleet, "/sign-in", headers, &format!("token={token}&next=%2Fnodes%3Fq%3Ddb"))
}

fn cookie_of(answer: &Answer) -> String {
    format!("Cookie: theme=dark; {}\r\n", between(&answer.head, "set-cookie: ", ";"))
}

fn sign_in(fleet: &Fleet, token: &str) -> Session {
    let cookie = cookie_of(&try_sign_in(fleet, token, ""));
    let page = get(fleet, "/", &cookie).body;
    Session {
        form_token: format!("form_token={}", between(&page, r#"name="form_token" value=""#, "\"")),
        cookie,
    }
}

#[test]
fn a_token_gives_a_locked_down_cookie_that_opens_only_pages() {
    let fleet = Fleet::new();
    let stranger = get(&fleet, "/nodes?q=db", "");
    assert!(stranger.code == 401 && !stranger.head.contains("Basic"), "{}", stranger.head);
    assert_says(&stranger.body, r#"name="next" value="/nodes?q=db""#);
    for (token, why) in
        [("guess".to_owned(), "isn't a token"), (fleet.grant("ci --role scanner"), "role scanner")]
    {
        let refused = try_sign_in(&fleet, &token, "");
        assert!(
            refused.code == 401
                && !refused.head.contains("set-cookie")
                && !refused.body.contains(&token)
        );
        assert_says(&refused.body, why);
    }
    assert_eq!(post(&fleet, "/sign-in", "", &"a".repeat((16 << 10) + 1)).code, 413);

    let token = fleet.grant("auditor");
    let answer = try_sign_in(&fleet, &token, "Sec-Fetch-Site: same-origin\r\n");
    assert_eq!((answer.code, between(&answer.head, "location: ", "\r")), (303, "/nodes?q=db"));
    let set = between(&answer.head, "set-cookie: __Host-qshield-session=", "\r");
    assert_eq!(&set[64..], "; Max-Age=43200; Path=/; Secure; HttpOnly; SameSite=Lax");
    let cookie = cookie_of(&answer);
    assert_eq!(["/nodes", "/v1/nodes"].map(|path| get(&fleet, path, &cookie).code), [200, 401]);
    let for_a_proxy = format!("{cookie}Authorization: Basic YTpi\r\n");
    assert_eq!(get(&fleet, "/nodes", &for_a_proxy).code, 200);

    let elsewhere = post(&fleet, "/sign-in", "", &format!("token={token}&next=//other.test"));
    assert_eq!(between(&elsewhere.head, "location: ", "\r"), "/");
    let short = try_sign_in(&fleet, &fleet.grant("guest --valid 1h"), "");
    assert!(between(&short.head, "Max-Age=", ";").parse::<u32>().unwrap() <= 3600);
}

#[test]
fn a_session_outlives_a_restart_and_ends_with_its_grant_its_keys_or_a_sign_out() {
    let mut fleet = Fleet::new();
    let names = ["leaves", "revoked", "expired", "forged", "old", "stays"];
    let sessions = names.map(|name| sign_in(&fleet, &fleet.grant(name)));
    let codes =
        |fleet: &Fleet| sessions.each_ref().map(|one| get(fleet, "/rollouts", &one.cookie).code);
    fleet.kill_plane();
    fleet.start_plane();
    assert_eq!(codes(&fleet), [200; 6]);

    let left = post(&fleet, "/sign-out", &sessions[0].cookie, &sessions[0].form_token);
    assert_says(&left.head, "__Host-qshield-session=; Max-Age=0");
    fleet.json("revoke revoked");
    fleet.grant("revoked");
    fleet.sql("UPDATE grants SET expires_at = 1 WHERE name = 'expired'");
    fleet.sql("UPDATE sign_ins SET role = 'administrator' WHERE name = 'forged'");
    fleet.sql("UPDATE sign_ins SET expires_at = expires_at + 1 WHERE name = 'old'");
    assert_eq!(codes(&fleet), [401, 401, 401, 401, 401, 200]);

    fleet.add_root();
    fleet.rotate("");
    assert_eq!(codes(&fleet), [401; 6]);
}

#[test]
fn a_page_that_waits_for_its_turn_ends_with_its_grant() {
    let fleet = Fleet::new();
    let cookie = sign_in(&fleet, &fleet.grant("auditor")).cookie;
    // Each has one of the grant's eight turns once it is asked for its body.
    let forms = [(); 8].map(|()| {
        let mut stream = fleet.api();
        let headers = format!("{cookie}Expect: 100-continue\r\nContent-Length: 1\r\n");
        send(&mut stream, "POST /evidence", &headers).unwrap();
        assert_says(&read_head(&mut stream).unwrap(), "100 Continue");
        stream
    });
    let mut waiting = fleet.api();
    send(&mut waiting, "GET /nodes", &cookie).unwrap();
    fleet.json("revoke auditor");
    drop(forms);
    assert_eq!(read_answer(&mut waiting).unwrap().code, 401);
}

#[test]
fn a_name_has_32_sessions() {
    let fleet = Fleet::new();
    let token = fleet.grant("auditor");
    let cookies = Vec::from_iter((0..33).map(|_| cookie_of(&try_sign_in(&fleet, &token, ""))));
    assert_eq!(
        [0, 1, 32].map(|index| get(&fleet, "/rollouts", &cookies[index]).code),
        [401, 200, 200]
    );
}

#[test]
fn no_other_site_can_send_a_form_and_a_reader_changes_nothing() {
    let fleet = Fleet::new();
    let token = fleet.grant("operator --role administrator");
    let (operator, auditor) = (sign_in(&fleet, &token), sign_in(&fleet, &fleet.grant("auditor")));
    let roll_out = |who: &Session, headers: &str, form_token: &str| {
        post(
            &fleet,
            "/preview",
            &format!("{}{headers}", who.cookie),
            &format!("{form_token}&policy=hqc"),
        )
    };
    for headers in [
        "Sec-Fetch-Site: cross-site",
        "Sec-Fetch-Site: same-site",
        "Origin: https://other.test",
        "Origin: null",
    ] {
        let headers = format!("{headers}\r\n");
        assert_eq!(roll_out(&operator, &headers, &operator.form_token).code, 403, "{headers}");
        assert_eq!(try_sign_in(&fleet, &token, &headers).code, 403, "{headers}");
    }
    for form_token in ["", &auditor.form_token] {
        assert_says(&roll_out(&operator, "", form_token).body, "form isn't from your session");
        assert_eq!(post(&fleet, "/sign-out", &operator.cookie, form_token).code, 403);
    }
    assert_says(&roll_out(&auditor, "", &auditor.form_token).body, "yours is read-only");
    let offers_it = |who: &Session| {
        get(&fleet, "/preview?policy=hqc", &who.cookie).body.contains("Roll it out")
    };
    assert_eq!([&auditor, &operator].map(offers_it), [false, true]);
    assert_eq!(post(&fleet, "/preview", &operator.cookie, &"a".repeat((64 << 10) + 1)).code, 413);
    let both = format!("{}&labels=tenant%3Dacme&keep=on", operator.form_token);
    assert_says(&roll_out(&operator, "", &both).body, "not with labels");
    assert_eq!(fleet.latest_revision(), 1);
    let done = roll_out(&operator, "Origin: https://localhost\r\n", &operator.form_token);
    assert_eq!(between(&done.head, "location: ", "\r"), "/rollout?revision=2");
    post(&fleet, "/preview", &operator.cookie, &format!("{}&revision=1", operator.form_token));
    let latest = &fleet.json("history")["revisions"][0];
    assert_eq!(
        ["actor", "action", "summary"].map(|field| &latest[field]),
        ["operator", "rollback", "post-quantum for the fleet"]
    );

    let evidence =
        post(&fleet, "/evidence", &auditor.cookie, &format!("{}&period=1h", auditor.form_token));
    assert_says(&evidence.head, "attachment; filename=\"qshield-evidence.json\"");
    fleet.sandbox.write("evidence.json", evidence.body);
    fleet.json("evidence --verify evidence.json");
}

#[test]
fn a_provider_that_is_wrong_or_down_stops_only_its_own_sign_ins() {
    let flags = |issuer: &str| {
        format!("--oidc-issuer {issuer} --oidc-client-id qshield --oidc-role staff=read-only")
    };
    let sandbox = Sandbox::new();
    sandbox.fails(&format!("control serve {}", flags("http://id.test")), 2, "give an https:// URL");
    sandbox.fails(
        &format!("control serve {} --oidc-role a=scanner", flags("https://id.test")),
        2,
        "GROUP=read-only",
    );
    sandbox.fails(
        "control serve --oidc-issuer https://id.test --oidc-client-id qshield",
        2,
        "--oidc-role",
    );

    let endpoints = r#""authorization_endpoint":"https://id.test/a","token_endpoint":"https://id.test/t","jwks_uri":"https://id.test/k""#;
    let impostor = backend::http(format!(r#"{{"issuer":"https://id.test",{endpoints}}}"#));
    for (provider, cause) in
        [(impostor, "calls itself https://id.test"), (backend::lasting_address(), "can't connect")]
    {
        let fleet = Fleet::with(Sandbox::new(), &flags(&format!("http://{provider}")));
        let failed = get(&fleet, "/sign-in/oidc", "");
        assert!(
            failed.code == 401
                && failed.body.contains("log says why")
                && !failed.body.contains(cause)
        );
        fleet.plane.wait_for(cause);
        assert_says(
            &get(&fleet, "/sign-in/callback?code=c&state=00", "").body,
            "wasn't begun in this browser",
        );
        sign_in(&fleet, &fleet.grant("auditor"));
    }
}

/// The provider answers every request with its metadata. `keys` is the scheme of its key set's URL.
fn with_https_provider(keys: &str) -> (Fleet, Gateway) {
    let (sandbox, address) = (Sandbox::with_ca(), backend::lasting_address());
    let issuer = format!("https://{address}");
    let document = backend::http(format!(
        r#"{{"issuer":"{issuer}","authorization_endpoint":"{issuer}/a","token_endpoint":"{issuer}/t","jwks_uri":"{keys}://{address}/k","authorization_response_iss_parameter_supported":true}}"#
    ));
    sandbox.issue("provider", &format!("--name {}", address.ip()));
    let provider = sandbox.start(&format!(
        "serve --listen {address} --to {document} --cert provider.crt --key provider.key"
    ));
    let flags = format!(
        "--oidc-issuer {issuer} --oidc-ca ca/root.crt --oidc-client-id qshield --oidc-role staff=read-only"
    );
    (Fleet::with(sandbox, &flags), provider)
}

#[test]
fn an_https_provider_cant_name_a_plain_endpoint_even_on_loopback() {
    let (fleet, _provider) = with_https_provider("http");
    assert_eq!(get(&fleet, "/sign-in/oidc", "").code, 401);
    fleet.plane.wait_for("/k isn't HTTPS");
}

#[test]
fn a_callback_needs_its_own_state_and_issuer_and_cant_flood_the_log() {
    let ((fleet, _provider), began) = (with_https_provider("https"), Instant::now());
    let [own, other] = [(); 2].map(|()| get(&fleet, "/sign-in/oidc", ""));
    let call_back = |attempt: &Answer, rest: &str| {
        let state = between(&attempt.head, "&state=", "&");
        get(&fleet, &format!("/sign-in/callback?code=c&state={state}{rest}"), &cookie_of(&own)).body
    };
    assert_says(&call_back(&other, ""), "wasn't begun in this browser");
    assert_says(&call_back(&own, ""), "log says why");
    fleet.plane.wait_for("the answer names no issuer");
    assert_says(&call_back(&own, "&iss=https://other.test&error=call_this_number"), "log says why");
    for _ in 0..30 {
        assert_says(&call_back(&own, "&iss=https://other.test"), "log says why");
    }
    fleet.plane.wait_for("the answer is from another issuer");
    // Ten at once, and then one a second.
    let lines = fleet.plane.log().matches("sign-in failed").count() as u64;
    assert!(lines <= 11 + began.elapsed().as_secs(), "{lines}");
}

#[test]
fn callbacks_past_a_sources_four_wait_their_turn() {
    let tokens = backend::Manual::new();
    let endpoint = format!("http://{}/t", tokens.address);
    let issuer = backend::with(move |mut stream| {
        read_head(&mut stream).unwrap();
        let issuer = format!("http://{}", stream.local_addr().unwrap());
        let document = json!({ "issuer": issuer, "authorization_endpoint": issuer, "token_endpoint": endpoint, "jwks_uri": issuer });
        let _ = write!(stream, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{document}");
    });
    let flags = format!(
        "--oidc-issuer http://{issuer} --oidc-client-id qshield --oidc-role staff=read-only"
    );
    let fleet = Fleet::with(Sandbox::new(), &flags);
    let attempt = get(&fleet, "/sign-in/oidc", "");
    let asked =
        format!("GET /sign-in/callback?code=c&state={}", between(&attempt.head, "&state=", "&"));
    let mut callbacks = [(); 20].map(|()| fleet.api());
    callbacks.iter_mut().for_each(|stream| send(stream, &asked, &cookie_of(&attempt)).unwrap());
    for _ in 0..5 {
        let _open = [(); 4].map(|()| tokens.accept());
        assert!(!tokens.was_dialled());
    }
}

#[test]
fn a_databases_own_ca_doesnt_hide_the_systems_from_the_provider() {
    const CA: &str = "home/control/keys/control-ca.crt";
    let (fleet, closed) = (Fleet::new(), backend::lasting_address());
    let mut command = fleet.sandbox.qshield(&format!(
        "control serve --home other --listen 0 --database postgres://{closed}/db?sslrootcert={CA} \
         --oidc-issuer https://id.test --oidc-client-id qshield --oidc-role staff=read-only"
    ));
    command.env("SSL_CERT_FILE", CA);
    assert_says(&Finished::run(command).stderr, "Connection refused");
}
