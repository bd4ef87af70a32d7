//! Compiled programs, and the libraries that they get their TLS from.

use serde_json::json;

use super::archives::{sorted_rows, tar, write_images};
use crate::scan::{assert_has, assert_mentions, rows};
use crate::support::Sandbox;

/// An ELF file that has these strings.
fn program(strings: &str) -> Vec<u8> {
    [&b"\x7fELF\x02\x01\x01"[..], &[0; 64], strings.replace('|', "\0").as_bytes(), b"\0"].concat()
}

fn go_program(version: &str, settings: &str) -> Vec<u8> {
    let header = [&b"\xff Go buildinf:\x08\x02"[..], &[0; 16], &[version.len() as u8]].concat();
    [&program("crypto/tls.(*Conn).Read"), &header, version.as_bytes(), settings.as_bytes()].concat()
}

#[test]
fn a_program_in_an_image_is_judged_by_the_library_that_the_last_layer_left() {
    let sandbox = Sandbox::new();
    let (old, new) = (program("../ssl/ssl_lib.c"), program("ssl/ssl_lib.c|?*X25519MLKEM768"));
    let (client, pinning) = (program("libssl.so.3"), program("libssl.so.3|prime256v1"));
    let (indirect, go) = (program("libcurl.so.4"), go_program("go1.25.1", ""));
    let off = go_program("go1.26.0", "\nbuild\tDefaultGODEBUG=tls3des=1,tlsmlkem=0\n");
    let caddy = go_program("go1.24.1", "\ndep\tgithub.com/caddyserver/caddy/v2\tv2.9.1\t");
    let base = tar(&[
        ("usr/lib/libssl.so.3", &old[..]),
        ("usr/lib/libcurl.so.4.8.0", &client),
        ("usr/bin/curl", &indirect),
        ("usr/bin/ls", &program("libc.so.6")),
        ("usr/bin/postgres", &pinning),
        ("opt/env/lib/libssl.so.3", &old),
        ("opt/env/bin/tool", &client),
        ("app/caddy", &caddy),
        ("app/go", &go),
        ("app/off", &off),
    ]);
    let layers = [base, tar(&[("usr/lib/libssl.so.3", &new[..])])];
    let [image, ..] = write_images(&sandbox, &layers, "A=1");
    assert_eq!(
        sorted_rows(&sandbox, image, &["path", "status", "evidence"]),
        [
            "app/caddy classical Go 1.24.1",
            "app/go unknown Go 1.25.1",
            "app/off classical Go 1.26.0",
            "opt/env/bin/tool classical OpenSSL",
            "opt/env/lib/libssl.so.3 classical OpenSSL",
            "usr/bin/postgres unknown OpenSSL",
            "usr/lib/libssl.so.3 quantum-safe OpenSSL, used by curl",
        ]
    );
    write_images(&sandbox, &layers, "GODEBUG=tlsmlkem=0");
    assert!(sorted_rows(&sandbox, image, &["path", "status"]).contains(&"app/go classical".into()));
    sandbox.write("alone", &client);
    assert_mentions(&sandbox.json("scan files alone"), "scan the folder that has it too");
}

#[test]
fn a_program_that_may_pin_a_classical_group_isnt_called_safe() {
    let sandbox = Sandbox::new();
    let library = program("ssl/ssl_lib.c|?*X25519MLKEM768");
    let names = ["X25519", "x448", "P-384:P-521", "ffdhe2048", "EC_KEY_new_by_curve_name"];
    for (name, status) in
        names.map(|name| (name, "unknown")).into_iter().chain([("X25519MLKEM768", "quantum-safe")])
    {
        let app = program(&format!("libssl.so.3|{name}"));
        sandbox.write("a.tar", tar(&[("app", &app[..]), ("libssl.so.3", &library)]));
        assert_eq!(sorted_rows(&sandbox, "a.tar", &["path", "status"])[0], format!("app {status}"));
    }
}

