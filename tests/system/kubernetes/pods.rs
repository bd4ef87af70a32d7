//! A control plane with the chart's permissions and webhook, and network namespaces that stand in
//! for pods. In each, the test runs the containers that the webhook added, as a kubelet would.

use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::net::{Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

use serde_json::{Value, json};

use super::cluster::{Cluster, patiently, succeeded};
use crate::support::hosts::{BETWEEN, Host};
use crate::support::{Finished, Fleet, Gateway, PATIENCE, Sandbox, eventually, items};

pub const NAMESPACE: &str = "shop";
pub const SECRET: &str = "correct-horse-battery";
const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/helm/qshield");

pub struct Mesh {
    pub fleet: Fleet,
    pub cluster: Cluster,
}

pub struct Pod {
    pub sidecar: Gateway,
    pub name: String,
    /// As the API server has it.
    pub spec: Value,
    pub host: Host,
}

/// It stops listening when dropped.
pub struct App(Arc<TcpListener>);

/// `flags` go to the control plane. The namespace `shop` is labelled.
pub fn with_mesh(flags: &str, test: impl FnOnce(Mesh)) {
    // With no kube-proxy, a connection to a Service that isn't meshed is refused.
    let setup = format!(
        "ip link add br0 type bridge; ip link set br0 up; ip addr add {BETWEEN}/24 dev br0
         ip route add local 10.96.0.0/16 dev lo; export KUBECONFIG=kubeconfig"
    );
    crate::support::in_own_network_with_users(&setup, || test(Mesh::start(flags)));
}

impl Mesh {
    fn start(flags: &str) -> Self {
        let (cluster, sandbox) = (Cluster::start(), Sandbox::new());
        cluster.namespace("qshield", json!({}));
        cluster.namespace(NAMESPACE, json!({"qshield.internal/mesh": "enabled"}));
        let parts = "-s templates/rbac.yaml -s templates/webhook.yaml";
        let template = format!("template qshield {CHART} -n qshield {parts}");
        cluster.apply(succeeded(Finished::run(cluster.command("helm", &template))));
        cluster.kubectl(&format!("apply -f {CHART}/crds"));
        let url = json!({"url": format!("https://{BETWEEN}:9443/inject")});
        let patch = [0, 1].map(|index| {
            json!({"op": "replace", "path": format!("/webhooks/{index}/clientConfig"), "value": url})
        });
        let patch = json!(patch);
        cluster
            .kubectl(&format!("patch mutatingwebhookconfiguration qshield --type json -p {patch}"));

        std::fs::copy(cluster.kubeconfig_of("qshield", "qshield"), sandbox.path("kubeconfig"))
            .unwrap();
        std::fs::set_permissions(sandbox.path(""), Permissions::from_mode(0o755)).unwrap();
        let flags =
            format!("--kubernetes --sidecar-image qshield --webhook-listen {BETWEEN}:9443 {flags}");
        let fleet = Fleet::at(format!("{BETWEEN}:7443").parse().unwrap(), sandbox, &flags);
        let mesh = Self { fleet, cluster };
        patiently("the API server trusts the webhook", || {
            mesh.dry_run(json!({}), json!({})).code == 0
        });
        mesh
    }

    /// What the API server would make of a pod.
    pub fn dry_run(&self, metadata: Value, spec: Value) -> Finished {
        self.cluster.sandbox.write("pod.json", manifest("trial", metadata, spec).to_string());
        self.cluster.try_kubectl("create --validate=false --dry-run=server -o json -f pod.json")
    }

    /// Its service account is its name, less any digits. Gives its spec.
    pub fn create(&self, name: &str, metadata: Value, mut spec: Value) -> Value {
        let account = name.trim_end_matches(char::is_numeric);
        let own = json!({"name": account, "namespace": NAMESPACE});
        self.cluster.apply(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": own}));
        spec["serviceAccountName"] = account.into();
        self.cluster.apply(manifest(name, metadata, spec));
        self.cluster.get(&format!("-n {NAMESPACE} pod {name}"))["spec"].take()
    }

    /// Starts a pod at 10.9.0.NUMBER, and keeps that from the API server. Returns once it has enrolled.
    pub fn start_unannounced(&self, name: &str, number: u8, metadata: Value, spec: Value) -> Pod {
        let (spec, host) = (self.create(name, metadata, spec), Host::new(name, number));
        host.shell(&format!("ip link set lo up; ip route add default via {BETWEEN}"));
        succeeded(self.run_container(&host, &spec, 0, "", Finished::run));
        let token = self.cluster.pod_token(NAMESPACE, name, "qshield");
        let sidecar = self.run_container(&host, &spec, 1, &token, Gateway::spawn);
        let pod = Pod { sidecar, name: name.to_owned(), spec, host };
        pod.sidecar.wait_for("following the control plane");

        pod
    }

    /// Returns once its own sidecar has heard of it.
    pub fn start_pod(&self, name: &str, number: u8, metadata: Value, spec: Value) -> Pod {
        let pod = self.start_unannounced(name, number, metadata, spec);
        pod.wait_until_ready();
        let before = pod.metric("qshield_mesh_table_changes_total", "");
        self.cluster.run_pod(NAMESPACE, name, pod.host.ips[0], true);
        eventually("it is listed", || pod.metric("qshield_mesh_table_changes_total", "") > before);
        pod
    }

    pub fn pod(&self, name: &str, number: u8) -> Pod {
        self.start_pod(name, number, json!({}), json!({}))
    }

    pub fn delete(&self, pod: &str) {
        self.cluster.kubectl(&format!("-n {NAMESPACE} delete pod {pod} --force"));
    }

    /// From its port 80 to the port 8080 of the pods whose label `app` is its name.
    pub fn service(&self, name: &str) -> SocketAddr {
        let spec = json!({"selector": {"app": name}, "ports": [{"port": 80, "targetPort": 8080}]});
        let metadata = json!({"name": name, "namespace": NAMESPACE});
        self.cluster.apply(
            json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}),
        );
        let service = self.cluster.get(&format!("-n {NAMESPACE} service {name}"));
        SocketAddr::new(service["spec"]["clusterIP"].as_str().unwrap().parse().unwrap(), 80)
    }

    /// Hands the command of one of a pod's init containers to `start`.
    pub fn run_container<T: Send>(
        &self,
        host: &Host,
        spec: &Value,
        index: usize,
        token: &str,
        start: fn(Command) -> T,
    ) -> T {
        let container = &spec["initContainers"][index];
        let (sandbox, file) =
            (&self.fleet.sandbox, format!("token-{}", qshield_fleet::sha256(token)));
        sandbox.write(&file, token);
        std::fs::set_permissions(sandbox.path(&file), Permissions::from_mode(0o644)).unwrap();
        // By its descriptor, since the sidecar's user may not be able to reach the binary's folder.
        let binary = File::open(env!("CARGO_BIN_EXE_qshield")).unwrap();
        let mut command = Command::new(format!("/proc/self/fd/{}", binary.as_raw_fd()));
        let token_file = sandbox.path(&file).display().to_string();
        let args = items(&container["args"]).map(|arg| arg.as_str().unwrap());
        command.args(args.map(|arg| arg.replace("/var/run/secrets/qshield/token", &token_file)));
        for variable in container["env"].as_array().into_iter().flatten() {
            command.env(
                variable["name"].as_str().unwrap(),
                variable["value"].as_str().unwrap_or("node-1"),
            );
        }
        let user = container["securityContext"]["runAsUser"].as_u64().unwrap() as u32;
        command.uid(user).gid(user).current_dir("/");
        host.run(|| start(command))
    }
}

