"""The changelog's steps, and the verdict. Each step may disturb only the node that it restarts."""

import argparse
import asyncio
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path

from common import REPOSITORY, BenchmarkError
from common.postgresql import SERVER_PORTS, Database
from common.processes import LOOPBACK, output_of
from common.setup import BUILD_SECONDS, build_qshield, install_peers, parser_with_binary

from . import stored
from .fleet import Fleet
from .load import Load

FIRST_RELEASE = "0b7028d"


class Steps:
    def __init__(self, fleet: Fleet, load: Load) -> None:
        self.fleet, self.load = fleet, load
        self.faults: list[str] = []
        print("| Step | Seconds | Completed | Refused | Reset |\n" + "|---" * 5 + "|")

    @contextmanager
    def step(self, title: str, routes: Sequence[str] = (), may_be: str = "") -> Iterator[None]:
        """Only connections on `routes` may fail, and only in the ways that `may_be` names."""
        start = time.monotonic()
        yield
        seconds, outcomes = time.monotonic() - start, self.load.take()
        totals = [
            f"{sum(count for (_, how), count in outcomes.items() if how == outcome):,}"
            for outcome in ("ok", "refused", "reset")
        ]
        print(f"| {title} | {seconds:.1f} | {' | '.join(totals)} |", flush=True)
        for (route, how), count in outcomes.items():
            if how != "ok" and not (route in routes and how in may_be.split()):
                self.faults.append(f"{title}: {count} {how} on {route}")
                nodes = [one for one in self.fleet.nodes.values() if route in one.routes]
                self.faults += [one.process.describe() for one in nodes if one.process]

    def restart(self, name: str, new: Path) -> None:
        node = self.fleet.nodes[name]
        may_be = "reset" if node.listener else "refused reset"
        with self.step(f"Restart {name}", node.routes, may_be):
            self.fleet.stop(name)
            self.fleet.start(name, new)

    def roll_out(self, title: str, binary: Path) -> None:
        with self.step(f"Roll out {title}"):
            for policy in ("cnsa2", "hqc", "post-quantum"):
                # The long connections would otherwise be closed by a drain.
                Path("next.toml").write_text(f"extends = '{policy}'\ndrain = '1h'\n")
                self.fleet.control(binary, "apply", "next.toml", "--timeout=1m")


def main() -> None:
    parser = parser_with_binary("Upgrade a fleet of an earlier release under load. It needs root.")
    parser.add_argument(
        "--old",
        type=lambda text: Path(text).resolve(),
        help=f"the earlier release [default: build commit {FIRST_RELEASE}]",
    )
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    new, old = arguments.binary or build_qshield(), arguments.old or build_first_release()
    if not arguments.inside:
        install_peers("nftables", "postgresql")
        again = [sys.executable, str(REPOSITORY / "scripts/measure/run"), "upgrade", "--inside"]
        os.execvp("unshare", ["unshare", "--net", *again, f"--binary={new}", f"--old={old}"])
    output_of(["ip", "link", "set", "lo", "up"])
    if faults := [fault for kind in ("SQLite", "PostgreSQL") for fault in run(kind, old, new)]:
        raise BenchmarkError("\n".join(["FAILED", *faults]))


def build_first_release() -> Path:
    (source := REPOSITORY / "target/first-release").mkdir(parents=True, exist_ok=True)
    output_of(["git", "archive", f"--output={source}/source.tar", FIRST_RELEASE], cwd=REPOSITORY)
    output_of(["tar", "--extract", "--file=source.tar"], cwd=source)
    build = ["cargo", "build", "--locked", "--target-dir=target"]
    output_of(build, cwd=source, timeout=BUILD_SECONDS)
    return source / "target/debug/qshield"


def run(kind: str, old: Path, new: Path) -> list[str]:
    print(f"\nWith {kind}:\n")
    with tempfile.TemporaryDirectory() as name, chdir(name), ExitStack() as running:
        folder, url = Path(name), None
        if kind == "PostgreSQL":
            database = Database(LOOPBACK, folder / "database")
            running.callback(lambda: asyncio.run(database.close()))
            asyncio.run(database.open())
            url = f"postgres://qshield@{LOOPBACK}:{SERVER_PORTS[0]}/postgres"
        fleet, load = Fleet(folder, running, old, url), Load()
        fleet.open()
        stored.fill(fleet)
        with load.running(fleet.routes):
            steps = Steps(fleet, load)
            upgrade_control_plane(steps, new)
            upgrade_nodes(steps, new)
            use_new_features(steps, new)
        return [f"{kind}: {fault}" for fault in steps.faults]


def upgrade_control_plane(steps: Steps, new: Path) -> None:
    fleet = steps.fleet
    with steps.step("Before"):
        # A preview collects every node's counts.
        steps.load.wait_for_every_client()
        fleet.control(fleet.old, "preview", "post-quantum")
        fleet.control(fleet.old, "evidence", "--out=evidence.json")
        before = stored.snapshot(fleet, fleet.old)
    steps.restart("wildcard-server", new)
    with steps.step("Restart the control plane"):
        for name in fleet.planes:
            fleet.stop(name)
        for name in fleet.planes:
            fleet.start(name, new)
        fleet.wait_until_online(new)
    steps.faults += stored.losses(before, stored.snapshot(fleet, new))
    steps.roll_out("to old nodes, with the old command", fleet.old)


def upgrade_nodes(steps: Steps, new: Path) -> None:
    """Half of the routes have a new server first, and the others a new client."""
    fleet = steps.fleet
    first = [one for one in fleet.nodes if one.endswith(("1-server", "2-client", "r-client"))]
    for name in sorted(first, key=lambda name: name == "sidecar-client"):
        if name == "sidecar-client":
            steps.roll_out("to old and new nodes", new)
        steps.restart(name, new)
    steps.roll_out("to old and new nodes again", new)
    for name in fleet.nodes:
        if name not in [*first, "wildcard-server"]:
            steps.restart(name, new)
    fleet.wait_until_online(new)


def use_new_features(steps: Steps, new: Path) -> None:
    fleet = steps.fleet
    with steps.step("Use the old tokens, invite and evidence"):
        stored.check_credentials(fleet, new)
    steps.roll_out("to new nodes", new)
    with steps.step("Upgrade every node in place"):
        for name in fleet.nodes:
            fleet.upgrade_in_place(name)
    with steps.step("Add a root key, and rotate the fleet's keys"):
        output_of([new, "key", "generate", "--algorithm=SLH-DSA-SHA2-128f", "--out=root.key"])
        fleet.control(new, "add-root", "--root-key=root.key")
        fleet.control(new, "rotate-keys", "--root-key=root.key", "--timeout=1m")
