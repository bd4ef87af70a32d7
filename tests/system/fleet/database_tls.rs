//! How the control plane verifies PostgreSQL on another host.

use crate::peers::certificates::{self, P256};
use crate::peers::postgres::Postgres;
use crate::support::{Gateway, Sandbox, in_own_network};

const ADDRESSES: &str = "ip address add 10.9.0.2/32 dev lo";
const HOST: [u8; 4] = [10, 9, 0, 2];

/// What it logs if it doesn't start. `system` is the file of the roots that stand for the public CAs.
fn refusal(sandbox: &Sandbox, url: &str, system: &str) -> Option<String> {
    let mut command = sandbox.qshield(&format!("control serve --listen 0 --database {url}"));
    sandbox.write("system/roots.crt", sandbox.read(system));
    command.env("SSL_CERT_FILE", "system/roots.crt").env("SSL_CERT_DIR", "system");
    let mut plane = Gateway::spawn(command);
    let is_over = || ["listening on", "error:"].iter().any(|text| plane.log().contains(text));
    crate::support::eventually("it starts or stops", is_over);
    (!plane.log().contains("listening on")).then(|| {
        assert_eq!(plane.wait_for_exit(), 1);
        plane.log()
    })
}

#[track_caller]
fn assert_refused(said: Option<String>, why: &str) {
    assert!(said.as_ref().is_some_and(|said| said.contains(why)), "{said:?}");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn another_host_is_verified_by_default_and_sslrootcert_is_the_only_root() {
    in_own_network(ADDRESSES, || {
        let (postgres, sandbox) = (Postgres::start_at(HOST.into(), "on"), Sandbox::new());
        sandbox.write("its.crt", postgres.root_pem());
        certificates::root(&sandbox, "other", P256);
        let with =
            |query: &str, system| refusal(&sandbox, &format!("{}{query}", postgres.url()), system);

        assert_refused(with("", "other.crt"), "name its CA with sslrootcert=FILE");
        assert_eq!(with("", "its.crt"), None);
        assert_eq!(with("?sslrootcert=its.crt", "other.crt"), None);
        for query in ["?sslrootcert=other.crt", "?sslmode=verify-full&sslrootcert=other.crt"] {
            assert_refused(with(query, "its.crt"), "UnknownIssuer");
        }
        let other_name = "?sslrootcert=its.crt&host=db.example&hostaddr=10.9.0.2";
        assert_refused(with(other_name, "its.crt"), "not valid for name");
        assert_eq!(with("?sslmode=require", "other.crt"), None);
    });
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn another_host_gets_no_cleartext_unless_the_url_asks_for_it() {
    in_own_network(ADDRESSES, || {
        let (postgres, sandbox) = (Postgres::start_at(HOST.into(), "off"), Sandbox::new());
        sandbox.write("its.crt", postgres.root_pem());
        assert_refused(refusal(&sandbox, &postgres.url(), "its.crt"), "does not support TLS");
        assert_eq!(
            refusal(&sandbox, &format!("{}?sslmode=disable", postgres.url()), "its.crt"),
            None
        );
    });
}