#[test]
fn a_call_that_sets_groups_by_number_is_recognised_or_assumed() {
    let sandbox = Sandbox::new();
    sandbox.write("all/libssl.so.3", program("ssl/ssl_lib.c|?*X25519MLKEM768"));
    let (x86_64, arm64, s390) = (0x3e, 0xb7, 0x16);
    // What clang makes of SSL_CTX_set1_groups(context, list, 2), and then of strchr(text, '[').
    for (processor, code, import, status) in [
        (x86_64, "ba020000004889dfbe5b000000e8", "SSL_CTX_ctrl", "unknown"),
        (x86_64, "6a5b5e6a025a4889dfe8", "SSL_ctrl", "unknown"),
        (arm64, "610b8052420080d200000094", "SSL_CTX_ctrl", "unknown"),
        (arm64, "610b805242008052f30300aa", "SSL_ctrl", "unknown"),
        (x86_64, "4889dfbe5b000000e8", "SSL_CTX_ctrl", "quantum-safe"),
        (arm64, "610b805200000094", "SSL_CTX_ctrl", "quantum-safe"),
        (x86_64, "ba020000004889dfbe5b000000e8", "SSL_connect", "quantum-safe"),
        (s390, "", "SSL_ctrl", "unknown"),
        (s390, "", "SSL_connect", "quantum-safe"),
    ] {
        let mut app =
            [program(&format!("libssl.so.3|{import}")), hex::decode(code).unwrap()].concat();
        app[18] = processor;
        sandbox.write("all/app", app);
        let found = sorted_rows(&sandbox, "all", &["path", "status"]);
        assert_eq!(found[0], format!("app {status}"), "{code} {import}");
    }
}

#[test]
fn a_built_in_openssl_is_safe_only_in_a_runtime() {
    let sandbox = Sandbox::new();
    for (rest, status) in [("", "unknown"), ("nodejs.org/download/release/v24.5.0", "quantum-safe")]
    {
        sandbox.write("server", program(&format!("ssl/ssl_lib.c|?*X25519MLKEM768|{rest}")));
        assert_has(&sandbox.findings_in("server")[0], json!({ "status": status }));
    }
}

#[test]
fn a_go_program_is_never_safe_since_its_own_list_of_groups_leaves_no_trace() {
    let sandbox = Sandbox::new();
    for (rest, status, says) in [
        ("", "unknown", "CurvePreferences"),
        ("\nbuild\tDefaultGODEBUG=tlsmlkem=0\n", "classical", "`go 1.26`"),
    ] {
        sandbox.write("server", go_program("go1.26.3", rest));
        let finding = &sandbox.findings_in("server")[0];
        assert_has(finding, json!({ "status": status }));
        assert_mentions(finding, says);
        assert!(!finding["advice"].to_string().contains("1.24"));
    }
}

#[test]
fn a_program_that_names_too_many_libraries_is_unknown() {
    let sandbox = Sandbox::new();
    for (count, status) in [(10, "quantum-safe"), (4096, "unknown")] {
        let libraries = String::from_iter((0..count).map(|number| format!("|lib{number}.so")));
        sandbox.write("libssl.so", program(&format!("ssl/ssl_lib.c|?*X25519MLKEM768{libraries}")));
        assert_has(&sandbox.findings_in("libssl.so")[0], json!({ "status": status }));
    }
    assert_mentions(&sandbox.findings_in("libssl.so")[0], "over 4,096 libraries");
}

#[test]
fn a_tls_library_is_found_4_steps_from_a_program() {
    for (steps, status) in [(4, "quantum-safe"), (5, "unknown")] {
        let sandbox = Sandbox::new();
        sandbox.write("all/0", program("libssl1.so"));
        for step in 1..steps {
            sandbox
                .write(&format!("all/libssl{step}.so"), program(&format!("libssl{}.so", step + 1)));
        }
        sandbox.write(&format!("all/libssl{steps}.so"), program("ssl/ssl_lib.c|?*X25519MLKEM768"));
        assert_eq!(sorted_rows(&sandbox, "all", &["path", "status"])[0], format!("0 {status}"));
    }
}

#[test]
fn a_mark_is_found_wherever_a_programs_chunks_divide_it() {
    let sandbox = Sandbox::new();
    for shift in (0..1100).step_by(50) {
        let padding = vec![0; (256 << 10) - 160 - shift];
        sandbox.write(
            &format!("all/{shift}"),
            [program(""), padding, go_program("go1.24.13", "")].concat(),
        );
    }
    assert_eq!(
        rows(&sandbox.json("scan files all")["findings"], &["evidence"]),
        ["Go 1.24.13"; 22]
    );
}

#[test]
fn programs_past_the_limit_of_lookups_are_unknown() {
    let sandbox = Sandbox::new();
    let names = Vec::from_iter((0..140).map(|number| format!("lib{number}.so")));
    let needs_all = program(&names.join("|"));
    sandbox.write("all", tar(&Vec::from_iter(names.iter().map(|name| (name, &needs_all[..])))));
    assert_mentions(&sandbox.json("scan files all"), "after 5,000,000 lookups");
}
