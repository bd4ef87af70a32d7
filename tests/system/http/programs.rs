//! Everyday programs use one site through nginx and through qshield, and must fare the same.

use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::peers::python::Service;
use crate::peers::{Process, bin_folder, chromium, openssl};
use crate::support::ca::{CLASSICAL, issue};
use crate::support::{Sandbox, backend, eventually};

const GRPC_SERVICE: &str = "/grpc.health.v1.Health";

/// A fresh site behind one proxy. Its certificates are classical, since most of these programs are.
struct Site {
    sandbox: Sandbox,
    address: SocketAddr,
    is_nginx: bool,
}

/// Gives what `visit` saw, which must be the same through both, as must the requests that the site got.
/// `keys` go on qshield's listener.
#[track_caller]
fn through_both(others: &Others, keys: &str, visit: impl Fn(&Site) -> String) -> String {
    let [theirs, ours] = [true, false].map(|is_nginx| {
        let site = Site { sandbox: Sandbox::new(), address: backend::lasting_address(), is_nginx };
        let sandbox = &site.sandbox;
        sandbox.json(&format!("ca init --dir ca {CLASSICAL}"));
        let names = format!("--name localhost --name {}", site.address.ip());
        issue(sandbox, "server", &format!("--usage server {names}"));
        sandbox.write("requests", "");
        let service = Service::start(sandbox, "site_service.py");
        let _proxy = match is_nginx {
            true => (Some(site.nginx(service.address, others)), None),
            false => {
                site.configure_qshield(service.address, others, keys);
                (None, Some(sandbox.start("run q.toml")))
            }
        };
        let seen = visit(&site);
        let mut requests = Vec::from_iter(sandbox.read("requests").lines().map(str::to_owned));
        requests.sort();
        requests.dedup();
        (seen, requests)
    });
    assert_eq!(ours, theirs, "qshield, and then nginx");
    format!("{}\n{}", ours.0, ours.1.join("\n"))
}

/// The services beside the site. One that a test doesn't use refuses connections.
struct Others {
    socket: SocketAddr,
    grpc: SocketAddr,
    _unused: socket2::Socket,
}

impl Others {
    fn none() -> Self {
        let (_unused, dead) = backend::dead();
        Self { socket: dead, grpc: dead, _unused }
    }
}

impl Site {
    fn configure_qshield(&self, service: SocketAddr, others: &Others, keys: &str) {
        let (address, Others { socket, grpc, .. }) = (self.address, others);
        let settings = format!(
            "[[serve]]
            listen = '{address}'
            protocol = 'http'
            policy = 'compatible'
            cert = 'server.crt'
            key = 'server.key'
            to = '{service}'
            rule = {{ public = true, methods = ['GET', 'POST', 'PUT'], paths = '/**' }}
            path = [{{ prefix = '/socket', to = '{socket}' }}, {{ prefix = '{GRPC_SERVICE}', to = '{grpc}' }}]
            {keys}"
        );
        self.sandbox.write("q.toml", settings);
    }

