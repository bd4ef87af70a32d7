//! What an ordinary website needs: no file, routes by path, fixed headers, a redirect, and proxies in front.

use std::io::{Read, Write};
use std::net::SocketAddr;

use serde_json::json;

use crate::http::proxy::PUBLIC;
use crate::support::backend::{self, Manual};
use crate::support::client::{Abilities, Client, tcp};
use crate::support::http::{Answer, Mirror, ask, read_answer, read_head, send};
use crate::support::{Sandbox, logged};

const HSTS: &str = "set_response_header = 'Strict-Transport-Security: max-age=31536000'\n";

fn values<'a>(head: &'a str, name: &str) -> Vec<&'a str> {
    head.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix(": ")).collect()
}

fn in_cleartext(address: SocketAddr, request: &str) -> Answer {
    let mut client = tcp(address);
    client.write_all(request.as_bytes()).unwrap();
    read_answer(&mut client).unwrap()
}

#[test]
fn flags_alone_serve_anyone_or_one_cas_clients() {
    let (sandbox, service) = (Sandbox::with_ca(), Mirror::new());
    let http = format!("--protocol http --to {}", service.address);
    let public = sandbox.serve(&format!("{http} --public --set-response-header X-Site:a"));
    let answer =
        ask(&mut sandbox.open(&public, None), "DELETE /a%2Fb", "X-Forwarded-For: 1.1.1.1\r\n");
    let answer = answer.unwrap();
    assert!(answer.body.starts_with("DELETE /a%2Fb HTTP/1.1"), "{answer:?}");
    assert_eq!(values(&answer.body, "x-forwarded-for"), ["127.0.0.1"]);
    assert_eq!(values(&answer.head, "x-site"), ["a"]);

    sandbox.issue("a", "");
    sandbox.issue("old", "--algorithm ECDSA-P256");
    let private = sandbox.serve(&format!("{http} --client-ca ca/root.crt"));
    for (name, authentication) in [("a", "quantum-safe"), ("old", "classical")] {
        let seen = ask(&mut sandbox.open(&private, Some(name)), "GET /", "").unwrap().body;
        assert_eq!(values(&seen, "x-qshield-identity"), [format!("{name}.test")]);
        assert_eq!(values(&seen, "x-qshield-authentication"), [authentication]);
    }
    assert!(ask(&mut sandbox.open(&private, None), "GET /", "").is_err());
    assert_eq!(service.requests(), 3);

    for (flags, message) in [
        ("--protocol http --to 1 --listen 0.0.0.0:0", "say who is admitted"),
        ("--protocol http", "needs its service's address"),
        ("--to 1 --trusted-proxy 10.0.0.1", "--protocol http"),
        ("--to 1 --redirect-from 2", "--protocol http"),
    ] {
        sandbox.fails(&format!("serve {flags}"), 2, message);
    }
}

#[test]
fn the_longest_prefix_of_whole_segments_picks_the_upstream() {
    let sandbox = Sandbox::new();
    let [site, api, files] = ["site", "api", "files"].map(|name| backend::http(name.to_owned()));
    let (_socket, dead) = backend::dead();
    let paths = format!(
        "{HSTS}{PUBLIC}
        [[serve.path]]\nprefix = '/api/'\nto = '{api}'\nset_response_header = 'X-Part: api'
        [[serve.path]]\nprefix = '/api/files'\nto = '{files}'
        [[serve.path]]\nprefix = '/assets/**'\nset_response_header = 'X-Part: assets'
        [[serve.path]]\nprefix = '/down'\nto = '{dead}'
        [[serve.route]]\nsni = 'other.test'"
    );
    let gateway = sandbox.serve_http(site, &paths);
    let mut client = sandbox.open(&gateway, None);
    for (path, upstream, part) in [
        ("/", "site", None),
        ("/api", "api", Some("api")),
        ("/api/queues/%2F/a?b=/api/files", "api", Some("api")),
        ("/api/files/a", "files", None),
        ("/apix", "site", None),
        ("/API", "site", None),
        ("/@scope%2fname", "site", None),
        ("/assets/a.css", "site", Some("assets")),
    ] {
        let Answer { head, body, .. } = ask(&mut client, &format!("GET {path}"), "").unwrap();
        assert_eq!((&*body, values(&head, "x-part").pop()), (upstream, part), "{path}");
        assert_eq!(values(&head, "strict-transport-security").len(), 1, "{path}");
    }
    let other = Client::new(&sandbox, Abilities::default());
    let mut other = other.handshake(tcp(gateway.address()), "other.test").unwrap();
    assert_eq!(ask(&mut other, "GET /api", "Host: other.test\r\n").unwrap().body, "site");

    // One part's outage is reported, and doesn't take the site out of its load balancer.
    assert_eq!(ask(&mut client, "GET /down", "").unwrap().verdict(), "502 dial_failed");
    let readiness = gateway.admin("/readyz");
    assert!(readiness.contains(" 200 ") && readiness.contains("route /down: no healthy upstream"));

    // What is known of a path's upstream outlasts a reload.
    let selections = || gateway.metric("qshield_upstream_selections_total", "route=\"/api/files\"");
    let before = selections();
    sandbox.configure_http(site, &paths.replace("'/api/'", "'/v2'"));
    gateway.wait_for("reloaded");
    assert!(before > 0 && selections() == before);
    for (path, upstream) in [("/api", "site"), ("/v2", "api")] {
        assert_eq!(ask(&mut client, &format!("GET {path}"), "").unwrap().body, upstream);
    }
}

