//! What pods' sidecars carry, pass and refuse.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::pods::{App, Mesh, NAMESPACE, Pod, SECRET, ask, with_mesh};
use crate::intercept::{capture, has};

use crate::peers::{Process, bin_folder, openssl, python};
use crate::support::hosts::{BETWEEN, Host, shell};
use crate::support::{Finished, assert_says, eventually, items, logged};

const OUTBOUND_CLEARTEXT: &str = r#"direction="outbound",transport="cleartext""#;

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn unchanged_programs_talk_over_post_quantum_tls_and_never_in_cleartext() {
    with_mesh("", |mesh| {
        let web = |annotations| json!({"labels": {"app": "web"}, "annotations": annotations});
        let app = mesh.pod("app", 2);
        let db = mesh.start_pod(
            "db",
            3,
            web(json!({"qshield.internal/cleartext-ports": "9090"})),
            probed(),
        );
        let picky =
            mesh.start_pod("web", 4, web(json!({"qshield.internal/allow": "shop/app"})), json!({}));
        let _apps = [db.serve(8080), db.serve(9090)];

        by_pod_address(&mesh, &app, &db);
        by_service(&mesh, &app, &db, &picky);
        the_table_takes_50_000_entries_of_a_namespace_and_200_000_in_all(&mesh, &app, &db);
        to_what_is_not_meshed(&app, &db);
        from_what_is_not_meshed(&mesh, &db);
        // As if its sidecar had lost the control plane before it heard of `db`.
        let mut unaware = Command::new("bash");
        unaware.args(["-c", "cat </dev/tcp/10.9.0.3/9090"]).uid(15300).current_dir("/");
        assert_eq!(app.host.run(|| Finished::run(unaware)).stdout, "");
        db.sidecar.assert_outcome("refused_policy", "the client is a meshed pod");
        probes_run_inside_the_pod(&mesh, &db);

        let _app = picky.serve(8080);
        assert!(db.ask(picky.at(8080)).is_err());
        picky.sidecar.assert_outcome("refused_name", "spiffe://qshield.internal/ns/shop/sa/db");
        to_a_pod_that_is_not_in_the_table(&mesh, &app, &db);

        // A Job ends only if its sidecar does. After that, nothing leaves the pod.
        let (mut app, _outside) =
            (app, App::start("outside", format!("{BETWEEN}:82").parse().unwrap()));
        app.sidecar.signal(Signal::TERM);
        assert_eq!(app.sidecar.wait_for_exit(), 0);
        let refusal = app.ask(format!("{BETWEEN}:82").parse().unwrap()).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
    });
}

/// This is also how a headless Service is reached.
fn by_pod_address(mesh: &Mesh, app: &Pod, db: &Pod) {
    let sandbox = &mesh.fleet.sandbox;
    let before = app.metric("qshield_mesh_table_changes_total", "");
    let status = json!({"status": {"podIPs": db.host.ips.map(|ip| json!({"ip": ip}))}});
    mesh.cluster.kubectl(&format!(
        "-n {NAMESPACE} patch pod db --subresource status --type merge -p {status}"
    ));
    eventually("both addresses are listed", || app.metric("qshield_mesh_table_entries", "") == 4);
    assert!(app.metric("qshield_mesh_table_changes_total", "") <= before + 2);

    capture(sandbox, &db.host, "mesh.pcapng", || {
        // Even on the port that admits cleartext.
        for address in [db.host.port(8080), db.host.port(9090)].concat() {
            assert_eq!(app.ask(address).unwrap(), "db");
        }
    });
    assert!(!has(sandbox, "mesh.pcapng", SECRET));
    let groups = shell(&format!(
        "tshark -r {} -d tcp.port==15302,tls -Y 'tls.handshake.type == 2 && tcp.port == 15302' \
         -T fields -e tls.handshake.extensions_key_share_group",
        sandbox.path("mesh.pcapng").display()
    ));
    // 4588 is X25519MLKEM768.
    assert_eq!(groups, "4588\n".repeat(4));
    let caller = "spiffe://qshield.internal/ns/shop/sa/app";
    logged(&db.sidecar.outcome("ok"), json!({"identity": caller, "client_signature": "ML-DSA-65"}));

    let _private = db.host.run(|| App::start("private", ([127, 0, 0, 1], 7000).into()));
    assert!(app.ask(db.at(7000)).is_err());
    app.sidecar.assert_outcome("dial_failed", "its sidecar can't connect to port 7000");
    assert!(app.ask(db.at(15303)).is_err());
    db.sidecar.assert_outcome("no_route", "the sidecar's own");
}

