//! A real etcd, kube-apiserver and controller manager, for a test inside `in_own_network`.
//!
//! There is no kubelet and no scheduler. `run_pod` does to a pod's object what they would do, and
//! the controllers then make its EndpointSlices.

use std::net::{IpAddr, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::peers::certificates::{self, P256};
use crate::peers::{Process, bin_folder, openssl};
use crate::support::hosts::{BETWEEN, shell};
use crate::support::{Finished, PATIENCE, Sandbox};

/// The API server listens on every address of the test's network.
pub const API_PORT: u16 = 6443;
const SERVICE_NETWORK: &str = "10.96.0.0/16";
const NODE: &str = "node-1";
/// Those that watch nodes are left out, since they would evict the pods of a node with no kubelet.
const CONTROLLERS: &str = "serviceaccount,endpointslice,deployment,replicaset,statefulset,\
    daemonset,job,namespace,garbagecollector,root-ca-cert-publisher,clusterrole-aggregation";

pub struct Cluster {
    _controllers: Process,
    api_server: Option<Process>,
    _etcd: Process,
    /// Has the API server's `ca.crt`, `kubeconfig` for its administrator, and `accounts.key`, the
    /// P-256 key that signs service accounts' tokens.
    pub sandbox: Sandbox,
}

/// Like `eventually`, for a check that starts kubectl, and so is too costly to repeat at once. On a
/// busy machine, Kubernetes can take a minute to start.
#[track_caller]
pub fn patiently(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE * 5, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(200) + start.elapsed() / 10);
    }
}

impl Cluster {
    /// Takes several seconds of CPU, so check many things with one cluster.
    pub fn start() -> Self {
        let is_isolated = std::env::var_os("QSHIELD_TEST_IN_NAMESPACE").is_some();
        assert!(is_isolated, "a cluster has fixed ports, so start it inside in_own_network");
        let sandbox = Sandbox::new();
        // Syncing to a real disk is slow, and a busy disk makes etcd miss its deadlines.
        let data = sandbox.path("etcd");
        shell(&format!("mkdir {0}; mount -t tmpfs etcd {0}", data.display()));
        let etcd = Process::spawn(program(&sandbox, "etcd", "--data-dir etcd/data"));

        certificates::root(&sandbox, "ca", P256);
        certificates::key(&sandbox, "api", P256.recipe);
        let names = format!("-addext subjectAltName=IP:127.0.0.1,IP:{BETWEEN},DNS:localhost");
        certificates::certify(&sandbox, "api", "ca", &names);
        certificates::key(&sandbox, "accounts", P256.recipe);
        openssl::run(&sandbox, "pkey -in accounts.key -pubout -out accounts.pub");
        sandbox.write("tokens.csv", "admin-token,admin,1,system:masters\n");
        sandbox.write("kubeconfig", kubeconfig(&sandbox, "admin-token"));

        let api_server = Some(start_api_server(&sandbox));
        let flags = format!(
            "--kubeconfig kubeconfig --secure-port 0 --leader-elect=false --root-ca-file ca.crt \
             --controllers {CONTROLLERS} --kube-api-qps 200 --kube-api-burst 400"
        );
        let controllers = Process::spawn(program(&sandbox, "kube-controller-manager", &flags));
        let cluster = Self { _controllers: controllers, api_server, _etcd: etcd, sandbox };
        cluster.apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE}}));
        cluster.wait_for_namespace("default");
        cluster
    }

    /// Runs kubectl as the administrator, with `arguments` split at spaces.
    pub fn try_kubectl(&self, arguments: &str) -> Finished {
        Finished::run(self.command("kubectl", arguments))
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        succeeded(self.try_kubectl(arguments))
    }

    /// `kubectl get`, as JSON. It is null if there is no such object.
    #[track_caller]
    pub fn get(&self, what: &str) -> Value {
        self.kubectl(&format!("get {what} -o json --ignore-not-found")).parse().unwrap_or_default()
    }

    /// `manifests` is YAML or JSON.
    pub fn try_apply(&self, manifests: impl ToString) -> Finished {
        self.sandbox.write("manifests.yaml", manifests.to_string());
        self.try_kubectl("apply --server-side --force-conflicts -f manifests.yaml")
    }

    #[track_caller]
    pub fn apply(&self, manifests: impl ToString) {
        succeeded(self.try_apply(manifests));
    }

    /// kubectl or helm, as the administrator.
    pub fn command(&self, name: &str, arguments: &str) -> Command {
        program(&self.sandbox, name, arguments)
    }

    /// Makes a namespace, and waits until it can have pods.
    pub fn namespace(&self, name: &str, labels: Value) {
        let metadata = json!({"name": name, "labels": labels});
        self.apply(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}));
        self.wait_for_namespace(name);
    }

    /// Writes a kubeconfig with only a service account's permissions, and gives its path.
    pub fn kubeconfig_of(&self, namespace: &str, account: &str) -> String {
        let token = self.kubectl(&format!("-n {namespace} create token {account}"));
        let name = format!("kubeconfig-{namespace}-{account}");
        self.sandbox.write(&name, kubeconfig(&self.sandbox, token.trim()));
        self.sandbox.path(&name).display().to_string()
    }

    /// The token that a kubelet would project into the pod.
    pub fn pod_token(&self, namespace: &str, pod: &str, audience: &str) -> String {
        let spec = self.get(&format!("-n {namespace} pod {pod}"))["spec"].take();
        let account = spec["serviceAccountName"].as_str().unwrap();
        let token = self.kubectl(&format!(
            "-n {namespace} create token {account} --audience {audience} \
             --bound-object-kind Pod --bound-object-name {pod}"
        ));
        token.trim().to_owned()
    }

    /// Puts a pod on the node, and marks it Running at this address. Call it again to change
    /// whether it is Ready. Delete such a pod with `--force`, as no kubelet will confirm its end.
    pub fn run_pod(&self, namespace: &str, pod: &str, ip: IpAddr, is_ready: bool) {
        if self.get(&format!("-n {namespace} pod {pod}"))["spec"]["nodeName"].is_null() {
            let binding = json!({"apiVersion": "v1", "kind": "Binding",
                "metadata": {"name": pod}, "target": {"kind": "Node", "name": NODE}});
            self.sandbox.write("binding.json", binding.to_string());
            self.kubectl(&format!("-n {namespace} create --validate=false -f binding.json"));
        }
        let ready = json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }});
        let status = json!({"status": {"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}],
            "conditions": [ready]}});
        self.kubectl(&format!(
            "-n {namespace} patch pod {pod} --subresource status --type merge -p {status}"
        ));
    }

    /// Kills it. Its data stays in etcd.
    pub fn stop_api_server(&mut self) {
        self.api_server = None;
    }

    pub fn start_api_server(&mut self) {
        self.api_server = Some(start_api_server(&self.sandbox));
    }

    fn wait_for_namespace(&self, name: &str) {
        let account = format!("-n {name} get serviceaccount/default configmap/kube-root-ca.crt");
        patiently("the namespace has its service account", || self.try_kubectl(&account).code == 0);
    }
}