#[test]
fn a_paths_open_request_is_checked_against_its_own_upstream_settings() {
    let (sandbox, service) = (Sandbox::new(), Manual::new());
    sandbox.write("brief.toml", "extends = 'hybrid'\ndrain = '0s'");
    let settings = |of_route: &str, of_path: &str| {
        format!("{of_route}\n{PUBLIC}[[serve.path]]\nprefix = '/a'\n{of_path}")
    };
    let gateway = sandbox.serve_http(service.address, &settings("", ""));
    let mut client = sandbox.open(&gateway, None);
    send(&mut client, "GET /a", "").unwrap();
    let mut upstream = service.accept();
    read_head(&mut upstream).unwrap();
    sandbox.configure_http(service.address, &settings("", "upstream_tls.policy = 'brief.toml'"));
    gateway.assert_outcome("drained", "must now speak TLS");
}

#[test]
fn fixed_headers_replace_or_remove_whatever_either_side_sent() {
    let (sandbox, service) = (Sandbox::new(), Manual::new());
    let settings = format!(
        "{HSTS}remove_response_header = 'Server'
        set_request_header = ['X-Role: guest', 'X-Role: visitor', 'Host: inner.test']
        remove_request_header = ['X-Debug', 'Via']
        rule = {{ public = true, methods = 'POST', paths = '/**' }}"
    );
    let gateway = sandbox.serve_http(service.address, &settings);
    let mut client = sandbox.open(&gateway, None);
    let forged = "X-Role: admin\r\nX_Role: admin\r\nX.Debug: 1\r\n";
    let framing = "Connection: x-role\r\nTrailer: x-role, x-sum\r\nTransfer-Encoding: chunked\r\n";
    send(&mut client, "POST /", &format!("{forged}{framing}")).unwrap();
    client.write_all(b"0\r\nx-role: admin\r\nx-sum: 1\r\n\r\n").unwrap();
    let mut upstream = service.accept();
    let head = read_head(&mut upstream).unwrap();
    assert_eq!(values(&head, "x-role"), ["guest", "visitor"]);
    assert_eq!(values(&head, "host"), ["inner.test"]);
    assert!(!["admin", "debug", "via"].iter().any(|text| head.contains(text)), "{head}");
    assert_eq!(read_head(&mut upstream).unwrap(), "0\r\nx-sum: 1\r\n\r\n");

    let theirs = "Server: old\r\nStrict-Transport-Security: max-age=0\r\nContent-Length: 0";
    upstream.write_all(format!("HTTP/1.1 200 OK\r\n{theirs}\r\n\r\n").as_bytes()).unwrap();
    let (passed, refused) = (read_answer(&mut client), ask(&mut client, "GET /", ""));
    for (answer, code) in [(passed.unwrap(), 200), (refused.unwrap(), 401)] {
        assert_eq!(values(&answer.head, "strict-transport-security"), ["max-age=31536000"]);
        assert!(answer.code == code && !answer.head.contains("server"), "{answer:?}");
    }
}

