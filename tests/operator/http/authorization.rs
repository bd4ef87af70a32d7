//! Who may do what: one gateway, and a table of attempts on it.

use std::net::TcpStream;
use std::time::{Duration, SystemTime};

use base64ct::{Base64, Base64UrlUnpadded, Encoding};
use qshield_pki::Certificate;
use rustls::crypto::aws_lc_rs::kx_group;

use crate::support::client::{Abilities, Client, Tls, tcp};
use crate::support::http::{self, Mirror, ask, bearer};
use crate::support::signer::{Forgery, Identity};
use crate::support::{Gateway, Sandbox, eventually};

const SETTINGS: &str = "
policy = 'compatible'
client_ca = ['ca/root.crt', 'legacy/root.crt']
crl = ['ca/crl.pem', 'legacy/crl.pem']
tokens = { keys = 'keys', audience = 'jobs' }
rule = [
    { public = true, methods = 'GET', paths = '/status' },
    { roles = ['viewer', 'submitter'], methods = 'GET', paths = ['/v1/{tenant}/jobs', '/v1/{tenant}/jobs/*'] },
    { roles = 'viewer', methods = 'GET', paths = '/v1/{tenant}/files/**' },
    { public = true, methods = 'GET', paths = '/site/**' },
    { roles = 'submitter', methods = 'POST', paths = '/v1/{tenant}/jobs' },
    { roles = 'admin', tenants = 'acme', methods = '*', paths = '/admin/*' },
    { roles = 'viewer', methods = 'GET', paths = '/v1/devices', legacy = true },
]
path = [{ prefix = '/v1/acme/jobs/7' }, { prefix = '/site/app' }]

[[serve.route]]
sni = 'strict.test'
policy = 'post-quantum'

[[serve.route]]
sni = 'cnsa2.test'
policy = 'only-87.toml'
client_ca = ['ca/root.crt', 'cnsa2/root.crt']

[[serve.route]]
sni = 'billing.test'
tokens = { audience = 'billing', lifetime = '1s' }

[[serve.route]]
sni = 'narrow.test'
client_ca = 'ca/root.crt'
allow = 'admin.test'
";

