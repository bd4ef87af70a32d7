//! Chromium reads the control plane's dashboard.

use serde_json::{Value, json};

use crate::peers::Process;
use crate::peers::certificates::{self, P256};
use crate::peers::chromium::{self, UNTRUSTED};
use crate::peers::openssl::{self, Visit};
use crate::peers::postgres::Postgres;
use crate::support::{Fleet, Gateway, Sandbox, backend, echoes, eventually, items};

/// Every element and attribute that the page may have.
const OWN_MARKUP: &str = "<html> <head> <meta> <title> <style> <body> <header> <nav> <main> <footer> \
    <section> <div> <h1> <h2> <p> <pre> <code> <a> <b> <bdi> <small> <span> <strong> <time> <ul> <li> \
    <table> <thead> <tbody> <tr> <th> <td> <svg> <path> <rect> <text> lang charset name content id \
    class href scope datetime role aria-label aria-hidden aria-current viewBox d x y width height";

/// A browser that trusts a control plane's root, and has a read-only token.
struct Auditor<'a> {
    fleet: &'a Fleet,
    url: String,
    token: String,
}

impl<'a> Auditor<'a> {
    fn of(fleet: &'a Fleet) -> Self {
        let url = chromium::url(fleet.address);
        chromium::load(&fleet.sandbox, fleet.address).assert_says(UNTRUSTED);
        let hint = fleet.plane.wait_for("for Chromium, import ");
        let root = hint.split_once("import ").unwrap().1.split(' ').next().unwrap();
        chromium::trust(&fleet.sandbox, root);
        let token = fleet.grant("auditor");
        Self { fleet, url, token }
    }

    /// A step is a query, or the selector of a link to click.
    #[track_caller]
    fn tries<const N: usize>(&self, password: Option<&str>, steps: [&str; N]) -> [Value; N] {
        let steps = steps.map(|step| match step.starts_with('?') {
            true => format!("{}{step}", self.url),
            false => step.to_owned(),
        });
        chromium::browse(
            &self.fleet.sandbox,
            self.fleet.address,
            password,
            steps.each_ref().map(String::as_str),
        )
    }

    /// Also checks that each page is styled, has only its own markup, and fetched nothing.
    #[track_caller]
    fn reads<const N: usize>(&self, steps: [&str; N]) -> [Value; N] {
        let pages = self.tries(Some(&self.token), steps);
        for page in &pages {
            assert_eq!(page["status"], 200, "{page}");
            let mut foreign = texts(&page["markup"]);
            foreign.retain(|name| !OWN_MARKUP.split_whitespace().any(|own| own == *name));
            assert_eq!(foreign, [""; 0]);
            assert_eq!((&page["complaints"], &page["style_sheets"]), (&json!([]), &json!(1)));
            assert_eq!(texts(&page["requests"]).len(), 1, "{}", page["requests"]);
            assert!(texts(&page["links"]).iter().all(|link| link.starts_with(&self.url)));
            let policy = page["headers"]["content-security-policy"].as_str().unwrap();
            assert!(policy.starts_with("default-src 'none'; style-src 'sha256-"), "{policy}");
            assert!(policy.contains("frame-ancestors 'none'"), "{policy}");
        }
        pages
    }
}

fn texts(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|text| text.as_str().unwrap()).collect()
}

/// These columns of each row of a panel's table, joined by bars.
fn rows(page: &Value, panel: &str, columns: &[usize]) -> Vec<String> {
    let pick = |row| columns.iter().map(|column| texts(row)[*column].trim()).collect::<Vec<_>>();
    items(&page["panels"][panel]["rows"]).map(|row| pick(row).join(" | ")).collect()
}

#[track_caller]
fn shows(page: &Value, panel: &str, phrases: &[&str]) {
    let text = page["panels"][panel]["text"].as_str().unwrap_or("no such panel");
    for phrase in phrases {
        assert!(text.contains(phrase), "{panel} lacks {phrase:?}: {text}");
    }
}

