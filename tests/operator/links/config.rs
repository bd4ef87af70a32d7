//! Links in the settings.

use super::open;
use crate::support::client::{ping, read_until_reset};
use crate::support::{Sandbox, assert_reason, backend, echoes};

#[test]
fn settings_that_make_no_link_are_refused_with_the_mend() {
    let sandbox = Sandbox::for_links();
    let (connect, qkd) = ("connect --listen 0 --to 1", "--qkd https://k --qkd-ca c --qkd-cert c");
    for (command, expected) in [
        ("serve --link".to_owned(), "give the clients' CA as well"),
        (format!("{connect} --link"), "give `cert` as well"),
        (format!("{connect} --link --cert web.pem --alpn h2"), "a protocol of its own"),
        (format!("{connect} {qkd}"), "give `link` as well"),
        (format!("{connect} --link --qkd https://k"), "--qkd-ca"),
        (format!("{connect} --link --qkd-mode preferred"), "--qkd <URL>"),
        (format!("{connect} --link {qkd} --qkd-peer db"), "write NAME=SAE_ID"),
    ] {
        sandbox.fails(&command, 2, expected);
    }
    let serve = "[[serve]]\nlisten = 1\nto = 2\nclient_ca = 'ca.crt'\nlink = true\n";
    for (more, expected) in [
        ("protocol = 'http'", "q.toml:5: `link`: links carry tcp and postgres"),
        ("[serve.qkd]\nurl = 'https://k'\ncert = 'c'", "q.toml:6: `ca` is missing"),
        ("[serve.qkd]\nmode = 'optional'", "q.toml:7: `mode`: write required or preferred"),
    ] {
        sandbox.write("q.toml", format!("{serve}{more}"));
        let done = sandbox.run("run q.toml");
        assert!(done.code != 0 && done.stderr.contains(expected), "{done:?}");
    }
}

#[test]
fn a_link_reaches_its_routes_upstream_alone_and_follows_a_reload() {
    let sandbox = Sandbox::for_links();
    sandbox.set_policy("db", &[super::ML_KEM], "drain = '100ms'");
    let file = |to, link| {
        format!(
            "[[serve]]\nlisten = 0\nto = '{}'\ncert = 'db.pem'\nclient_ca = 'ca.crt'\n\
             policy = 'db.toml'\n[[serve.route]]\nsni = 'db'\nto = '{to}'\nlink = {link}\n",
            backend::greeter("other")
        )
    };
    sandbox.write("q.toml", file(backend::echo(), true));
    let server = sandbox.start("run q.toml");
    let connect = "listen = 0\nlink = true\nca = 'ca.crt'\ncert = 'web.pem'\nserver_name = 'db'";
    sandbox.write("c.toml", format!("[[connect]]\n{connect}\nto = '{}'", server.address()));
    let client = sandbox.start("run c.toml");
    echoes(client.address()).unwrap();
    let mut stream = open(&client);

    sandbox.write("q.toml", file(backend::greeter("moved"), true));
    server.wait_for("reloaded");
    assert_eq!(
        std::io::read_to_string(crate::support::client::tcp(client.address())).unwrap(),
        "moved"
    );
    ping(&mut stream).unwrap();

    sandbox.write("q.toml", file(backend::echo(), false));
    read_until_reset(stream);
    assert_reason(&server.link_line("closed", 0), "drained", "links were turned off");
}