impl Drop for Cluster {
    /// Lets the sandbox be deleted.
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(self.sandbox.path("etcd")).status();
    }
}

/// With no kube-proxy, it calls a webhook's Service at one of that Service's endpoints.
fn start_api_server(sandbox: &Sandbox) -> Process {
    let flags = format!(
        "--etcd-servers http://127.0.0.1:2379 --secure-port {API_PORT} --advertise-address {BETWEEN} \
         --endpoint-reconciler-type none --tls-cert-file api.crt --tls-private-key-file api.key \
         --token-auth-file tokens.csv --authorization-mode RBAC \
         --service-account-issuer https://kubernetes.default.svc \
         --service-account-key-file accounts.pub --service-account-signing-key-file accounts.key \
         --service-cluster-ip-range {SERVICE_NETWORK} --enable-priority-and-fairness=false \
         --enable-aggregator-routing"
    );
    let server = Process::spawn(program(sandbox, "kube-apiserver", &flags));
    patiently("the API server is ready", || {
        TcpStream::connect(("127.0.0.1", API_PORT)).is_ok()
            && Finished::run(program(sandbox, "kubectl", "get --raw /readyz")).code == 0
    });
    server
}

fn program(sandbox: &Sandbox, name: &str, arguments: &str) -> Command {
    let path = bin_folder().with_file_name("kubernetes/bin").join(name);
    let mut command = sandbox.command(path, arguments);
    command.env("HOME", sandbox.path("")).env("KUBECONFIG", sandbox.path("kubeconfig"));
    // Go's collector would take a third of the time that these short-lived programs run.
    command.env("no_proxy", "*").env("NO_PROXY", "*").env("GOGC", "400");
    command
}

fn kubeconfig(sandbox: &Sandbox, token: &str) -> String {
    let server = format!("https://127.0.0.1:{API_PORT}");
    let cluster = json!({"server": server, "certificate-authority": sandbox.path("ca.crt")});
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "test",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    });
    config.to_string()
}

#[track_caller]
pub fn succeeded(done: Finished) -> String {
    assert_eq!(done.code, 0, "{done:?}");
    done.stdout
}