fn by_service(mesh: &Mesh, app: &Pod, db: &Pod, web: &Pod) {
    let (service, serving) = (mesh.service("web"), web.serve(8080));
    let answers = || BTreeSet::from_iter((0..4).map(|_| app.ask(service).unwrap_or_default()));
    eventually("both get their turns", || answers() == ["db".to_owned(), "web".to_owned()].into());
    // As in a rolling update, where a program stops before the endpoints have changed.
    drop(serving);
    assert_eq!(answers(), ["db".to_owned()].into());

    let before = app.metric("qshield_mesh_table_changes_total", "");
    mesh.cluster.run_pod(NAMESPACE, "web", web.host.ips[0], false);
    eventually("it has left the Service", || app.metric("qshield_mesh_table_entries", "") == 6);
    assert_eq!(app.metric("qshield_mesh_table_changes_total", ""), before + 1);
    eventually("a pod reaches itself", || db.ask(service).is_ok_and(|name| name == "db"));
}

fn the_table_takes_50_000_entries_of_a_namespace_and_200_000_in_all(
    mesh: &Mesh,
    app: &Pod,
    db: &Pod,
) {
    // Each of its 100 ports counts once for itself, and once for each endpoint. Only `db` is ready.
    let large_service = |namespace: &str, endpoints: u16| {
        mesh.cluster.namespace(namespace, json!({}));
        let labels = json!({"kubernetes.io/service-name": "large"});
        let metadata = json!({"name": "large", "namespace": namespace, "labels": labels});
        let ports = Value::from_iter(
            (1..=100).map(|port| json!({"name": format!("p{port}"), "port": port})),
        );
        let unready = (1..endpoints).map(|n| json!({"addresses": [format!("10.8.{}.{}", n / 200, 1 + n % 200)], "conditions": {"ready": false}}));
        let endpoints = Value::from_iter(unready.chain([json!({"addresses": [db.host.ips[0]]})]));
        mesh.cluster.apply(json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata,
            "addressType": "IPv4", "ports": [{"name": "p80", "port": 8080}], "endpoints": endpoints,
        }));
        mesh.cluster.apply(json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": ports}}));
        let ip =
            mesh.cluster.get(&format!("-n {namespace} service large"))["spec"]["clusterIP"].take();
        SocketAddr::new(ip.as_str().unwrap().parse().unwrap(), 80)
    };
    let over = large_service("over", 500);
    mesh.fleet.plane.wait_for("can't reach the Service over/large");
    for namespace in ["first", "second", "third"] {
        let service = large_service(namespace, 499);
        eventually("it is in the table", || app.ask(service).is_ok());
    }
    assert!(app.ask(over).is_err());
    // The Service `web` has a few entries too.
    large_service("total", 499);
    mesh.fleet.plane.wait_for("can't reach the Service total/large");
}

fn to_what_is_not_meshed(app: &Pod, db: &Pod) {
    let outside: SocketAddr = format!("{BETWEEN}:81").parse().unwrap();
    let (_outside, before) = (
        App::start("outside", outside),
        app.metric("qshield_mesh_connections_total", OUTBOUND_CLEARTEXT),
    );
    assert_eq!(app.ask(outside).unwrap(), "outside");
    assert_eq!(app.metric("qshield_mesh_connections_total", OUTBOUND_CLEARTEXT), before + 1);
    assert_eq!(db.ask(db.at(8080)).unwrap(), "db");
}