/// Says whether OpenSSL was served. `flags` may hold spaces.
fn visit(fleet: &Fleet, node: &Gateway, flags: &[&str]) -> bool {
    let mut command =
        openssl::command(&fleet.sandbox, &format!("s_client -connect {}", node.address()));
    command.args(flags);
    Visit::by(Process::spawn(command)).was_echoed()
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn an_empty_dashboard_claims_nothing_and_opens_only_to_a_token() {
    let fleet = Fleet::new();
    let auditor = Auditor::of(&fleet);
    let [page] = auditor.reads(["?"]);
    shows(&page, "first-steps", &["qshield control invite --name"]);
    shows(&page, "policy", &["post-quantum", "Revision 1"]);
    for measure in ["key-exchange", "authentication"] {
        shows(&page, measure, &["unknown", "No connection observed", "Enforced now"]);
    }
    shows(&page, "node-counts", &["0 of 0"]);

    let long = format!("?service={}", "a".repeat(254));
    let bad =
        ["?period=2h", "?tenant=", "?service=%00", &long, "?colour=red", "?tenant=a&tenant=b"];
    let advice =
        ["1h, 24h, 7d, 30d, 1y", "`tenant` is", "one line", "253", "`colour`", "duplicate"];
    for (page, advice) in auditor.tries(Some(&auditor.token), bad).iter().zip(advice) {
        assert_eq!(page["status"], 400, "{page}");
        assert!(page["text"].as_str().unwrap().contains(advice), "{page}");
    }

    fleet.json("revoke auditor");
    for password in [None, Some("guess"), Some(auditor.token.as_str())] {
        let [page] = auditor.tries(password, ["?"]);
        assert_eq!((&page["status"], &page["panels"]), (&json!(401), &json!({})), "{page}");
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_dashboard_shows_what_a_fleet_did() {
    check_figures(&Fleet::new());
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_dashboard_shows_the_same_from_postgres() {
    let postgres = Postgres::start("off");

    check_figures(&Fleet::with(Sandbox::new(), &format!("--database {}", postgres.url())));
}

fn check_figures(fleet: &Fleet) {
    let auditor = Auditor::of(fleet);
    let mut pair = fleet.pair("db --label tenant=acme", "app");
    let web = fleet.serve("web --label tenant=shop", &format!("--public --to {}", backend::echo()));
    fleet.json("apply compatible --label tenant=shop");
    fleet.json("target --tenant idle --key-exchange 90");
    (0..3).for_each(|_| echoes(pair.client.address()).unwrap());
    let classical = ["-groups", "X25519", "-sigalgs", P256.scheme, "-servername", "old.example"];
    assert!(visit(fleet, &web, &["-groups", "X25519MLKEM768", "-sigalgs", P256.scheme]));
    assert!((0..2).all(|_| visit(fleet, &web, &classical)));

    let [page, shop, year, service, all] = auditor.reads([
        "?",
        "#tenants tbody a",
        "nav a:last-child",
        "#services tbody a",
        "#filters a",
    ]);
    assert_eq!(page["panels"]["first-steps"], Value::Null);
    shows(&page, "policy", &["post-quantum", "Revision 2", "compatible for tenant=shop"]);
    shows(&page, "node-counts", &["3 of 3", "3 online", "All reporting"]);
    shows(&page, "over-time", &["rev 2", "0 failures, 0 timeouts and 2 downgrades"]);
    for whole in [&page, &all] {
        shows(whole, "key-exchange", &["66.66%", "4 of 6 connections", "Not enforced everywhere"]);
        shows(whole, "authentication", &["50%", "3 of 6 connections", "Not enforced everywhere"]);
    }
    assert_eq!(
        rows(&page, "tenants", &[0, 2, 3, 4, 5, 6]),
        [
            "shop | 3 | 33.33% | 0% | 100% / 0% | ✕ Missed key exchange",
            "idle | 0 | unknown | unknown | 90% / 0% | ? Unknown",
            "acme | 3 | 100% | 100% | 100% / 0% | ✓ Met",
        ]
    );
    assert_eq!(
        rows(&page, "services", &[0, 2, 3, 7]),
        ["web | 3 | 33.33% | 2", "db | 3 | 100% | 0"]
    );
    assert_eq!(
        rows(&page, "classical", &[0, 2, 3, 4, 5]),
        [
            "127.0.0.1 client | old.example | ✕ X25519 | ✕ classical | 2",
            "127.0.0.1 client | no name | ✓ X25519MLKEM768 | ✕ classical | 1",
        ]
    );
    assert_eq!(
        rows(&page, "algorithms", &[0, 1, 2])[..2],
        ["✓ X25519MLKEM768 | ✓ ML-DSA-65 | 3", "✕ X25519 | ✕ ECDSA-P256 | 2"]
    );
    assert_eq!(
        rows(&page, "rollouts", &[0, 3, 5]),
        ["2 | apply | ✓ Finished", "1 | create | ✓ Finished"]
    );
    shows(&page, "rollouts", &["administrator ("]);
    assert_eq!(rows(&page, "certificates", &[0]), [""; 0]);
    for filtered in [&shop, &year, &service] {
        shows(filtered, "key-exchange", &["33.33%", "1 of 3 connections"]);
        assert_eq!(rows(filtered, "tenants", &[0]), ["shop"]);
    }
    shows(&service, "filters", &["tenant shop at service web"]);
    shows(&service, "alert-count", &["in 1 year"]);

    // A rollout that cuts clients off, and then one that a dead node holds up.
    fleet.json("apply post-quantum --cut-off");
    assert!((0..5).all(|_| !visit(fleet, &web, &classical)));
    let [page] = auditor.reads(["?period=1h"]);
    shows(&page, "key-exchange", &["66.66%", "Enforced now"]);
    shows(&page, "alerts", &["failures at web jumped after revision 3: 5 of 5"]);
    assert_eq!(rows(&page, "services", &[0, 5]), ["web | 5", "db | 0"]);

    pair.server.kill();
    fleet.fails("apply hqc --cut-off --timeout 1s");
    let [page] = auditor.reads(["?"]);
    shows(&page, "policy", &["post-quantum or hqc", "rolling out"]);
    shows(&page, "key-exchange", &["Required; 1 node unconfirmed"]);
    shows(&page, "node-counts", &["2 of 3", "2 online", "1 not reporting"]);
    shows(
        &page,
        "progress",
        &["Revision 4 is at the accept step", "2 of 3 nodes", "hqc for the fleet"],
    );
    assert_eq!(rows(&page, "progress", &[0, 1]), ["db | ✕ Offline"]);
    assert_eq!(rows(&page, "nodes", &[0, 1, 2])[0], "db | ✕ Offline and behind | 3");
    assert!(rows(&page, "gaps", &[0]).contains(&"db".to_owned()));
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_dashboard_lists_a_certificate_that_was_not_renewed() {
    let fleet = Fleet::with(Sandbox::new(), "--certificate-lifetime 4s");
    let auditor = Auditor::of(&fleet);
    fleet.serve("db", "--public").kill();
    eventually("the certificate expires", || {
        let [page] = auditor.reads(["?"]);
        rows(&page, "certificates", &[0, 1]) == ["db | ✕ Expired"]
    });
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn hostile_text_stays_text() {
    const LABEL: &str = r#""'></a></svg></style><img src=//x.test/l>&amp;&tenant=x#%41+é"#;
    const POLICY: &str = r#""'><iframe src=p onload=alert(1)>&lt;<!--.toml"#;
    const COMMON_NAME: &str = r#""'></td></table><script>alert(1)</script>&amp;"#;
    const URI: &str = r#"spiffe://x.test/"'><embed/src=//x.test/u>&lt;"#;
    const QUERY: &str = r#""'></style></svg></title><video src=//x.test/q>&amp;"#;
    const SNI: &str = "<marquee>sni</marquee>.test";
    const ODD_SNI: &str = "_javascript.xn--onerror.a--b.test";

    let fleet = Fleet::new();
    let (auditor, sandbox) = (Auditor::of(&fleet), &fleet.sandbox);
    sandbox.write(POLICY, "extends = \"compatible\"\n");
    let mut apply = sandbox.qshield("control apply");
    apply.arg(POLICY);
    Process::run(apply).assert_success();

    certificates::root(sandbox, "clients", P256);
    certificates::key(sandbox, "client", P256.recipe);
    let escaped = |text: &str| text.replace('/', "\\/").replace('"', "\\\"").replace('\'', "\\'");
    let uri = format!("subjectAltName=URI:{}", escaped(URI));
    for (file, names) in [
        ("common.crt", &["-subj", &format!("/CN={}", escaped(COMMON_NAME))][..]),
        ("uri.crt", &["-subj", "/CN=uri", "-addext", &uri]),
    ] {
        let flags = format!(
            "req -x509 -new -key client.key -CA clients.crt -CAkey clients.key -out {file}"
        );
        let mut request = openssl::command(sandbox, &flags);
        request.args(names);
        Process::run(request).assert_success();
    }
    let (label, echo) = (json!(LABEL), backend::echo());
    sandbox.write(
        "web.toml",
        format!("[[serve]]\nlisten = \"0\"\nlabel = {label}\nto = \"{echo}\"\nclient_ca = \"clients.crt\"\n"),
    );
    let web = fleet.join("web", "run web.toml");
    let visit_as =
        |file, sni| visit(&fleet, &web, &["-key", "client.key", "-cert", file, "-servername", sni]);
    assert!(visit_as("common.crt", ODD_SNI) && visit_as("uri.crt", ODD_SNI));
    // What isn't a DNS name ends the handshake, and so reaches no page.
    assert!(!visit_as("common.crt", SNI));
    // An alert quotes the service's name.
    assert!((0..5).all(|_| !visit(&fleet, &web, &[])));

    let encoded: String = QUERY.bytes().map(|byte| format!("%{byte:02X}")).collect();
    let query = format!("?tenant={encoded}&service={encoded}");
    let [page, followed, asked, asked_again] =
        auditor.reads(["?", "#services tbody a", &query, "nav a"]);
    for page in [&page, &followed] {
        assert_eq!(rows(page, "services", &[0, 2]), [format!("{LABEL} | 2")]);
    }
    shows(&followed, "filters", &[&format!("service {LABEL} only")]);
    shows(&page, "alerts", &[&format!("failures at {LABEL} jumped")]);
    for panel in ["policy", "nodes", "rollouts"] {
        shows(&page, panel, &[POLICY]);
    }
    let mut peers = rows(&page, "classical", &[0, 1, 2]);
    peers.sort();
    let expected = [&format!("CN={COMMON_NAME}"), URI]
        .map(|peer| format!("{peer} client | web {LABEL} | {ODD_SNI}"));
    assert_eq!(peers, expected);
    assert!(!page["text"].as_str().unwrap().contains("marquee"));
    for page in [&asked, &asked_again] {
        shows(page, "filters", &[&format!("tenant {QUERY} at service {QUERY} only")]);
        shows(page, "key-exchange", &["unknown"]);
    }

    // An error that quotes the query isn't HTML.
    let [refused] = auditor.tries(Some(&auditor.token), [&format!("?{encoded}=1")]);
    assert!(refused["status"] == 400 && refused["headers"]["content-type"] == "application/json");
    assert!(!texts(&refused["markup"]).contains(&"<video>"));
}