#[test]
fn a_redirect_leads_only_to_a_name_in_the_certificate() {
    let (sandbox, service) = (Sandbox::new(), Mirror::new());
    let settings = |port| format!("redirect_from = 0\nredirect_port = {port}\n{HSTS}{PUBLIC}");
    let gateway = sandbox.serve_http(service.address, &settings(443));
    let redirect = |asked: &str, host: &str| {
        let answer = in_cleartext(gateway.listener(1), &format!("{asked}\r\n{host}\r\n"));
        // Browsers must ignore HSTS in cleartext.
        assert!(!answer.head.contains("strict") && !answer.body.contains("evil"), "{answer:?}");
        format!("{} {}", answer.code, values(&answer.head, "location").concat())
    };
    let (get, ours) = ("GET /a%2F?b=c HTTP/1.1", "Host: LocalHost.:80\r\n");
    for (asked, host, expected) in [
        (get, ours, "301 https://localhost/a%2F?b=c"),
        (get, "Host: [::1]\r\n", "301 https://[::1]/a%2F?b=c"),
        ("POST / HTTP/1.1", ours, "308 https://localhost/"),
        ("OPTIONS * HTTP/1.0", "", "308 https://localhost/"),
        ("GET //evil.test/%0d%0aA:b HTTP/1.1", ours, "301 https://localhost//evil.test/%0d%0aA:b"),
        (
            get,
            "Host: localhost\r\nX-Forwarded-Host: evil.test\r\n",
            "301 https://localhost/a%2F?b=c",
        ),
        (get, "Host: evil.test\r\n", "421 "),
        (get, "Host: localhost.evil.test\r\n", "421 "),
        (get, "Host: localhost@evil.test\r\n", "400 "),
        (get, "Host: localhost:80@evil.test\r\n", "400 "),
        (get, "Host: evil.test/localhost\r\n", "400 "),
        (get, "Host: evil.test\\.localhost\r\n", "400 "),
        (get, "Host: localhost\r\nHost: evil.test\r\n", "400 "),
        (get, "Host: localhost\r\n evil.test\r\n", "400 "),
        (get, "", "400 "),
        ("GET http://evil.test/ HTTP/1.1", ours, "400 "),
        ("GET @evil.test HTTP/1.1", ours, "400 "),
    ] {
        assert_eq!(redirect(asked, host), expected, "{asked} {host:?}");
    }
    gateway.assert_outcome("misdirected", "no certificate here");

    sandbox.configure_http(service.address, &format!("name = 'new.test'\n{}", settings(8443)));
    gateway.wait_for("reloaded");
    assert_eq!(redirect("GET / HTTP/1.1", "Host: new.test\r\n"), "301 https://new.test:8443/");
    assert_eq!(service.requests(), 0);
}

#[test]
fn cleartext_on_the_tls_port_is_told_to_use_https() {
    let (sandbox, service) = (Sandbox::new(), Mirror::new());
    let gateway = sandbox.serve_http(service.address, PUBLIC);
    let long = format!("GET / HTTP/1.1\r\nHost: a\r\nCookie: {}\r\n\r\n", "a".repeat(5000));
    for request in ["GET / HTTP/1.0\r\n\r\n", &long] {
        let answer = in_cleartext(gateway.address(), request);
        assert!(answer.code == 400 && answer.body.contains("Use https://"), "{answer:?}");
    }
    gateway.assert_outcome("malformed", "https://");
    assert_eq!(service.requests(), 0);
}

