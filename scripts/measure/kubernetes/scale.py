"""The control plane's memory, an endpoint change's delay and size, and a sidecar's memory."""

import json
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from common import REPOSITORY, BenchmarkError
from common.processes import Command, Process, output_of, started
from common.setup import build_qshield, install_peers, parser_with_binary
from common.timing import verdict

from . import population, sidecars
from .cluster import HOST, Cluster, get, isolate, kubectl, running_cluster, wait_until
from .sidecars import Sidecar

LOGS = REPOSITORY / "target/kubernetes-scale"
CHART = REPOSITORY / "deploy/helm/qshield"
MAX_SIDECARS = 250
CHANGES = 20
# The EndpointSlice controller waits a second before it changes a Service again.
PAUSE_SECONDS = 1.5
ENTRIES, RECEIVED = "qshield_mesh_table_entries", "qshield_mesh_table_changes_total"


def main() -> None:
    parser = parser_with_binary("Measure the control plane and sidecars in a large cluster.")
    parser.add_argument("--pods", type=int, default=5000, help="[default: 5000]")
    parser.add_argument("--services", type=int, default=1000, help="[default: 1000]")
    parser.add_argument(
        "--sidecars", type=int, default=100, help="pods that really run one [default: 100]"
    )
    arguments = parser.parse_args()
    pods, services, count = arguments.pods, arguments.services, arguments.sidecars
    if not (0 < count <= min(pods, MAX_SIDECARS) and 0 < services <= pods // 2):
        parser.error(f"give at most {MAX_SIDECARS} sidecars, and two or more pods a Service")
    built: Path = arguments.binary or build_qshield()
    peers = install_peers("kubernetes")
    isolate("kubernetes-scale", built)
    with running_cluster(peers, LOGS) as cluster:
        # A sidecar's user may not be able to reach the original.
        binary = Path(shutil.copy(built, cluster.folder / "qshield"))
        install(cluster)
        with control_plane(cluster, binary) as plane:
            made = population.fill(cluster.ca, pods, services, count)
            filling = memory_mib(plane, "VmHWM")
        # A new process lists the whole cluster at once, where the first saw it grow.
        with control_plane(cluster, binary) as plane:
            began, entries = time.monotonic(), 2 * pods + services
            running = start_sidecars(cluster, binary, made[:1], entries)
            listed, with_one = time.monotonic() - began, memory_mib(plane, "VmRSS")
            running += start_sidecars(cluster, binary, made[1:count], entries)
            with_all, table_bytes = memory_mib(plane, "VmRSS"), bytes_sent() / count
            time.sleep(PAUSE_SECONDS)
            changes = [change(cluster, made[-1], running, n % 2 == 1) for n in range(CHANGES)]
            delays, received, sent = zip(*changes, strict=True)
            private = [one.private_mib() for one in running]
            peak = max(filling, memory_mib(plane, "VmHWM"))

    print(
        f"| With {pods:,} pods, {services:,} Services and {count} running sidecars | |\n|---|---|"
    )
    for what, value in {
        "The control plane's peak memory": f"{peak:.0f} MiB",
        "Its memory with one sidecar, and with all": f"{with_one:.0f} and {with_all:.0f} MiB",
        "From its restart until a new sidecar has the table": f"{listed:.1f} s",
        "Sent to a new sidecar": f"{entries:,} entries, in {table_bytes / 1024:,.0f} KiB",
        "From a change of a pod's readiness until every sidecar has it": (
            f"median {median(delays) * 1000:.0f} ms, at most {max(delays) * 1000:.0f} ms"
        ),
        "Sent to each sidecar for it": f"{max(received)} entry, in {median(sent):.0f} bytes",
        "An idle sidecar's private memory": (
            f"median {median(private):.1f} MiB, at most {max(private):.1f} MiB"
        ),
    }.items():
        print(f"| {what} | {value} |")
    verdict("the control plane stays under 500 MiB", peak < 500)
    verdict("a change reaches the sidecars within a second", max(delays) < 1)
    verdict("they are sent only what changed", max(received) == 1)
    verdict("an idle sidecar has under 16 MiB", max(private) < 16)


def install(cluster: Cluster) -> None:
    """The chart's permissions and webhook, for a control plane that runs outside a pod."""
    cluster.start_controllers(
        "--controllers=serviceaccount,endpointslice", "--kube-api-qps=500", "--kube-api-burst=500"
    )
    output_of(["helm", "install", "qshield", CHART, "-n", "qshield", "--create-namespace"])
    here = {"op": "replace", "value": {"url": "https://127.0.0.1:9443/inject"}}
    patch = json.dumps([{**here, "path": f"/webhooks/{index}/clientConfig"} for index in (0, 1)])
    webhook = ["mutatingwebhookconfiguration", "qshield"]
    output_of(["kubectl", "patch", *webhook, "--type=json", "--patch", patch])
    token = kubectl("-n qshield create token qshield")
    cluster.write_kubeconfig(cluster.folder / "qshield.kubeconfig", token)


@contextmanager
def control_plane(cluster: Cluster, binary: Path) -> Iterator[Process]:
    flags = f"--kubernetes --listen={HOST}:7443 --sidecar-image=qshield"
    command: Command = [binary, "--home", cluster.folder, "control", "serve", *flags.split()]
    environment = {"KUBECONFIG": str(cluster.folder / "qshield.kubeconfig")}
    log = cluster.logs / "control-plane.log"
    with started(command, log, core=None, environment=environment) as plane:
        wait_until("qshield listens", lambda: "listening on" in log.read_text(), 60, 0.05)
        webhook = "mutatingwebhookconfiguration qshield"
        wait_until("the webhook has a CA", lambda: "caBundle" in str(get(webhook)))
        yield plane


def start_sidecars(cluster: Cluster, binary: Path, pods: list[Any], entries: int) -> list[Sidecar]:
    running = [sidecars.start(cluster, binary, pod) for pod in pods]
    wait_until(
        f"each sidecar has {entries} entries; see {LOGS}",
        lambda: all(one.metric(ENTRIES) == entries for one in running),
        pause=0.1,
    )
    return running


def change(
    cluster: Cluster, pod: Any, running: list[Sidecar], is_ready: bool
) -> tuple[float, int, float]:
    """Seconds until the last sidecar shows it, and the most entries and mean bytes that each got.

    The time includes the API server, the EndpointSlice controller and asking each sidecar in turn.
    """
    api = population.Api(cluster.ca)
    before, sent = [one.metric(RECEIVED) for one in running], bytes_sent()
    began = time.monotonic()
    api.set_ready(pod, is_ready)
    for one, count in zip(running, before, strict=True):
        while one.metric(RECEIVED) == count:
            if time.monotonic() - began > 60:
                raise BenchmarkError(f"a change didn't reach {one.process.describe()}")
            time.sleep(0.005)
    delay, sent = time.monotonic() - began, bytes_sent() - sent
    time.sleep(PAUSE_SECONDS)
    received = max(one.metric(RECEIVED) - old for one, old in zip(running, before, strict=True))
    return delay, received, sent / len(running)


def bytes_sent() -> int:
    """By the control plane, on the connections that sidecars have open to it."""
    sockets = output_of(["ss", "--tcp", "--info", "--numeric", "sport", "=", ":7443"])
    return sum(map(int, re.findall(r"bytes_sent:(\d+)", sockets)))


def memory_mib(process: Process, field: str) -> float:
    status = Path(f"/proc/{process.popen.pid}/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+) kB", status)[0]) / 1024
