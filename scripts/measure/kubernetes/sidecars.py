"""Real sidecars, each in a network namespace, run as the webhook told the kubelet to."""

import os
import re
from dataclasses import dataclass
from functools import reduce
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from common.processes import Command, Process, output_of, started

from .cluster import BRIDGE, HOST, Cluster, kubectl, wait_until

ADMIN_PORT = 15304


@dataclass(frozen=True)
class Sidecar:
    process: Process
    address: str

    def metric(self, name: str) -> int:
        """0 until it listens."""
        connection = HTTPConnection(self.address, ADMIN_PORT, timeout=30)
        try:
            connection.request("GET", "/metrics")
            found = re.search(rf"(?m)^{name} (\d+)", connection.getresponse().read().decode())
            return int(found[1]) if found else 0
        except ConnectionRefusedError:
            return 0
        finally:
            connection.close()

    def private_mib(self) -> float:
        rollup = Path(f"/proc/{self.process.popen.pid}/smaps_rollup").read_text()
        return sum(map(int, re.findall(r"(?m)^Private_\w+:\s+(\d+) kB", rollup))) / 1024


def start(cluster: Cluster, binary: Path, pod: Any) -> Sidecar:
    metadata, address = pod["metadata"], pod["status"]["podIP"]
    name, port = metadata["name"], "pod" + address.rsplit(".", 1)[1]
    holder = started(["unshare", "--net", "sleep", "inf"], cluster.folder / "log", core=None)
    pid = cluster.running.enter_context(holder).popen.pid
    own = os.readlink("/proc/self/ns/net")
    wait_until("it has a network", lambda: os.readlink(f"/proc/{pid}/ns/net") != own, pause=0.01)
    inside: Command = ["nsenter", "--net", "--target", pid]
    output_of(f"ip link add {port} master {BRIDGE} up type veth peer eth0 netns {pid}".split())
    for setup in (
        "link set lo up",
        f"addr add {address}/24 dev eth0",
        "link set eth0 up",
        f"route add default via {HOST}",
    ):
        output_of([*inside, "ip", *setup.split()])

    token = cluster.folder / f"{name}.token"
    token.write_text(
        kubectl(
            f"-n {metadata['namespace']} create token {pod['spec']['serviceAccountName']} "
            f"--audience qshield --bound-object-kind Pod --bound-object-name {name}"
        )
    )

    def command(container: Any) -> Command:
        def value(variable: Any) -> Any:
            path = variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
            return reduce(dict.get, path.split("."), pod) if path else variable.get("value", "")

        variables = [f"{one['name']}={value(one)}" for one in container.get("env", [])]
        arguments = [re.sub("(?<=^--token-file=).*", str(token), one) for one in container["args"]]
        user = container["securityContext"]["runAsUser"]
        as_user: Command = [f"--setuid={user}", f"--setgid={user}"]
        return [*inside, *as_user, "env", *variables, binary, *arguments]

    init, sidecar = pod["spec"]["initContainers"]
    output_of(command(init), quiet=True)
    return Sidecar(cluster.start(f"sidecar-{name}", command(sidecar)), address)