#[test]
fn only_a_trusted_proxy_can_name_the_client_whose_limit_is_used() {
    let (sandbox, service) = (Sandbox::new(), Mirror::new());
    let keys = "accept_proxy = '127.0.0.1'\ntrusted_proxy = '10.0.0.0/8'\nlimit.rate = '1/h'";
    let gateway = sandbox.serve_http(service.address, &format!("{keys}\n{PUBLIC}"));
    let from = |peer: &str, claimed: &str| {
        let mut socket = tcp(gateway.address());
        let family = if peer.contains(':') { 6 } else { 4 };
        socket.write_all(format!("PROXY TCP{family} {peer} {peer} 1 443\r\n").as_bytes()).unwrap();
        let client = Client::new(&sandbox, Abilities::default()).handshake(socket, "localhost");
        let headers = format!(
            "Host: localhost\r\nX-Forwarded-For: {claimed}\r\nX_Forwarded_For: evil\r\nX-Real-IP: evil\r\n\
             Forwarded: for=evil\r\nX-Forwarded-Host: evil\r\nX-Forwarded-Proto: evil\r\n"
        );
        let answer = ask(&mut client.unwrap(), "GET /", &headers).unwrap();
        assert!(!answer.body.contains("evil"), "{answer:?}");
        format!("{} {}", answer.code, values(&answer.body, "x-forwarded-for").join("|"))
    };
    for (peer, claimed, expected) in [
        ("192.0.2.1", "192.0.2.2", "200 192.0.2.1"),
        ("192.0.2.1", "192.0.2.3, 10.0.0.1", "429 "),
        ("10.0.0.1", "192.0.2.3, 192.0.2.1", "429 "),
        ("10.0.0.1", "evil, 192.0.2.1, 192.0.2.2, 10.0.0.2", "200 192.0.2.2, 10.0.0.2, 10.0.0.1"),
        ("10.0.0.1", "192.0.2.3", "200 192.0.2.3, 10.0.0.1"),
        ("10.0.0.1", "evil", "200 10.0.0.1"),
        // One host has a whole /64.
        ("2001:db8::1", "192.0.2.4", "200 2001:db8::1"),
        ("10.0.0.1", "2001:db8::2", "429 "),
        ("2001:db8:0:1::1", "192.0.2.4", "200 2001:db8:0:1::1"),
    ] {
        assert_eq!(from(peer, claimed), expected, "{peer} for {claimed}");
    }
    logged(&gateway.json_line(0, "\"client\":\"192.0.2.3\""), json!({"peer": "10.0.0.1:1"}));

    let mut admin = tcp(gateway.admin_address());
    admin.write_all(b"PROXY UNKNOWN\r\nGET /healthz HTTP/1.0\r\n\r\n").unwrap();
    assert_eq!(read_answer(&mut admin).unwrap().code, 200);
}

#[test]
fn http_1_0_needs_no_host_and_options_may_ask_about_the_whole_server() {
    let (sandbox, service) = (Sandbox::new(), Mirror::new());
    let narrow = "[[serve.route]]\nsni = 'narrow.test'\n\
                  rule = { public = true, methods = '*', paths = ['/', '/*', '/a/**'] }";
    let gateway = sandbox.serve_http(service.address, &format!("{PUBLIC}{narrow}"));
    let raw = |name: &str, request: &str| {
        let client = Client::new(&sandbox, Abilities::default());
        let mut client = client.handshake(tcp(gateway.address()), name).unwrap();
        client.write_all(format!("{request}\r\n\r\n").as_bytes()).unwrap();
        read_answer(&mut client).unwrap()
    };
    // A client that dials an address sends no server name.
    for name in ["narrow.test", "127.0.0.1"] {
        let seen = raw(name, "OPTIONS / HTTP/1.0\r\nVia: 1.1 cdn").body;
        assert_eq!(values(&seen, "host"), [name]);
        assert_eq!(values(&seen, "via"), ["1.1 cdn", "1.0 qshield"]);
    }
    let seen = raw("localhost", "OPTIONS * HTTP/1.0\r\nMax-Forwards: 2").body;
    assert!(seen.starts_with("OPTIONS * HTTP/1.1") && values(&seen, "max-forwards") == ["1"]);
    for (name, request, code) in [
        ("localhost", "OPTIONS * HTTP/1.0\r\nMax-Forwards: 0", 200),
        ("narrow.test", "OPTIONS * HTTP/1.0", 401),
        ("localhost", "GET * HTTP/1.0", 400),
        ("localhost", "GET / HTTP/1.1", 400),
        ("localhost", "GET / HTTP/1.0\r\nHost: narrow.test", 421),
    ] {
        assert_eq!(raw(name, request).code, code, "{request}");
    }
    assert_eq!(service.requests(), 3);
}

