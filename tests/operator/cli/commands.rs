//! Commands that end by themselves, and mistakes on the command line.

use crate::support::{Sandbox, items};

#[test]
fn built_in_policies_never_change() {
    let listed = Sandbox::new().run("policy list --format json");
    assert_eq!(listed.stdout, include_str!("policies.json"));
}

#[test]
fn policy_show_explains_a_file() {
    let sandbox = Sandbox::new();
    sandbox.write("strict.toml", "extends = 'hybrid'\nkey_exchange = ['secp384r1mlkem1024']\n");
    let shown = sandbox.json("policy show strict.toml");
    assert!(shown["schema"] == 1 && shown["key_exchange"][0] == "SecP384r1MLKEM1024", "{shown}");
    assert!(sandbox.run("policy show strict.toml").stdout.contains("SecP384r1MLKEM1024\n"));
}

#[test]
fn bad_usage_exits_2_and_names_the_flag() {
    let sandbox = Sandbox::new();
    for (arguments, expected) in [
        ("serve --allow api.test", "--allow: names prove nothing without a CA"),
        ("serve --policy hybird", "did you mean `hybrid`"),
        ("serve --key a.key", "--key: 1 for 0 certificates"),
        ("serve --name a.test --cert a.pem", "--name:"),
        ("serve --to http://localhost:80", "is a URL"),
        ("serve --send-proxy", "--send-proxy:"),
        ("serve --workers 1025", "from 1 to 1024"),
        ("connect --listen 1 --to 1", "own address"),
        ("connect --listen 0 --to 1 --ca a.pem --system-roots", "--system-roots:"),
    ] {
        sandbox.fails(arguments, 2, expected);
    }
}

#[test]
fn check_reads_everything_and_writes_nothing() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "q.toml",
        "access_log = 'access.log'\n[[serve]]\nlisten = 1\nto = 'db.internal:5432'\n",
    );
    let checked = sandbox.run("run q.toml --check");
    assert_eq!(checked.code, 0);
    assert!(checked.stderr.contains("db.internal:5432 may leave this host in cleartext"));
    assert!(!sandbox.path("home").exists() && !sandbox.path("access.log").exists());

    for (line, expected) in [
        ("polcy = 'hybrid'", "q.toml:3: unknown key `polcy` (did you mean `policy`?)"),
        ("to = 'localhost:1'", "own address"),
        ("cert = 'missing.pem'", "missing.pem: can't read it"),
    ] {
        sandbox.write("q.toml", format!("[[serve]]\nlisten = 1\n{line}\n"));
        sandbox.fails("run q.toml --check", 1, expected);
    }
}

#[test]
fn a_listener_beyond_loopback_must_say_whom_it_admits() {
    let sandbox = Sandbox::with_ca();
    // `run --check` binds nothing, and these two are refused before they would.
    sandbox.fails("serve --listen 0.0.0.0:1 --to 6379", 2, "`--client-ca FILE`");
    sandbox.fails("connect --listen [::]:1 --to db.test:2", 2, "`--public`");
    let serve = |rest: &str| format!("[[serve]]\nlisten = '0.0.0.0:1'\n{rest}");
    let connect = |rest: &str| format!("[[connect]]\nlisten = '0.0.0.0:1'\nto = 2\n{rest}");
    let route = "[[serve.route]]\nsni = 'a.test'\nto = 3\n";
    for (settings, refusal) in [
        (serve("to = 2"), Some("would reach 127.0.0.1:2 from")),
        (serve("to = 2\nprotocol = 'postgres'"), Some("would reach 127.0.0.1:2 from")),
        (serve("to = 2\npublic = false"), Some("would reach 127.0.0.1:2 from")),
        (serve(route), Some("(the route for a.test)")),
        (serve(&format!("to = 2\n{route}public = true")), Some("would reach 127.0.0.1:2 from")),
        (connect(""), Some("use this gateway's identity")),
        (serve(""), None),
        (serve("to = 2\npublic = true"), None),
        (serve(&format!("client_ca = 'ca/root.crt'\n{route}")), None),
        (serve("to = 2\nprotocol = 'http'"), None),
        (connect("public = true"), None),
    ] {
        sandbox.write("q.toml", &settings);
        match refusal {
            Some(why) => drop(sandbox.fails("run q.toml --check", 1, why)),
            None => drop(sandbox.ok("run q.toml --check")),
        }
    }
}

#[test]
fn a_port_in_use_is_named() {
    let sandbox = Sandbox::new();
    let first = sandbox.serve("");
    let address = first.address();
    sandbox.fails(&format!("serve --listen {address}"), 1, &format!("can't listen on {address}"));
}

#[test]
fn the_example_passes_the_check_without_a_warning_about_its_settings() {
    let sandbox = Sandbox::new();
    sandbox.write("q.toml", include_str!("../../../examples/gateway.toml"));
    let checked = sandbox.json("run q.toml --check");
    assert_eq!(checked["routes"].as_array().unwrap().len(), 4);
    assert!(items(&checked["warnings"]).all(|text| text.as_str().unwrap().contains("local CA")));
}
