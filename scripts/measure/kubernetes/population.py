"""Fills the API server with meshed pods and their Services, as a scheduler and kubelets would."""

import json
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPSConnection
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any

from common import BenchmarkError

from .cluster import API_PORT, HOST, TOKEN, wait_until

SERVICES_IN_A_NAMESPACE = 20
NODE = "node-1"
WORKERS = 4


class Api:
    """One connection, since starting kubectl for each of thousands of calls takes too long."""

    def __init__(self, ca: Path) -> None:
        context = ssl.create_default_context(cafile=ca)
        self.connection = HTTPSConnection(HOST, API_PORT, context=context, timeout=120)

    def call(self, method: str, path: str, body: object = None) -> Any:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": kind}
        self.connection.request(method, path, json.dumps(body) if body else None, headers)
        response = self.connection.getresponse()
        answer = json.load(response)
        if response.status >= 300:
            raise BenchmarkError(f"{method} {path} failed: {answer.get('message')}")
        return answer

    def set_ready(self, pod: Any, is_ready: bool, **status: object) -> Any:
        conditions = [{"type": "Ready", "status": str(is_ready)}]
        path = "/api/v1/namespaces/{namespace}/pods/{name}/status".format(**pod["metadata"])
        return self.call("PATCH", path, {"status": {"conditions": conditions, **status}})


def address_of(number: int, sidecars: int) -> str:
    """The first pods get real sidecars, so they are on the bridge."""
    return str(IPv4Address(HOST if number < sidecars else "10.244.0.0") + 1 + number)


def fill(ca: Path, pods: int, services: int, sidecars: int) -> list[Any]:
    """Gives the pods, as the webhook left them. Each Service has a service account of its own."""
    api = Api(ca)
    api.call("POST", "/api/v1/nodes", {"metadata": {"name": NODE}})

    def names(service: int) -> tuple[str, str]:
        return f"team-{service // SERVICES_IN_A_NAMESPACE}", f"app-{service}"

    for service in range(services):
        namespace, app = names(service)
        if service % SERVICES_IN_A_NAMESPACE == 0:
            metadata = {"name": namespace, "labels": {"qshield.internal/mesh": "enabled"}}
            api.call("POST", "/api/v1/namespaces", {"metadata": metadata})
        spec = {"selector": {"app": app}, "ports": [{"port": 80, "targetPort": 8080}]}
        path, named = f"/api/v1/namespaces/{namespace}", {"metadata": {"name": app}}
        api.call("POST", f"{path}/serviceaccounts", named)
        api.call("POST", f"{path}/services", {**named, "spec": spec})

    def create(first: int) -> list[Any]:
        own, made = Api(ca), []
        for number in range(first, pods, WORKERS):
            namespace, app = names(number % services)
            container = {"name": "app", "image": "app", "ports": [{"containerPort": 8080}]}
            pod = {
                "metadata": {"name": f"{app}-{number}", "labels": {"app": app}},
                "spec": {"nodeName": NODE, "serviceAccountName": app, "containers": [container]},
            }
            pod = own.call("POST", f"/api/v1/namespaces/{namespace}/pods", pod)
            ip = address_of(number, sidecars)
            made.append(own.set_ready(pod, True, phase="Running", podIP=ip, podIPs=[{"ip": ip}]))
            if number % 1000 == 999:
                print(f"{number + 1:,} pods", file=sys.stderr)
        return made

    with ThreadPoolExecutor(WORKERS) as pool:
        made = [pod for some in pool.map(create, range(WORKERS)) for pod in some]

    def have_endpoints() -> bool:
        slices = Api(ca).call("GET", "/apis/discovery.k8s.io/v1/endpointslices")["items"]
        return sum(len(one["endpoints"] or []) for one in slices) == pods + 1

    wait_until("every pod and the API server are endpoints", have_endpoints, 600, pause=3)
    return sorted(made, key=lambda pod: int(pod["metadata"]["name"].rsplit("-", 1)[1]))
