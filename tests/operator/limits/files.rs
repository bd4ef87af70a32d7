//! The sizes of the files that commands read.

use qshield_crypto::algorithm::ED25519;

use crate::support::Sandbox;
use crate::support::pki::Ca;

const MIB: u64 = 1 << 20;

#[test]
fn a_file_one_byte_too_large_is_named_with_its_limit() {
    let sandbox = Sandbox::new();
    Ca::new(&sandbox, "root.crt", &ED25519);
    sandbox.write("revision.pub", "00".repeat(32));
    let serve = "serve --listen 0 --to 1";
    for (arguments, limit, cause) in [
        ("run large --check", 4 * MIB, "large: larger than 4 MiB"),
        ("policy show ./large", 4 * MIB, "large: larger than 4 MiB"),
        ("plan large", 4 * MIB, "large: larger than 4 MiB"),
        (&format!("{serve} --cert large"), 4 * MIB, "large: larger than 4 MiB"),
        (&format!("{serve} --cert root.crt --key large"), 4 * MIB, "large: larger than 4 MiB"),
        ("key list large", 4 * MIB, "large: larger than 4 MiB"),
        ("key rotate large", 4 * MIB, "large: larger than 4 MiB"),
        (
            &format!("{serve} --client-ca root.crt --crl large"),
            64 * MIB,
            "large: larger than 64 MiB",
        ),
        ("scan hosts --targets large", 64 * MIB, "large: larger than 64 MiB"),
        (
            "control evidence --verify large --key revision.pub",
            256 * MIB,
            "large: larger than 256 MiB",
        ),
        ("report large", 1024 * MIB, "large: larger than 1024 MiB"),
    ] {
        sandbox.write_sparse("large", "", limit + 1);
        sandbox.fails(arguments, 1, cause);
    }
}

#[test]
fn a_scenario_takes_names_issuers_and_titles_up_to_their_limits() {
    let sandbox = Sandbox::new();
    let scenario = |letters, issuers, titles| {
        let name = "é".repeat(letters);
        sandbox.write("d.csv", "title\n".repeat(titles) + "from,to,rate\na,a,1\n");
        sandbox.write(
            "plan.toml",
            format!(
                "[[host]]\nname = 'a'\n[[demand_file]]\nfile = 'd.csv'\nsuite = '{name}'\n\
                 [[suite]]\nname = '{name}'\nkey_exchange = 'X25519'\nsignature = 'Ed25519'\nissuers = {:?}",
                vec!["Ed25519"; issuers]
            ),
        );
    };
    scenario(200, 8, 19);
    assert_eq!(sandbox.json("plan plan.toml")["served"], 1.0);
    for (letters, issuers, titles, cause) in [
        (201, 8, 19, "from 1 to 200 letters"),
        (200, 9, 19, "at most 8 issuers"),
        (200, 8, 20, "no header in the first 20 rows"),
    ] {
        scenario(letters, issuers, titles);
        sandbox.fails("plan plan.toml", 1, cause);
    }
}

#[test]
fn the_file_commands_pass_on_the_librarys_limits() {
    let sandbox = Sandbox::new();
    sandbox.ok("key generate --algorithm age --out age.key");
    sandbox.ok("key generate --algorithm ML-DSA-44 --out sign.key");
    sandbox.write("recipients", sandbox.ok("key public age.key").repeat(257));
    sandbox.write("token", "a".repeat((64 << 10) + 1));
    sandbox.write("token.pub", sandbox.ok("key public sign.key"));
    for (arguments, cause) in [
        ("encrypt -r recipients token -o out".to_owned(), "256"),
        (format!("sign -k sign.key token -o {}", "a".repeat(248)), "247 bytes"),
        (format!("sign -k sign.key token -o out --context {}", "a".repeat(256)), "255"),
        ("token verify -k token.pub --issuer a --audience b token".to_owned(), "64 KiB"),
    ] {
        sandbox.fails(&arguments, 1, cause);
    }
}
