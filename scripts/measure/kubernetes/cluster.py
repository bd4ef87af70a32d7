"""A real Kubernetes control plane, in namespaces of the run's own."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from common import REPOSITORY, BenchmarkError
from common.processes import Command, Process, output_of, started

# The API server's address, on the bridge that the node or the pods are attached to.
HOST = "192.0.2.1"
BRIDGE = "br0"
API_PORT = 6443
SERVICE_NETWORK = "10.96.0.0/16"
TOKEN = "admin-token"
INSIDE = "QSHIELD_MEASURE_IN_NAMESPACE"


def isolate(name: str, binary: Path) -> None:
    """Runs this measurement again where nothing can leave, and where all its programs end with it."""
    if INSIDE in os.environ:
        return
    if os.geteuid() != 0:
        raise BenchmarkError("this makes network namespaces and mounts, so run it as root.")
    namespaces = ["--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
    again = [sys.executable, str(REPOSITORY / "scripts/measure/run"), name, *sys.argv[1:]]
    command = ["unshare", *namespaces, *again, f"--binary={binary}"]
    os.execvpe("unshare", command, {**os.environ, INSIDE: "1"})


def wait_until(
    what: str, holds: Callable[[], object], seconds: float = 120, pause: float = 0.5
) -> None:
    deadline = time.monotonic() + seconds
    while not holds():
        if time.monotonic() > deadline:
            raise BenchmarkError(f"gave up waiting until {what}.")
        time.sleep(pause)


class Cluster:
    """etcd and an API server. Once it has started, kubectl and helm on the PATH reach it."""

    def __init__(self, folder: Path, logs: Path, running: ExitStack) -> None:
        self.folder, self.logs, self.running = folder, logs, running
        self.ca, self.kubeconfig = folder / "api.crt", folder / "kubeconfig"
        self.account_key = folder / "accounts.key"

    def start(self, name: str, command: Command) -> Process:
        return self.running.enter_context(started(command, self.logs / f"{name}.log", core=None))

    def start_controllers(self, *flags: str) -> None:
        own: Command = ["--root-ca-file", self.ca, "--flex-volume-plugin-dir", self.folder / "flex"]
        self.start_component("kube-controller-manager", [*own, *flags])
        wait_until("the controllers run", lambda: succeeds("kubectl get serviceaccount default"))

    def start_component(self, name: str, flags: Command = ()) -> None:
        common: Command = ["--kubeconfig", self.kubeconfig, "--secure-port=0"]
        self.start(name, [name, *common, "--leader-elect=false", *flags])

    def write_kubeconfig(self, path: Path, token: str) -> None:
        server = {"server": f"https://{HOST}:{API_PORT}", "certificate-authority": self.ca.name}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        path.write_text(json.dumps(config))
        path.chmod(0o600)

    def start_api_server(self) -> None:
        for setup in (
            "link set lo up",
            f"link add {BRIDGE} type bridge",
            f"addr add {HOST}/24 dev {BRIDGE}",
            f"link set {BRIDGE} up",
        ):
            output_of(["ip", *setup.split()])
        self.start("etcd", ["etcd", "--data-dir", self.folder / "etcd"])
        leaf = f"-addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{HOST},IP:10.96.0.1"
        for command in (
            "genpkey -algorithm EC -pkeyopt group:P-256 -out api.key",
            f"req -x509 -key api.key -subj /CN=api -out api.crt {leaf}",
            "genpkey -algorithm EC -pkeyopt group:P-256 -out accounts.key",
            "pkey -in accounts.key -pubout -out accounts.pub",
        ):
            output_of(["openssl", *command.split()], cwd=self.folder, quiet=True)
        (self.folder / "tokens.csv").write_text(f"{TOKEN},admin,1,system:masters\n")
        self.write_kubeconfig(self.kubeconfig, TOKEN)
        flags = {
            "etcd-servers": "http://127.0.0.1:2379",
            "advertise-address": HOST,
            "secure-port": API_PORT,
            "tls-cert-file": self.ca,
            "tls-private-key-file": self.folder / "api.key",
            "token-auth-file": self.folder / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": self.folder / "accounts.pub",
            "service-account-signing-key-file": self.account_key,
            "service-cluster-ip-range": SERVICE_NETWORK,
            "kubelet-preferred-address-types": "InternalIP",
        }
        self.start("kube-apiserver", ["kube-apiserver", *(f"--{k}={v}" for k, v in flags.items())])
        wait_until("the API server is ready", lambda: succeeds("kubectl get --raw /readyz"))


@contextmanager
def running_cluster(peers: Path, logs: Path) -> Iterator[Cluster]:
    logs.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as name, ExitStack() as running:
        # Syncing to a real disk is slow, and a busy disk makes etcd miss its deadlines.
        output_of(["mount", "-t", "tmpfs", "cluster", name])
        running.callback(output_of, ["umount", "--lazy", name])
        cluster = Cluster(Path(name), logs, running)
        path = f"{peers / 'kubernetes/bin'}:{os.environ['PATH']}"
        os.environ.update(PATH=path, HOME=name, KUBECONFIG=str(cluster.kubeconfig))
        os.environ.update(no_proxy="*", NO_PROXY="*")
        cluster.start_api_server()
        yield cluster


def succeeds(command: str) -> bool:
    return subprocess.run(command.split(), capture_output=True, check=False).returncode == 0


def kubectl(arguments: str, timeout: float = 120) -> str:
    return output_of(["kubectl", *arguments.split()], timeout=timeout)


def get(arguments: str) -> Any:
    return json.loads(kubectl(f"get {arguments} -o json"))


def apply(manifest: object) -> None:
    command = ["kubectl", "apply", "--server-side", "-f", "-"]
    subprocess.run(command, input=json.dumps(manifest).encode(), stdout=subprocess.PIPE, check=True)