fn manifest(name: &str, mut metadata: Value, mut spec: Value) -> Value {
    metadata["name"] = name.into();
    if metadata["namespace"].is_null() {
        metadata["namespace"] = NAMESPACE.into();
    }
    if spec["containers"].is_null() {
        spec["containers"] = json!([{"name": "app", "image": "app"}]);
    }
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
}

impl Pod {
    pub fn at(&self, port: u16) -> SocketAddr {
        self.host.port(port)[0]
    }

    pub fn wait_until_ready(&self) {
        eventually("it is ready", || self.get(15304, "/readyz").starts_with("HTTP/1.1 200"));
    }

    pub fn serve(&self, port: u16) -> App {
        self.host.run(|| App::start(&self.name, (Ipv6Addr::UNSPECIFIED, port).into()))
    }

    pub fn ask(&self, address: SocketAddr) -> io::Result<String> {
        self.host.run(|| ask(address))
    }

    /// The whole response, to a request from outside the pod.
    pub fn get(&self, port: u16, path: &str) -> String {
        let mut stream = TcpStream::connect(self.at(port)).unwrap();
        let request =
            format!("GET {path} HTTP/1.1\r\nHost: pod\r\nUser-Agent: kube-probe/1\r\n\r\n");
        stream.write_all(request.as_bytes()).unwrap();
        io::read_to_string(stream).unwrap()
    }

    pub fn metric(&self, name: &str, labels: &str) -> u64 {
        self.host.run(|| self.sidecar.metric(name, labels))
    }

    pub fn policy(&self) -> Value {
        self.host.run(|| self.sidecar.standing())["policy"].take()
    }
}

impl App {
    /// It speaks first, as a database may: it says its name, and then echoes.
    pub fn start(name: &str, address: SocketAddr) -> Self {
        let (listener, name) = (Arc::new(TcpListener::bind(address).unwrap()), name.to_owned());
        let own = listener.clone();
        std::thread::spawn(move || {
            for mut stream in own.incoming().map_while(Result::ok) {
                let greeting = format!("{name} ");
                std::thread::spawn(move || {
                    stream.write_all(greeting.as_bytes())?;
                    io::copy(&mut &stream, &mut &stream)
                });
            }
        });
        Self(listener)
    }
}

impl Drop for App {
    fn drop(&mut self) {
        socket2::SockRef::from(&*self.0).shutdown(Shutdown::Both).unwrap();
    }
}

/// Sends the secret at once, and gives the name of the `App` that echoed it.
pub fn ask(address: SocketAddr) -> io::Result<String> {
    let (mut stream, mut answer) = (TcpStream::connect(address)?, String::new());
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(SECRET.as_bytes())?;
    stream.shutdown(Shutdown::Write)?;
    stream.read_to_string(&mut answer)?;
    let name = answer.strip_suffix(SECRET).ok_or_else(|| io::Error::other(answer.clone()))?;
    Ok(name.trim().to_owned())
}
