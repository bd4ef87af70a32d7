"""Each arrangement has two network namespaces of its own, so the explicit pair pays for no firewall."""

import argparse
import json
import os
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from common import REPOSITORY, BenchmarkError
from common.processes import Command, Process, output_of, started, wait_until
from common.setup import build_qshield, install_peers, parser_with_binary

ROUNDS = 9
CONNECTIONS = 1000
WARM_UP = 100
TARGET = 1.15
CLIENT, SERVER, PORT = "10.9.0.1", "10.9.0.2", 5432
PROGRAMS: Command = [sys.executable, Path(__file__).with_name("programs.py")]

IDENTITY = "cert = '../{0}.crt'\nkey = '../{0}.key'\n"
EXPLICIT = {
    "app": f"[[connect]]\nlisten = {PORT}\nto = '{SERVER}:8443'\nserver_name = 'db'\n"
    "ca = '../ca/root.crt'\n{common}",
    "db": f"[[serve]]\nlisten = '{SERVER}:8443'\nto = {PORT}\nallow = 'app'\n"
    "client_ca = '../ca/root.crt'\n{common}",
}
INTERCEPTED = {
    "app": "[intercept]\nca = '../ca/root.crt'\n{common}"
    f"[[intercept.outbound]]\naddress = '{SERVER}:{PORT}'\nnode = 'db'\n",
    "db": "[intercept]\nca = '../ca/root.crt'\n{common}"
    f"[[intercept.inbound]]\naddress = '{SERVER}:{PORT}'\nallow = 'app'\n",
}


@dataclass(frozen=True)
class Arrangement:
    gateways: list[Process]
    backend: Process
    client: Process
    access_log: Path

    def microseconds(self, count: int) -> tuple[float, float]:
        """For each connection: the CPU of both gateways, and of all four programs."""
        everyone = [*self.gateways, self.backend, self.client]
        before = [one.cpu_seconds() for one in everyone]
        orders, answers = self.client.popen.stdin, self.client.popen.stdout
        assert orders and answers
        orders.write(f"{count}\n".encode())
        if answers.readline() != b"done\n":
            raise BenchmarkError("\n".join(one.describe() for one in everyone))
        used = [one.cpu_seconds() - old for one, old in zip(everyone, before, strict=True)]
        return sum(used[:2]) / count * 1e6, sum(used) / count * 1e6

    def check_log(self, resumes: bool) -> None:
        lines = [json.loads(line) for line in self.access_log.read_text().splitlines()[WARM_UP:-1]]
        seen = {(line["outcome"], line["group"]) for line in lines}
        resumed = sum(line["resumed"] for line in lines) / len(lines)
        if seen != {("ok", "X25519MLKEM768")} or abs(resumed - resumes) > 0.01:
            raise BenchmarkError(f"the connections weren't as meant: {seen}, {resumed:.0%} resumed")


def main() -> None:
    parser = parser_with_binary("Measure sidecars beside `connect` and `serve`.")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    binary: Path = arguments.binary or build_qshield()
    if not arguments.inside:
        install_peers("nftables")
        again = [
            sys.executable,
            str(REPOSITORY / "scripts/measure/run"),
            "interception",
            "--inside",
            "--binary",
            str(binary),
        ]
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *again])
    print("| Handshake | CPU of | Explicit | Intercepted | Ratio | Target |\n" + "|---" * 6 + "|")
    for resumes in (False, True):
        with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
            compare(binary, Path(folder), running, resumes)


def compare(binary: Path, folder: Path, running: ExitStack, resumes: bool) -> None:
    output_of(
        [binary, "ca", "init", "--dir", "ca", "--root-algorithm", "ML-DSA-65"],
        cwd=folder,
        quiet=True,
    )
    for name in ("app", "db"):
        output_of(
            [binary, "ca", "issue", "--dir=ca", "--usage=both", "--name", name, "--out", name],
            cwd=folder,
        )
    pair = [
        arrange(binary, folder / name, running, files, resumes)
        for name, files in (("explicit", EXPLICIT), ("intercepted", INTERCEPTED))
    ]
    for one in pair:
        one.microseconds(WARM_UP)
    rounds = [[one.microseconds(CONNECTIONS) for one in pair] for _ in range(ROUNDS)]
    for one in pair:
        one.check_log(resumes)
    for index, whose in enumerate(("both gateways", "those and both programs")):
        costs = [(explicit[index], intercepted[index]) for explicit, intercepted in rounds]
        ratio = median(intercepted / explicit for explicit, intercepted in costs)
        cells = " | ".join(f"{median(column):,.0f} µs" for column in zip(*costs, strict=True))
        verdict = f"{TARGET}, {'met' if ratio <= TARGET else 'MISSED'}"
        print(
            f"| {'Resumed' if resumes else 'Full'} | {whose} | {cells} | {ratio:.2f} | {verdict} |"
        )


def arrange(
    binary: Path, folder: Path, running: ExitStack, files: dict[str, str], resumes: bool
) -> Arrangement:
    folder.mkdir()
    cores = os.sched_getaffinity(0)

    def start(name: str, command: Command, core: int = min(cores)) -> Process:
        log = folder / f"{name}.log"
        return running.enter_context(started(command, log, core=core, interactive=True))

    hosts = {name: start(f"{name}-host", ["unshare", "--net", "cat"]).popen.pid for name in files}
    own = os.readlink("/proc/self/ns/net")
    namespaces = [f"/proc/{pid}/ns/net" for pid in hosts.values()]
    wait_until(lambda: own not in map(os.readlink, namespaces), "the namespaces")
    on: dict[str, Command] = {name: ["nsenter", "-n", "-t", pid] for name, pid in hosts.items()}
    peer: Command = ["type", "veth", "peer", "name", "eth0", "netns", hosts["db"]]
    output_of([*on["app"], "ip", "link", "add", "eth0", *peer])

    gateways = []
    for name, address in (("app", CLIENT), ("db", SERVER)):
        for setup in (f"addr add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            output_of([*on[name], "ip", *setup.split()])
        common = IDENTITY.format(name) + f"resumption = {json.dumps(resumes)}\n"
        file = folder / f"{name}.toml"
        file.write_text(f"access_log = '{name}.json'\n" + files[name].format(common=common))
        gateways.append(start(name, [*on[name], binary, "--home", folder, "run", file], max(cores)))
    host = SERVER if files is INTERCEPTED else "127.0.0.1"
    backend = start("backend", [*on["db"], *PROGRAMS, "serve", host, PORT])
    wait_until(lambda: all("listening on" in one.log.read_text() for one in gateways), "gateways")
    wait_until(lambda: f":{PORT} " in output_of([*on["db"], "ss", "-tln"]), "the backend")
    client = start("client", [*on["app"], *PROGRAMS, "call", host, PORT])
    return Arrangement(gateways, backend, client, folder / "db.json")
