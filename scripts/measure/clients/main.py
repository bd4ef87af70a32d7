"""Runs each client against `qshield serve` under each policy, and prints a Markdown table."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from common import BenchmarkError
from common.processes import START_SECONDS, Command, free_ports, output_of
from common.setup import build_qshield, install_peers, parser_with_binary
from common.timing import gateway

from .programs import PASSWORD, Client, all_clients, trust_in_chromium

POLICIES = ["compatible", "hybrid", "post-quantum", "cnsa2", "hqc"]
PEERS = "openssl curl new-pythons new-clients debian-clients chromium postgresql"


def main() -> None:
    parser = parser_with_binary("Print which TLS clients connect under each built-in policy.")
    binary: Path = parser.parse_args().binary or build_qshield()
    peers = install_peers(*PEERS.split())
    print("| Client |", " | ".join(f"`{policy}`" for policy in POLICIES), "|")
    print("|---" * (len(POLICIES) + 1) + "|")
    with tempfile.TemporaryDirectory() as name, postgresql() as database:
        for client in all_clients(peers):
            cells = [attempt(binary, Path(name), client, policy, database) for policy in POLICIES]
            print(f"| {client.name} {client.version()} |", " | ".join(cells), "|", flush=True)


def attempt(binary: Path, folder: Path, client: Client, policy: str, database: int) -> str:
    """The algorithms that the gateway logged, or its outcome if the client failed."""
    roots, log = folder / "local-ca/ca.crt", folder / "access.log"
    serve = [str(binary), "serve", f"--home={folder}", "--listen=0", f"--policy={policy}"]
    if client.name == "psql":
        serve += ["--protocol=postgres", f"--to={database}"]
    log.write_text("")
    with gateway([*serve, "--access-log", log]) as [address]:
        port = int(address.rpartition(":")[2])
        if client.name == "Chromium":
            if not (folder / "profile").exists():
                client.connects(port, roots, folder)
            trust_in_chromium(folder, roots)
            log.write_text("")
        connected = client.connects(port, roots, folder)
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            for line in map(json.loads, log.read_text().split("\n")[:-1]):
                if connected and line["group"]:
                    return f"{line['group']}, {line['signature']}"
                if not connected and line["outcome"] != "abandoned":
                    return f"no: `{line['outcome']}`"
            time.sleep(0.05)
    raise BenchmarkError(f"{client.program} never reached the gateway.")


@contextmanager
def postgresql() -> Iterator[int]:
    """Runs Debian's server on loopback with a SCRAM password, and gives its port."""
    programs, [port] = max(Path("/usr/lib/postgresql").glob("*/bin")), free_ports(1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def run(program: str, *arguments: str) -> None:
            user: Command = ["runuser", "-u", "postgres", "--"] if os.geteuid() == 0 else []
            output_of([*user, programs / program, "-D", "data", *arguments], cwd=folder)

        if os.geteuid() == 0:
            shutil.chown(folder, "postgres")
        (folder / "password").write_text(PASSWORD)
        run("initdb", "--username=postgres", "--auth=scram-sha-256", "--pwfile=password")
        run("pg_ctl", "start", "--log=log", f"--options=-p {port} -k {folder}")
        try:
            yield port
        finally:
            run("pg_ctl", "stop", "--mode=immediate")