    fn nginx(&self, service: SocketAddr, others: &Others) -> Process {
        let (address, Others { socket, grpc, .. }) = (self.address, others);
        let folders = ["client_body", "proxy", "fastcgi", "scgi", "uwsgi"];
        let folders = folders.map(|module| format!("{module}_temp_path temporary;")).concat();
        let settings = format!(
            "daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
            http {{ access_log off; {folders} server {{
                listen {address} ssl http2;
                ssl_certificate server.crt; ssl_certificate_key server.key;
                client_max_body_size 0;
                proxy_http_version 1.1; proxy_buffering off; proxy_request_buffering off;
                proxy_set_header Host $http_host; proxy_set_header X-Forwarded-Proto https;
                if ($request_method = PATCH) {{ return 401; }}
                location / {{ proxy_pass http://{service}; }}
                location /socket {{
                    proxy_pass http://{socket};
                    proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade;
                }}
                location {GRPC_SERVICE} {{ grpc_pass grpc://{grpc}; }}
            }} }}"
        );
        self.sandbox.write("nginx.conf", settings);
        let nginx = self.sandbox.command("/usr/sbin/nginx", "-p . -c nginx.conf -e stderr");
        let nginx = Process::spawn(nginx);
        eventually("nginx listens", || TcpStream::connect(address).is_ok());
        nginx
    }

    /// With none of the user's settings, proxies or registries.
    fn command(&self, program: impl AsRef<std::ffi::OsStr>, arguments: &str) -> Command {
        let mut command = self.sandbox.command(program, arguments);
        command.env_clear().env("HOME", self.sandbox.path("user"));
        command.env("PATH", std::env::var_os("PATH").unwrap()).env("GIT_CONFIG_NOSYSTEM", "1");
        command
    }

    #[track_caller]
    fn run(&self, program: impl AsRef<std::ffi::OsStr>, arguments: &str) -> String {
        Process::run(self.command(program, arguments)).assert_success().output.clone()
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn git_pushes_and_clones_over_both_versions_of_http() {
    let (debian, recent) = (Path::new("/usr/bin/git"), bin_folder().join("../git/bin/git"));
    let clients = [
        ("debian-1", debian, "-c http.version=HTTP/1.1"),
        // With libcurl 7.88, some HTTP/2 pushes that outgrow the buffer hang, behind nginx too:
        // git has sent the whole pack, and waits on its own pipe for more.
        ("debian-2", debian, "-c http.version=HTTP/2 -c http.postBuffer=8m"),
        ("recent-2", &recent, "-c http.version=HTTP/2"),
    ];
    let seen = through_both(&Others::none(), "", |site| {
        let root = site.sandbox.path("ca/root.crt");
        let git = |arguments: &str| site.run(debian, arguments);
        git("init --initial-branch main work");
        // Past its buffer of 1 MiB, git sends a push without a length.
        openssl::run(&site.sandbox, &format!("rand -out work/large {}", 3 << 20));
        git("-C work add large");
        git("-C work -c user.name=a -c user.email=a@b commit --message first");
        let intact = clients.map(|(name, program, settings)| {
            git(&format!("init --bare --initial-branch main {name}.git"));
            let over = format!("-c http.sslCAInfo={} {settings}", root.display());
            let remote = format!("https://{}/git/{name}.git", site.address);
            site.run(program, &format!("{over} -C work push {remote} main"));
            site.run(program, &format!("{over} clone {remote} copy-{name}"));
            site.sandbox.bytes(&format!("copy-{name}/large")) == site.sandbox.bytes("work/large")
        });
        format!("{intact:?}")
    });
    assert!(seen.starts_with("[true, true, true]"), "{seen}");
    assert!(seen.contains("POST /git/recent-2.git/git-receive-pack"), "{seen}");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn npm_publishes_and_installs_a_scoped_package() {
    let seen = through_both(&Others::none(), "", |site| {
        let (sandbox, registry) = (&site.sandbox, format!("//{}/npm/", site.address));
        let settings = format!(
            "registry=https:{registry}\n{registry}:_authToken=any\ncafile={}\n\
             audit=false\nfund=false\nupdate-notifier=false\nfetch-retries=0\n",
            sandbox.path("ca/root.crt").display()
        );
        sandbox.write("user/.npmrc", settings);
        sandbox.write("widget/package.json", r#"{"name": "@acme/widget", "version": "1.0.0"}"#);
        sandbox.write("widget/index.js", "the widget");
        sandbox.write("app/package.json", "{}");
        site.run("npm", "publish ./widget --cache publisher");
        site.run("npm", "install @acme/widget --prefix app --cache installer");
        sandbox.read("app/node_modules/@acme/widget/index.js")
    });
    assert!(seen.starts_with("the widget") && seen.contains("GET /npm/@acme%2fwidget\n"), "{seen}");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn chromium_uses_a_websocket_and_server_sent_events() {
    let sandbox = Sandbox::new();
    let socket = Service::start(&sandbox, "websocket_peer.py");
    let seen = through_both(&Others { socket: socket.address, ..Others::none() }, "", |site| {
        chromium::trust_in_nss(&site.sandbox, "ca/root.crt");
        let page = chromium::load(&site.sandbox, site.address).assert_success().output.clone();
        page.split_once("<p id=\"seen\">").unwrap().1.split('<').next().unwrap().to_owned()
    });
    assert!(seen.starts_with("echo first second h2\n"), "{seen}");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_go_grpc_client_calls_streams_and_reads_refusals() {
    let (sandbox, peer) = (Sandbox::new(), bin_folder().join("grpc_peer"));
    let service = Service::spawn(sandbox.command(&peer, "serve"));
    let others = Others { grpc: service.address, ..Others::none() };
    let call = |site: &Site, flags: &str| {
        site.run(&peer, &format!("-ca ca/root.crt {flags} {}", site.address))
    };
    let seen = through_both(&others, "limit = { rate = '1/h', burst = 62 }", |site| {
        let seen = ["-callers 6 -calls 10", "-watch", "-service absent"].map(|it| call(site, it));
        if !site.is_nginx {
            let limited: Value = call(site, "").parse().unwrap();
            assert_eq!(limited, json!({"ResourceExhausted": 1}));
        }
        seen.concat()
    });
    assert_eq!(seen.trim(), "{\"OK\":60}\n{\"OK\":1}\n{\"NotFound\":1}");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn debians_curl_sees_an_early_answer_to_a_large_http2_upload() {
    let seen = through_both(&Others::none(), "", |site| {
        site.sandbox.write("large", vec![0; 32 << 20]);
        let codes = [("PATCH", "refused"), ("PUT", "too-large")].map(|(method, path)| {
            let arguments = format!(
                "--disable --silent --http2 --cacert ca/root.crt --output answer --request {method} \
                 --upload-file large --write-out %{{http_code}} https://{}/{path}",
                site.address
            );
            let codes = (0..10).map(|_| Process::run(site.command("/usr/bin/curl", &arguments)));
            let mut codes = Vec::from_iter(codes.map(|report| report.output));
            // Only qshield is under test, so an answer that is lost through nginx doesn't count.
            codes.retain(|code| !(site.is_nginx && code == "000"));
            codes.dedup();
            codes.join(" ")
        });
        codes.join(", ")
    });
    assert!(seen.starts_with("401, 413\n"), "{seen}");
}
