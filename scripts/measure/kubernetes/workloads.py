"""What the guide leaves out and only a real kubelet can show: Jobs, and other ways to call a pod."""

from common import BenchmarkError

from .cluster import apply, get, kubectl

JOB_SECONDS = 600


def check() -> None:
    headless = {"clusterIP": "None", "selector": {"app": "web"}, "ports": [{"port": 8080}]}
    metadata = {"name": "headless", "namespace": "shop"}
    apply({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": headless})
    address = get("-n shop pods --selector app=web")["items"][0]["status"]["podIP"]
    targets = ["web.shop", "headless.shop:8080", f"{address}:8080"]
    for namespace, wanted in (("shop", "from web-"), ("default", "Connection refused")):
        log = run_job(namespace, f"for to in {' '.join(targets)}; do wget -qO- -T 30 $to; done; :")
        if log.count(wanted) != len(targets):
            raise BenchmarkError(f"a Job in {namespace} should get {wanted!r}, but got:\n{log}\n")
    print("A meshed Job called a Service, a headless one and a pod's address, and then finished.")
    print("A Job outside the mesh was refused at all three.", flush=True)


def run_job(namespace: str, script: str) -> str:
    container = {"name": "job", "image": "busybox:1.37", "command": ["sh", "-c", script]}
    spec = {"template": {"spec": {"restartPolicy": "Never", "containers": [container]}}}
    metadata = {"name": "job", "namespace": namespace}
    apply({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec})
    done = f"-n {namespace} wait job/job --for=condition=Complete --timeout={JOB_SECONDS}s"
    kubectl(done, JOB_SECONDS + 10)
    return kubectl(f"-n {namespace} logs job/job --container job")