#[derive(Clone, Copy, Debug)]
enum Who {
    Nobody,
    Certificate(&'static str),
    /// The same, over X25519.
    OverClassical(&'static str),
    /// In the handshake.
    Forging(Forgery),
    Token(&'static str),
}

struct World {
    sandbox: Sandbox,
    service: Mirror,
    gateway: Gateway,
}

impl World {
    fn new() -> Self {
        let (sandbox, service) = (Sandbox::new(), Mirror::new());
        sandbox.ok("ca init --dir ca");
        sandbox.ok("ca init --dir legacy --root-algorithm ECDSA-P256");
        sandbox.ok("ca init --dir cnsa2 --root-algorithm ML-DSA-87 --algorithm ML-DSA-87");
        sandbox.ok("ca init --dir foreign --root-algorithm ML-DSA-65");
        sandbox.ok("token rotate keys");
        sandbox.write("only-87.toml", "extends = 'hybrid'\nsignatures = 'ML-DSA-87'");
        let viewer =
            |name, flags| sandbox.issue(name, &format!("--tenant acme --role viewer {flags}"));
        viewer("expired", "--valid 1s");
        viewer("viewer", "");
        viewer("revoked", "");
        viewer("server-only", "--usage server");
        viewer("composite", "--algorithm MLDSA65-ECDSA-P256-SHA512");
        viewer("classical-leaf", "--algorithm ECDSA-P256");
        viewer("classical-root", "--dir legacy");
        viewer("foreign", "--dir foreign");
        sandbox.issue("submitter", "--tenant acme --role submitter");
        sandbox.issue("admin", "--tenant acme --role admin");
        sandbox.issue("rival", "--tenant globex --role admin --role submitter");
        sandbox.issue("roleless", "--tenant acme");
        sandbox.issue("tenantless", "--role viewer");
        sandbox.ok("ca roll --dir ca --algorithm ECDSA-P384");
        viewer("classical-issuer", "--algorithm ML-DSA-65");
        sandbox.ok("ca roll --dir ca --algorithm MLDSA65-Ed25519-SHA512");
        for (name, from_end) in [("half-classical", 9), ("half-pq", 99)] {
            viewer(name, "");
            flip_signature_bit(&sandbox, &format!("{name}.crt"), from_end);
        }
        // A client signs for itself, by posing its own certificate as an issuing CA.
        for (from, to) in
            [("viewer.crt", "foreign/issuing/2.crt"), ("viewer.key", "foreign/issuing/2.key")]
        {
            sandbox.write(to, sandbox.read(from));
        }
        sandbox.issue("self-made", "--dir foreign --tenant acme --role admin");
        sandbox.write(
            "self-made.crt",
            sandbox.read("self-made.crt") + &sandbox.read("ca/issuing/1.crt"),
        );

        let gateway = sandbox.serve_http(service.address, SETTINGS);
        Self { sandbox, service, gateway }
    }

    fn connect(
        &self,
        socket: TcpStream,
        host: &str,
        abilities: Abilities<'_>,
    ) -> std::io::Result<Tls> {
        Client::new(&self.sandbox, abilities).handshake(socket, host)
    }

    /// The gateway's verdict, or for a failed handshake the log's.
    fn attempt(&self, who: Who, host: &str, asked: &str, headers: &str) -> String {
        let (mut abilities, mut headers) = (Abilities::default(), headers.to_owned());
        match who {
            Who::Nobody => {}
            Who::Certificate(name) => abilities.identity = Some(name),
            Who::OverClassical(name) => {
                (abilities.identity, abilities.groups) = (Some(name), CLASSICAL)
            }
            Who::Forging(forgery) => {
                (abilities.identity, abilities.forgery) = (Some("composite"), forgery)
            }
            Who::Token(name) => headers += &bearer(&self.sandbox.read(&format!("{name}.token"))),
        }
        if !headers.contains("Host:") {
            headers += &format!("Host: {host}\r\n");
        }
        let socket = tcp(self.gateway.address());
        let peer = format!("\"peer\":\"{}\"", socket.local_addr().unwrap());
        // An earlier attempt may have had the same port.
        let earlier = self.gateway.log().matches(&peer).count();
        self.connect(socket, host, abilities)
            .and_then(|mut stream| ask(&mut stream, asked, &headers))
            .map(|answer| answer.verdict())
            .unwrap_or_else(|_| {
                let line = self.gateway.json_line(earlier, &peer);
                format!("handshake {}", line["outcome"].as_str().unwrap())
            })
    }

    fn fetch_tokens(&self) {
        let keep = |name: &str, token: &str| self.sandbox.write(&format!("{name}.token"), token);
        let fetch = |name, flags| self.sandbox.token(&self.gateway, name, flags);
        for name in ["viewer", "revoked", "composite", "classical-leaf", "classical-root", "admin"]
        {
            keep(name, &fetch(name, ""));
        }
        keep("by-mutual-tls", &fetch("composite", "--login mutual-tls"));
        keep("billing", &fetch("viewer", "--server-name billing.test"));
        self.sandbox.write("x25519.toml", "extends = 'hybrid'\nkey_exchange = 'X25519'");
        keep("over-classical", &fetch("viewer", "--policy x25519.toml"));

        let genuine = self.sandbox.read("viewer.token");
        let [_, payload, tag] = genuine.split('.').collect::<Vec<_>>()[..] else {
            panic!("{genuine}")
        };
        let claims = String::from_utf8(Base64UrlUnpadded::decode_vec(payload).unwrap()).unwrap();
        let promoted = Base64UrlUnpadded::encode_string(
            claims.replace("[\"viewer\"]", "[\"admin\"]").as_bytes(),
        );
        assert_ne!(promoted, payload);
        keep("altered", &format!("qs1.{promoted}.{tag}"));
        keep("unsealed", &format!("qs1.{payload}."));
    }
}

static CLASSICAL: &[&dyn rustls::crypto::SupportedKxGroup] = &[kx_group::X25519];

fn flip_signature_bit(sandbox: &Sandbox, file: &str, from_end: usize) {
    let chain = Certificate::load_all(&sandbox.path(file)).unwrap();
    let mut ders: Vec<Vec<u8>> = chain.iter().map(|one| one.der().to_vec()).collect();
    *ders[0].iter_mut().nth_back(from_end).unwrap() ^= 1;
    let block = |der: &Vec<u8>| {
        format!(
            "-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n",
            Base64::encode_string(der)
        )
    };
    sandbox.write(file, ders.iter().map(block).collect::<String>());
}

#[test]
#[rustfmt::skip]
fn each_caller_gets_what_the_rules_allow_and_no_more() {
    use Who::*;
    let world = World::new();
    world.fetch_tokens();
    let short_lives_end = SystemTime::now() + Duration::from_secs(1);
    world.sandbox.ok("ca revoke --dir ca --name revoked.test");
    world.gateway.wait_for("reloaded");
    eventually("the short lives end", || SystemTime::now() > short_lives_end);

    let (lax, strict, jobs) = ("localhost", "strict.test", "GET /v1/acme/jobs/7");
    let (forbidden, stranger, bad_token) = ("403 forbidden", "401 unauthenticated", "401 refused_token");
    let (refused, half, bad) = ("handshake refused_certificate", "handshake composite_half", "400 bad_request");
    let forged = "X-Qshield-Identity: admin.test\r\nX-Qshield-Tenant: acme\r\nX-Qshield-Roles: admin\r\n";
    let table = [
        // Roles and tenants.
        (Certificate("viewer"), lax, jobs, "", "200"),
        (Certificate("viewer"), strict, "HEAD /v1/acme/jobs", "", "200"),
        (Certificate("viewer"), lax, "POST /v1/acme/jobs", "", forbidden),
        (Certificate("viewer"), lax, "get /v1/acme/jobs", "", forbidden),
        (Certificate("viewer"), lax, "GET /v1/globex/jobs/7", "", forbidden),
        (Certificate("viewer"), lax, "GET /unlisted", "", forbidden),
        (Certificate("submitter"), lax, "POST /v1/acme/jobs?x=/../", "", "200"),
        (Certificate("submitter"), lax, "DELETE /v1/acme/jobs/7", "", forbidden),
        (Certificate("admin"), lax, "DELETE /admin/queue", "", "200"),
        (Certificate("admin"), lax, jobs, "", forbidden),
        (Certificate("rival"), lax, "POST /v1/globex/jobs", "", "200"),
        (Certificate("rival"), lax, jobs, "", forbidden),
        (Certificate("rival"), lax, "GET /admin/queue", "", forbidden),
        (Certificate("roleless"), lax, jobs, "", forbidden),
        (Certificate("tenantless"), lax, jobs, "", forbidden),
        (Nobody, lax, "GET /status", "", "200"),
        (Nobody, lax, jobs, "", stranger),
        (Nobody, lax, "POST /.qshield/token", "", stranger),
        // Certificates.
        (Certificate("expired"), lax, jobs, "", refused),
        (Certificate("revoked"), lax, jobs, "", "handshake revoked"),
        (Certificate("foreign"), lax, jobs, "", refused),
        (Certificate("foreign"), lax, "GET /status", "", refused),
        (Certificate("server-only"), lax, jobs, "", refused),
        (Certificate("self-made"), lax, "GET /admin/queue", "", refused),
        (Certificate("viewer"), "narrow.test", jobs, "", "handshake refused_name"),
        // Composites, in the handshake and in the chain.
        (Forging(Forgery::None), strict, jobs, "", "200"),
        (Forging(Forgery::BadPostQuantum), lax, "GET /v1/devices", "", half),
        (Forging(Forgery::BadClassical), lax, "GET /v1/devices", "", half),
        (Forging(Forgery::NoPostQuantum), lax, "GET /v1/devices", "", half),
        (Forging(Forgery::NoClassical), lax, "GET /v1/devices", "", half),
        (Forging(Forgery::ClaimsClassical), lax, "GET /v1/devices", "", half),
        (Forging(Forgery::BothBad), lax, "GET /v1/devices", "", refused),
        (Certificate("half-classical"), lax, jobs, "", half),
        (Certificate("half-pq"), lax, jobs, "", half),
        // A classical link, wherever it is.
        (Certificate("classical-leaf"), strict, "GET /v1/devices", "", refused),
        (Certificate("classical-issuer"), strict, "GET /v1/devices", "", refused),
        (Certificate("classical-root"), strict, "GET /v1/devices", "", refused),
        (Certificate("classical-leaf"), lax, "GET /v1/devices", "", "200"),
        (Certificate("classical-leaf"), lax, jobs, "X-Qshield-Authentication: quantum-safe\r\n", forbidden),
        (Certificate("classical-issuer"), lax, jobs, "", forbidden),
        (Certificate("classical-root"), lax, jobs, "", forbidden),
        (OverClassical("viewer"), lax, "GET /v1/devices", "", "200"),
        (OverClassical("viewer"), lax, jobs, "", forbidden),
        // Tokens.
        (Token("viewer"), lax, jobs, "", "200"),
        (Token("composite"), strict, jobs, "", "200"),
        (Token("by-mutual-tls"), strict, jobs, "", "200"),
        (Token("viewer"), lax, "POST /v1/acme/jobs", "", forbidden),
        (Token("viewer"), lax, "POST /.qshield/token", "", stranger),
        (Token("altered"), lax, "GET /admin/queue", "", bad_token),
        (Token("unsealed"), lax, jobs, "", bad_token),
        (Token("unsealed"), lax, "GET /status", "", bad_token),
        (Token("revoked"), lax, jobs, "", "401 revoked"),
        (Token("billing"), "billing.test", jobs, "", bad_token),
        (Token("viewer"), "billing.test", jobs, "", bad_token),
        (Token("viewer"), "cnsa2.test", jobs, "", bad_token),
        (Token("viewer"), "narrow.test", jobs, "", bad_token),
        (Token("admin"), "narrow.test", "GET /admin/queue", "", "200"),
        (Token("viewer"), lax, jobs, "Authorization: Basic eDp5\r\n", bad),
        (Token("classical-leaf"), lax, "GET /v1/devices", "", "200"),
        (Token("classical-leaf"), lax, jobs, "", forbidden),
        (Token("classical-leaf"), strict, "GET /v1/devices", "", bad_token),
        (Token("classical-root"), strict, "GET /v1/devices", "", bad_token),
        (Token("over-classical"), lax, jobs, "", forbidden),
        (Token("over-classical"), strict, "GET /v1/devices", "", bad_token),
        // Headers and hosts.
        (Nobody, lax, "GET /admin/queue", forged, stranger),
        (Certificate("viewer"), lax, "GET /admin/queue", forged, forbidden),
        (Certificate("classical-leaf"), lax, "GET /v1/devices", "Host: strict.test\r\n", "421 misdirected"),
        (Certificate("classical-leaf"), lax, "GET /v1/devices", "Host: STRICT.test.:443\r\n", "421 misdirected"),
        (Certificate("viewer"), strict, jobs, "Host: localhost\r\n", "421 misdirected"),
        (Certificate("viewer"), lax, "GET https://strict.test/v1/devices", "", bad),
        (Certificate("viewer"), lax, jobs, "Host: localhost\r\nHost: strict.test\r\n", bad),
        (Certificate("admin"), lax, "CONNECT localhost:22", "Host: localhost:22\r\n", bad),
    ];
    // Each could be read as leaving any rule.
    let climbing = [
        "../../../admin/queue", "%2e%2e/%2e%2e/%2E%2E/admin/queue", ".%2e/x", "..%2f..%2f..%2fadmin",
        "%252e%252e/x", "..;/..;/..;/admin/queue", "..\\..\\admin", "..%5cadmin", "%c0%ae%c0%ae/x", "7%00", "%u002e",
        ".%FF./x", "..%20/x", "%252%2545%252e/x", "a%2F..%2F..%2Fjobs%2F7", ".%09./x",
    ];
    let mut paths = Vec::new();
    for tail in climbing {
        paths.extend(["jobs", "files"].map(|part| (Certificate("viewer"), format!("/v1/acme/{part}/{tail}"), bad)));
    }
    // These stay below `files/**` however they are read, but not below `jobs/*` or on one upstream.
    for (tail, as_a_job) in [("./7", bad), ("/7", bad), ("7//", forbidden), ("%37", bad), ("8%2F9", bad), ("7;x", bad), ("7%FF", bad)] {
        paths.push((Certificate("viewer"), format!("/v1/acme/jobs/{tail}"), as_a_job));
        paths.push((Certificate("viewer"), format!("/v1/acme/files/{tail}"), "200"));
        paths.push((Certificate("rival"), format!("/v1/acme/files/{tail}"), forbidden));
        paths.push((Nobody, format!("/v1/acme/files/{tail}"), stranger));
    }
    // From a public rule to a stricter one, to another tenant, or to another upstream.
    paths.extend([
        (Nobody, "/site/a%2Fb//100%25used/%E9", "200"),
        (Nobody, "/site/app/a%2Fb", "200"),
        (Nobody, "/site/..%2Fadmin/queue", bad),
        (Nobody, "/site/%2e%2e/admin/queue", bad),
        (Nobody, "//site/admin/queue", bad),
        (Nobody, "/site%2Fa", bad),
        (Nobody, "/status%2F..%2Fadmin%2Fqueue", bad),
        (Nobody, "/site//app", bad),
        (Nobody, "/site/app%2Fa", bad),
        (Nobody, "/site/app%252Fa", bad),
        (Nobody, "/site/app\\a", bad),
        (Nobody, "/site/app;a=b/c", bad),
        (Nobody, "/site/app./a", bad),
        (Nobody, "/site/%61pp", bad),
        (Nobody, "/site/app/../a", bad),
        (Nobody, "/site/a/../app", bad),
        (Certificate("viewer"), "/v1/acme/files/..%2F..%2Fglobex/files/a", bad),
        (Certificate("viewer"), "/v1/%61cme/files/a", bad),
        (Certificate("admin"), "/admin/queue%2Fall", bad),
    ].map(|(who, path, expected)| (who, path.to_owned(), expected)));
    paths.iter_mut().for_each(|(_, path, _)| path.insert_str(0, "GET "));
    let hidden = paths.iter().map(|(who, asked, expected)| (*who, lax, asked.as_str(), "", *expected));

    for (who, host, asked, headers, expected) in table.into_iter().chain(hidden) {
        let before = world.service.requests();
        let verdict = world.attempt(who, host, asked, headers);
        let reached = world.service.requests() - before;
        assert_eq!((verdict.as_str(), reached), (expected, usize::from(expected == "200")), "{who:?} at {host}: {asked} {headers:?}");
    }
    world.gateway.wait_for("its issuer isn't a CA");
    world.gateway.wait_for("the token has expired");
    challenges(&world);
}

fn challenges(world: &World) {
    let open =
        || world.connect(tcp(world.gateway.address()), "localhost", Abilities::default()).unwrap();
    let prove = |name: &str, forgery, signed_name: &str, host: &str| {
        let (mut stream, identity) = (open(), Identity::load(&world.sandbox, name, forgery));
        let nonce = http::nonce(&mut stream);
        let proof = http::proof(&identity, signed_name, &nonce, &stream);
        (http::submit(&mut stream, host, &proof).verdict(), stream, proof)
    };
    let (refused, half, stale) =
        ("403 refused_certificate", "403 composite_half", "403 refused_challenge");
    for (name, forgery, expected) in [
        ("composite", Forgery::BadPostQuantum, half),
        ("composite", Forgery::BadClassical, half),
        ("composite", Forgery::NoPostQuantum, half),
        ("composite", Forgery::NoClassical, half),
        ("half-pq", Forgery::None, half),
        ("viewer", Forgery::BothBad, refused),
        ("expired", Forgery::None, refused),
        ("foreign", Forgery::None, refused),
        ("self-made", Forgery::None, refused),
        ("server-only", Forgery::None, refused),
        ("revoked", Forgery::None, "403 revoked"),
    ] {
        assert_eq!(
            prove(name, forgery, "localhost", "localhost").0,
            expected,
            "{name} {forgery:?}"
        );
    }
    // Made for another gateway, whether or not the request owns up to it.
    assert_eq!(prove("viewer", Forgery::None, "evil.test", "localhost").0, refused);
    assert_eq!(prove("viewer", Forgery::None, "evil.test", "evil.test").0, stale);

    // Replayed: on its own connection, on another, and after a new challenge.
    let (verdict, mut stream, proof) = prove("composite", Forgery::None, "localhost", "localhost");
    assert_eq!(verdict, "200");
    assert_eq!(http::submit(&mut stream, "localhost", &proof).verdict(), stale);
    assert_eq!(http::submit(&mut open(), "localhost", &proof).verdict(), stale);
    let (_, mut stream, proof) = prove("composite", Forgery::None, "localhost", "localhost");
    http::nonce(&mut stream);
    assert_eq!(http::submit(&mut stream, "localhost", &proof).verdict(), stale);

    // Relayed: the victim signs our nonce, but on a connection of its own.
    let (mut ours, victims) = (open(), open());
    let victim = Identity::load(&world.sandbox, "composite", Forgery::None);
    let relayed = http::proof(&victim, "localhost", &http::nonce(&mut ours), &victims);
    assert_eq!(http::submit(&mut ours, "localhost", &relayed).verdict(), refused);
}
