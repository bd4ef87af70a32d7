//! `scan files` on what OpenSSL, OpenSSH, age and SoftHSM make.

use serde_json::Value;

use crate::peers::{Process, bin_folder};
use crate::support::{Sandbox, items};

const MODULE: &str = "/usr/lib/softhsm/libsofthsm2.so";

fn run_script(sandbox: &Sandbox, script: &str) {
    sandbox.write("script", script);
    let mut shell = sandbox.command("sh", "-e script");
    shell.env("PATH", format!("{}:/usr/bin:/bin", bin_folder().display()));
    shell.env("SOFTHSM2_CONF", sandbox.path("softhsm.conf"));
    Process::run(shell).assert_success();
}

fn scan(sandbox: &Sandbox, arguments: &str) -> Result<Vec<String>, String> {
    let mut command = sandbox.qshield(&format!("scan files {arguments} --format json"));
    let done = command.env("SOFTHSM2_CONF", sandbox.path("softhsm.conf")).output().unwrap();
    if !done.status.success() {
        return Err(String::from_utf8(done.stderr).unwrap());
    }
    let describe = |one: &Value| {
        let text = |field: &str| one[field].as_str().unwrap_or("unknown");
        let bits = one["key_bits"].as_u64().map(|bits| format!("-{bits}")).unwrap_or_default();
        format!(
            "{} {}{bits}{}",
            text("kind"),
            text("algorithm"),
            if one["weak"] == true { " weak" } else { "" }
        )
    };
    let scan: Value = serde_json::from_slice(&done.stdout).unwrap();
    let mut all = Vec::from_iter(items(&scan["findings"]).map(describe));
    all.sort();
    Ok(all)
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn what_openssl_openssh_and_age_write_is_named() {
    let sandbox = Sandbox::new();
    run_script(
        &sandbox,
        r#"
        echo secret > passphrase
        openssl req -x509 -newkey rsa:2048 -noenc -keyout rsa -out rsa.crt -subj /CN=a
        openssl req -x509 -newkey ml-dsa-65 -noenc -keyout ml -out ml.crt -subj /CN=b
        openssl req -newkey ec -pkeyopt group:P-384 -noenc -keyout ec -out request -subj /CN=c
        openssl x509 -req -in request -CA rsa.crt -CAkey rsa -sha1 -outform der -out sha1.crt
        cat ml.crt rsa.crt > bundle
        openssl crl2pkcs7 -nocrl -certfile bundle -outform der -out bundle.p7b
        openssl genrsa -traditional -out small 1024
        openssl rsa -in rsa -traditional -aes128 -passout file:passphrase -out old-locked
        openssl rsa -in rsa -RSAPublicKey_out -outform der -out rsa.pub
        openssl ec -in ec -outform der -out sec1
        openssl pkey -in ml -aes256 -passout file:passphrase -out ml.locked
        openssl pkey -in rsa -aes256 -passout file:passphrase -out rsa.locked
        openssl genpkey -algorithm x25519 -out x25519
        openssl genpkey -genparam -algorithm dh -pkeyopt group:ffdhe2048 -out dh
        openssl pkcs12 -export -in ml.crt -inkey ml -certfile rsa.crt -passout file:passphrase -out locked.p12
        openssl pkcs12 -export -in rsa.crt -inkey rsa -passout pass: -out open.p12
        echo "tls.crt: $(base64 -w0 bundle)" > secret.yaml
        ssh-keygen -q -t ed25519 -N secret -f ssh-ed
        ssh-keygen -q -t rsa -b 3072 -N '' -f ssh-rsa
        ssh-keygen -q -t ecdsa -b 521 -N '' -f ssh-ec
        ssh-keygen -q -s ssh-ed -P secret -I a ssh-ec.pub
        cat ssh-ed.pub ssh-rsa.pub > authorized_keys
        age-keygen -o age-old; age-keygen -pq -o age-new
        age -e -i age-old -o old.age script; age -e -a -i age-new -o new.age script
        echo '{"keys": [{"kty": "OKP", "crv": "Ed448", "x": "AQAB"}, {"crv": "P-256", "kty": "EC", "x": "AQ", "y": "AQ", "d": "AQ"}]}' > jwks
    "#,
    );
    let both = "certificate ML-DSA-65, certificate RSA-2048";
    for (arguments, expected) in [
        ("bundle", both),
        ("bundle.p7b", both),
        ("secret.yaml", both),
        ("sha1.crt", "certificate ECDSA-P384 weak"),
        ("request", "request ECDSA-P384"),
        (
            "rsa small old-locked",
            "private-key RSA, private-key RSA-1024 weak, private-key RSA-2048",
        ),
        ("rsa.pub sec1 x25519", "private-key ECDSA-P384, private-key X25519, public-key RSA-2048"),
        ("dh", "parameters DH-2048"),
        ("ml.locked locked.p12", "private-key unknown, private-key unknown"),
        (
            "ml.locked rsa.locked --passphrase-file passphrase",
            "private-key ML-DSA-65, private-key RSA-2048",
        ),
        ("locked.p12 --passphrase-file passphrase", &format!("{both}, private-key ML-DSA-65")),
        ("open.p12", "certificate RSA-2048, private-key RSA-2048"),
        (
            "ssh-ed ssh-rsa ssh-ec",
            "private-key ECDSA-P521, private-key Ed25519, private-key RSA-3072",
        ),
        ("authorized_keys", "public-key Ed25519, public-key RSA-3072"),
        ("ssh-ec-cert.pub", "certificate ECDSA-P521"),
        (
            "age-old age-new",
            "private-key X-Wing, private-key X25519, public-key X-Wing, public-key X25519",
        ),
        ("old.age new.age", "encrypted-file X-Wing, encrypted-file X25519"),
        ("jwks", "private-key ECDSA-P256, public-key Ed448"),
    ] {
        assert_eq!(scan(&sandbox, arguments).unwrap().join(", "), expected, "{arguments}");
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn softhsms_mechanisms_and_keys_are_listed_and_a_pin_goes_to_one_token() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "softhsm.conf",
        format!("directories.tokendir = {}\n", sandbox.path("tokens").display()),
    );
    run_script(
        &sandbox,
        &format!(
            r#"
        mkdir tokens; echo 1234 > pin; echo 9999 > wrong
        softhsm2-util --init-token --free --label bank --pin 1234 --so-pin 5678
        softhsm2-util --init-token --free --label spare --pin 4321 --so-pin 5678
        tool='pkcs11-tool --module {MODULE} --token-label bank --login --pin 1234'
        $tool --keypairgen --key-type rsa:2048 --label signing
        $tool --keypairgen --key-type EC:prime256v1 --label curve
        openssl rand -out des 24
        $tool --write-object des --type secrkey --key-type des3:24 --private --label old
        $tool --keygen --key-type aes:32 --private --label sound
        openssl req -x509 -newkey rsa:2048 -noenc -keyout key -outform der -out crt -subj /CN=a
        $tool --write-object crt --type cert
    "#
        ),
    );
    let on_tokens = |flags: &str| scan(&sandbox, &format!("--pkcs11 {MODULE} {flags}"));
    let (mechanisms, objects): (Vec<_>, Vec<_>) = on_tokens("--token bank --pin-file pin")
        .unwrap()
        .into_iter()
        .partition(|one| one.starts_with("mechanism"));
    let public = ["certificate RSA-2048", "public-key ECDSA-P256", "public-key RSA-2048"];
    let private = ["private-key ECDSA-P256", "private-key RSA-2048", "secret-key 3DES weak"];
    let mut all = [public, private].concat();
    all.sort();
    assert_eq!(objects, all);
    for name in ["RSA", "DSA", "DH", "ECDSA", "ECDH", "EdDSA", "MD5 weak", "3DES weak"] {
        assert!(mechanisms.contains(&format!("mechanism {name}")), "{mechanisms:?}");
    }
    let without_pin = on_tokens("").unwrap();
    assert_eq!(
        Vec::from_iter(without_pin.iter().filter(|one| !one.starts_with("mechanism"))),
        [&public[..], &["unread unknown"; 2]].concat()
    );

    for (flags, expected) in [
        ("--pin-file pin", "give --token one of: bank, spare"),
        ("--token shop", "no token has that label"),
        ("--token bank --pin-file wrong", "can't log in to token bank"),
    ] {
        let error = on_tokens(flags).unwrap_err();
        assert!(error.contains(expected) && !error.contains("9999"), "{error}");
    }
    assert!(scan(&sandbox, "--pkcs11 pin").unwrap_err().contains("as a PKCS#11 module"));
}