fn from_what_is_not_meshed(mesh: &Mesh, db: &Pod) {
    mesh.create("legacy", json!({"labels": {"qshield.internal/mesh": "disabled"}}), json!({}));
    let legacy = Host::new("legacy", 5);
    mesh.cluster.run_pod(NAMESPACE, "legacy", legacy.ips[0], true);
    for address in [db.host.port(8080), db.host.port(15303)].concat() {
        assert_eq!(legacy.run(|| ask(address)).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }
    assert_eq!(legacy.run(|| ask(db.host.port(9090)[1])).unwrap(), "db");
    let mut sender = Value::Null;
    eventually("it is named", || {
        assert_eq!(legacy.run(|| ask(db.at(9090))).unwrap(), "db");
        let peers = mesh.fleet.json("traffic")["classical_peers"].take();
        sender =
            items(&peers).find(|one| one["peer"] == "shop/pod/legacy").cloned().unwrap_or_default();
        sender.is_object()
    });
    let node = "db.shop.sa.qshield.internal";
    logged(
        &sender,
        json!({"node": node, "listener": "port 9090", "key_exchange": "cleartext", "side": "client"}),
    );
    let evidence = mesh.fleet.run("evidence --format json");
    assert_says(&evidence.stdout, "cleartext_admitted");
    let page = shell(&format!(
        "{} -sSk --noproxy '*' --oauth2-bearer {} https://{BETWEEN}:7443/",
        bin_folder().join("curl").display(),
        mesh.fleet.grant("reader")
    ));
    assert_says(&page, "shop/pod/legacy");
    assert_says(&page, "Cleartext admitted by 1 pod");
    assert!(!page.contains("overdue for new certificates"));
}

fn probed() -> Value {
    let http = |path, port, scheme| json!({"httpGet": {"path": path, "port": port, "scheme": scheme}, "timeoutSeconds": 20});
    let grpc = |service| json!({"grpc": {"port": 8003, "service": service}, "timeoutSeconds": 20});
    json!({"containers": [
        {"name": "web", "image": "app", "ports": [{"name": "pages", "containerPort": 8001}],
         "startupProbe": {"tcpSocket": {"port": "pages"}, "timeoutSeconds": 20},
         "readinessProbe": http("/ready", json!("pages"), "HTTP"),
         "livenessProbe": http("/", json!(8002), "HTTPS")},
        {"name": "rpc", "image": "app", "startupProbe": grpc("up"), "readinessProbe": grpc("down")},
    ]})
}

fn probes_run_inside_the_pod(mesh: &Mesh, db: &Pod) {
    let sandbox = &mesh.fleet.sandbox;
    let probe = |container: usize, kind: &str| {
        let action = &db.spec["containers"][container][kind]["httpGet"];
        db.get(action["port"].as_u64().unwrap() as u16, action["path"].as_str().unwrap())
    };
    let passes = |container, kind| probe(container, kind).starts_with("HTTP/1.1 200");
    assert_says(&probe(0, "startupProbe"), "503 Service Unavailable");

    sandbox.write("www/other", "");
    openssl::run(
        sandbox,
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=app -keyout self.key -out self.crt",
    );
    let tls = "s_server -accept 8002 -www -tls1_2 -cert self.crt -key self.key";
    let mut servers = db.host.run(|| {
        [
            sandbox.command("python3", "-m http.server -d www 8001"),
            sandbox.command(bin_folder().join("openssl"), tls),
            python::command(sandbox, "health_service.py", "8003"),
        ]
        .map(Process::spawn)
    });
    for (container, kind) in [(0, "startupProbe"), (0, "livenessProbe"), (1, "startupProbe")] {
        eventually(kind, || passes(container, kind));
    }
    assert_says(&probe(1, "readinessProbe"), "didn't answer SERVING");
    assert_says(&probe(0, "readinessProbe"), "it answered 404");
    // The server redirects from a folder's name to its page.
    sandbox.write("www/ready/index.html", SECRET);
    assert!(probe(0, "readinessProbe").ends_with("\r\n\r\nok\n"));
    servers[0].wait_for("GET /ready/ ");
    assert_says(&db.get(15305, "/ready"), "404 Not Found");
}

fn to_a_pod_that_is_not_in_the_table(mesh: &Mesh, app: &Pod, db: &Pod) {
    let new = mesh.start_unannounced("new", 6, json!({}), json!({}));
    let (_app, sandbox) = (new.serve(8080), &mesh.fleet.sandbox);
    capture(sandbox, &db.host, "new.pcapng", || assert!(db.ask(new.at(8080)).is_err()));
    assert!(!has(sandbox, "new.pcapng", SECRET));

    // The table gives its address to another identity.
    mesh.create("bank", json!({}), json!({}));
    let before = app.metric("qshield_mesh_table_entries", "");
    mesh.cluster.run_pod(NAMESPACE, "bank", new.host.ips[0], true);
    eventually("it is listed", || app.metric("qshield_mesh_table_entries", "") > before);
    assert!(app.ask(new.at(8080)).is_err());
    app.sidecar.assert_outcome("refused_certificate", "isn't for bank.shop.sa.qshield.internal");
    assert_eq!(new.metric("qshield_mesh_connections_total", ""), 0);

    mesh.delete("bank");
    mesh.cluster.run_pod(NAMESPACE, "new", new.host.ips[0], true);
    eventually("it is reached", || app.ask(new.at(8080)).is_ok());
}