#[test]
fn only_a_named_protocol_is_upgraded_to() {
    let (sandbox, service) = (Sandbox::new(), Manual::new());
    sandbox.write("brief.toml", "extends = 'hybrid'\ndrain = '0s'");
    let settings = |allowed: &str| {
        format!(
            "policy = 'brief.toml'\n{PUBLIC}[[serve.path]]\nprefix = '/exec'\nallow_upgrade = '{allowed}'"
        )
    };
    let gateway = sandbox.serve_http(service.address, &settings("SPDY/3.1"));
    let attempt = |path: &str, asked: &str, given: &str| {
        let mut client = sandbox.open(&gateway, None);
        let headers = format!("Connection: Upgrade, HTTP2-Settings\r\nUpgrade: {asked}\r\n");
        send(&mut client, &format!("POST {path}"), &headers).unwrap();
        let mut upstream = service.accept();
        let heard = values(&read_head(&mut upstream).unwrap(), "upgrade").concat();
        let switch = format!("HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: {given}\r\n\r\n");
        upstream.write_all(switch.as_bytes()).unwrap();
        (format!("{heard} {}", read_answer(&mut client).unwrap().code), client, upstream)
    };
    for (path, asked, given, expected) in [
        ("/", "SPDY/3.1", "SPDY/3.1", " 502"),
        ("/exec", "h2c", "h2c", " 502"),
        ("/exec", "h2c, SPDY/3.1", "h2c", "SPDY/3.1 502"),
        ("/exec", "SPDY/3.1", "SPDY/3.1, h2c", "SPDY/3.1 502"),
    ] {
        assert_eq!(attempt(path, asked, given).0, expected, "{path} {asked} {given}");
    }
    // The service might decline, and then read the body as a request.
    let with_body = "Connection: Upgrade\r\nUpgrade: SPDY/3.1\r\nContent-Length: 9\r\n";
    let answer = ask(&mut sandbox.open(&gateway, None), "POST /exec", with_body).unwrap();
    assert!(answer.code == 400 && !service.was_dialled(), "{answer:?}");

    let (seen, mut client, mut upstream) = attempt("/exec", "spdy/3.1", "SPDY/3.1");
    assert_eq!(seen, "SPDY/3.1 101");
    client.write_all(b"up").unwrap();
    upstream.read_exact(&mut [0; 2]).unwrap();
    sandbox.configure_http(service.address, &settings("tcp"));
    logged(&gateway.json_line(0, "\"code\":101"), json!({"outcome": "drained", "bytes_in": 2}));
}

#[test]
fn site_settings_that_cant_mean_what_they_say_are_refused() {
    let sandbox = Sandbox::new();
    let long = |bytes| format!("set_request_header = 'A: {}'", "a".repeat(bytes));
    let check = |rest: &str| {
        sandbox.configure_http(([127, 0, 0, 1], 1).into(), rest);
        sandbox.run("run q.toml --check")
    };
    assert_eq!(check(&long(8 << 10)).code, 0);
    for (rest, message) in [
        (
            r#"set_response_header = "A: secret\r\nSet-Cookie: b""#,
            "q.toml:6: `set_response_header`",
        ),
        (r#"set_request_header = "A: secret\nB: c""#, "printable ASCII, on one line"),
        (r#"set_request_header = "A: secret\u0000""#, "printable ASCII"),
        (r#"set_request_header = "A: secret\u2028B: c""#, "printable ASCII"),
        (r#"set_request_header = "A\r\nB: secret""#, "one word"),
        ("set_request_header.A = 'secret'", "and not a table"),
        ("set_request_header = 'A secret'", "a colon"),
        (&long((8 << 10) + 1), "over 8 KiB"),
        ("set_request_header = 'Content_Length: 0'", "framing"),
        ("remove_response_header = 'Transfer-Encoding'", "framing"),
        ("set_request_header = 'X-Qshield-Roles: admin'", "only qshield sets it"),
        ("set_request_header = 'Host: a/b'", "the host isn't a name"),
        ("set_request_header = ['Host: a', 'Host: b']", "one host"),
        ("remove_request_header = 'Host'", "needs a host"),
        ("remove_request_header = 'X-*'", "in full"),
        ("allow_upgrade = 'H2C'", "never passes"),
        ("allow_upgrade = 'HTTP/2.0'", "never passes"),
        ("allow_upgrade = 'tcp, h2c'", "isn't one protocol"),
        ("trusted_proxy = 'cdn.test'", "isn't an IP address"),
        ("redirect_from = 80", "give `redirect_port`"),
        ("redirect_port = 443", "give `redirect_from`"),
        ("path.to = 2", "`prefix` is missing"),
        ("path.prefix = 'api'", "start with a slash"),
        ("path.prefix = '/'", "every path"),
        ("path.prefix = '/a/*/b'", "plain segments"),
        ("path = [{ prefix = '/a' }, { prefix = '/a/' }]", "another path has this prefix"),
        ("path = { prefix = '/a', send_proxy = true }", "X-Forwarded-For"),
    ] {
        let checked = check(rest);
        let says = |text| checked.stderr.contains(text);
        assert!(checked.code == 1 && says(message) && !says("secret"), "{rest:.70}: {checked:?}");
    }
    let unused = "[[serve]]\nlisten = 0\nprotocol = 'http'\npath = { prefix = '/a', to = 2 }\n";
    sandbox.write("q.toml", format!("{unused}route = {{ sni = 'a', to = 1 }}"));
    sandbox.fails("run q.toml --check", 1, "routes don't inherit these");
}
