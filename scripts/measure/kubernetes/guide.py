"""Runs the guide's own commands against a real node, and checks what crosses between its pods."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from common import REPOSITORY, BenchmarkError
from common.processes import output_of
from common.setup import build_qshield, install_peers, parser_with_binary

from . import capture, node, workloads
from .cluster import get, isolate, kubectl, running_cluster, wait_until

GUIDE = REPOSITORY / "docs/how-to/kubernetes.md"
LOGS = REPOSITORY / "target/kubernetes-guide"
CAPTURE = LOGS / "pods.pcap"
COMMAND_SECONDS = 900
REQUESTS_AFTER_A_STEP = 20
ML_KEM, HQC = "X25519MLKEM768", "X25519HQC3"
# By step: what the capture may show while it runs, if that is fixed, and what it must show after.
EXPECTED: dict[str, tuple[set[str] | None, str]] = {
    "Start an application": (None, "cleartext"),
    "Add it to the mesh": (None, ML_KEM),
    "Check it": ({ML_KEM}, ML_KEM),
    "Update the service": ({ML_KEM}, ML_KEM),
    "Change the algorithm": ({ML_KEM, HQC}, HQC),
    "Change it back": ({ML_KEM, HQC}, ML_KEM),
    "Restart the control plane": ({ML_KEM}, ML_KEM),
    "Remove it": (None, "cleartext"),
}


@dataclass(frozen=True)
class Step:
    title: str
    # Sizes of the capture.
    began: int
    ended: int
    settled: int
    answers: Counter[str]


class Client:
    """The log of the example's client, across its pods."""

    def __init__(self) -> None:
        self.lines: dict[str, list[str]] = {}

    def answers(self) -> Counter[str]:
        """By the pod that gave them, or `FAILED`."""
        for pod in get("-n shop pods --selector app=client")["items"]:
            name = pod["metadata"]["name"]
            command = ["kubectl", "-n", "shop", "logs", name, "--container", "client"]
            log = subprocess.run(command, capture_output=True, text=True, check=False).stdout
            self.lines[name] = max(self.lines.get(name, []), log.splitlines(), key=len)
        last_words = (line.split()[-1] for log in self.lines.values() for line in log if line)
        return Counter(word for word in last_words if word.startswith(("web-", "FAILED")))

    def go_on(self, requests: int) -> None:
        goal = self.answers().total() + requests
        wait_until("the client goes on", lambda: self.answers().total() >= goal, 600, pause=4)


def main() -> None:
    parser = parser_with_binary(f"Run {GUIDE.relative_to(REPOSITORY)} on a node in QEMU.")
    binary: Path = parser.parse_args().binary or build_qshield()
    peers = install_peers("kubernetes", "coredns", "qemu", "tshark")
    base = node.base_system(peers)
    isolate("kubernetes-guide", binary)
    with running_cluster(peers, LOGS) as cluster:
        (cluster.folder / "qshield").symlink_to(binary)
        os.environ["PATH"] = f"{cluster.folder}:{os.environ['PATH']}"
        image = cluster.folder / "image.tar"
        output_of([REPOSITORY / "scripts/packaging/build-image", binary, image], timeout=600)
        print(f"The image has {image.stat().st_size / 2**20:.0f} MiB.", flush=True)
        try:
            node.start(cluster, base, image)
            steps = follow_guide()
        except BenchmarkError as error:
            save_pods()
            raise BenchmarkError(f"{error} The logs are in {LOGS}.") from error
    report(steps, capture.connections(CAPTURE))


def follow_guide() -> list[Step]:
    client, steps = Client(), []

    def step(title: str, work: Callable[[], None]) -> None:
        print(f"== {title}", file=sys.stderr)
        before, began = client.answers(), CAPTURE.stat().st_size
        work()
        if title in EXPECTED:
            # The capture then has every connection that began during the step.
            client.go_on(2)
            ended = CAPTURE.stat().st_size
            client.go_on(REQUESTS_AFTER_A_STEP)
            settled = CAPTURE.stat().st_size
            steps.append(Step(title, began, ended, settled, client.answers() - before))

    for title, text in re.findall(r"(?ms)^## \d+\. (.+?)$(.*?)(?=^## |\Z)", GUIDE.read_text()):
        if title == "Remove it":
            step("Restart the control plane", restart_control_plane)
            step("Other workloads", workloads.check)
        step(title, partial(run_blocks, text, client))
    return steps


def run_blocks(text: str, client: Client) -> None:
    """Runs each line of the `sh` blocks. A `text` block quotes the last one's output."""
    printed = ""
    for language, block in re.findall(r"(?ms)^```(\w+)\n(.*?)\n```", text):
        if language == "text" and block not in printed:
            raise BenchmarkError(f"the guide quotes {block!r}, but it printed:\n{printed}\n")
        for line in block.splitlines() if language == "sh" else []:
            print(f"$ {line}", file=sys.stderr)
            shell = ["bash", "-o", "pipefail", "-c", line]
            printed = output_of(shell, cwd=REPOSITORY, timeout=COMMAND_SECONDS)
            # A client's log goes with its pod.
            client.answers()


def restart_control_plane() -> None:
    """An upgrade that replaces its pod, which must find its keys on the volume again."""
    flags = "--namespace qshield --set resources.limits.memory=900Mi --wait"
    upgrade = ["helm", "upgrade", "qshield", "deploy/helm/qshield", *flags.split()]
    output_of(upgrade, cwd=REPOSITORY, timeout=COMMAND_SECONDS)

    def have_returned() -> bool:
        listed = kubectl(
            "-n qshield exec deployment/qshield -- qshield control nodes --format json"
        )
        return sum(one["online"] and one["current"] for one in json.loads(listed)["nodes"]) == 3

    wait_until("the sidecars reconnect", have_returned, COMMAND_SECONDS, pause=5)


def save_pods() -> None:
    dump = ["kubectl", "cluster-info", "dump", "--all-namespaces", "--output-directory", str(LOGS)]
    subprocess.run([*dump, "--request-timeout=1m"], capture_output=True, check=False)


def report(steps: list[Step], connections: list[capture.Connection]) -> None:
    def seen(start: int, end: int) -> tuple[set[str], str]:
        inside = [one for one in connections if start <= one.offset < end and one.has_data]
        counts = Counter(one.kind() for one in inside if one.has_syn)
        listed = ", ".join(f"{count} {kind}" for kind, count in counts.most_common())
        return {one.kind() for one in inside}, listed or "none"

    print("| Step | Requests | Failed | Servers | Captured during it | Captured after it |")
    print("|---" * 6 + "|")
    wrong = []
    for step in steps:
        allowed, required = EXPECTED[step.title]
        during, during_text = seen(step.began, step.ended)
        after, after_text = seen(step.ended, step.settled)
        failed, servers = step.answers["FAILED"], len(step.answers.keys() - {"FAILED"})
        cells = [step.title, step.answers.total(), failed, servers, during_text, after_text]
        print(f"| {' | '.join(map(str, cells))} |")
        # The client starts before its Service has an endpoint.
        failed *= step is not steps[0]
        if failed or servers < 2 or after != {required} or not during <= (allowed or during):
            wrong.append(step.title)
    if wrong:
        raise BenchmarkError(f"these steps went wrong: {', '.join(wrong)}. See {LOGS}.")
