"""Fills the earlier release's control plane, and checks that the new one has kept all of it."""

import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common import BenchmarkError
from common.processes import Command, started, wait_until

from .fleet import START_SECONDS, Fleet, Program

LISTS = ["nodes", "grants", "history", "target", "inventory", "flows", "traffic", "status"]
# These change as a fleet runs.
LIVE_FIELDS = {"last_seen", "to", "version", "retransmissions", "handshake_stalls"}
CREDENTIAL = b"GET / HTTP/1.1\r\nHost: db\r\nAuthorization: Basic YTpi\r\n\r\n"


def fill(fleet: Fleet) -> None:
    old = fleet.old
    for name, role in (("ci", "administrator"), ("former", "read-only"), ("scanner", "scanner")):
        grant = fleet.control(old, "grant", f"--name={name}", f"--role={role}")
        Path(f"{name}.token").write_text(grant["token"])
    fleet.control(old, "revoke", "former")
    Path("spare.invite").write_text(fleet.control(old, "invite", "--name=spare")["token"])
    fleet.enrol("removed", "[[serve]]\nlisten = 9100\n", Program([]), old)
    fleet.stop("removed")
    del fleet.nodes["removed"]
    fleet.control(old, "remove", "removed")
    fleet.control(old, "target", "--tenant=acme", "--key-exchange=99.9", "--authentication=95")
    fleet.control(old, "apply", "cnsa2")
    fleet.control(old, "rollback")
    fleet.control(old, "apply", "hybrid", "--label=kind=link")
    approve_flow(fleet)


def approve_flow(fleet: Fleet) -> None:
    scan: Command = [
        fleet.old,
        "scan",
        "live",
        "--interface=lan",
        "--send",
        "--token-file=scanner.token",
    ]
    with started(scan, fleet.folder / "scan.log", core=None) as scanner:

        def has_finding() -> bool:
            with socket.create_connection(fleet.routes["sidecar-2"]) as server:
                server.sendall(CREDENTIAL)
                time.sleep(0.2)
            return "critical" in scanner.log.read_text()

        wait_until(has_finding, "a finding")
    (flow,) = fleet.control(fleet.old, "flows")["flows"]
    fleet.control(fleet.old, "protect", flow["id"])


def snapshot(fleet: Fleet, binary: Path) -> dict[str, Any]:
    lists = {name: fleet.control(binary, name) for name in LISTS}
    return lists | {"audit": fleet.control(binary, "evidence")["report"]["audit"]}


def losses(before: Any, after: Any, path: str = "") -> Iterator[str]:
    """What `after` lacks. It may have more fields and items, and its counts may have grown."""
    if isinstance(before, dict) and isinstance(after, dict):
        # The default period for traffic is the last day.
        for key in before.keys() - LIVE_FIELDS - ({"from"} if path == ".traffic" else set()):
            yield from losses(before[key], after.get(key), f"{path}.{key}")
    elif isinstance(before, list) and isinstance(after, list):
        for item in before:
            if all(any(losses(item, other, path)) for other in after):
                yield f"{path} lacks {item}"
    elif path.startswith(".traffic") and isinstance(before, int) and isinstance(after, int):
        if after < before:
            yield f"{path} fell from {before} to {after}"
    elif before != after:
        yield f"{path} was {before!r}, and is {after!r}"


def check_credentials(fleet: Fleet, new: Path) -> None:
    """Tokens, invites, removals and signatures mean what they did."""
    fleet.control(new, "nodes", "--token-file=ci.token")
    fleet.control(new, "evidence", "--verify=evidence.json", f"--key={fleet.revision_key}")
    invite = Path("spare.invite").read_text()
    fleet.enrol("spare", "[[serve]]\nlisten = 9101\n", Program([]), new, invite)
    for command, refusal in (
        (["control", "nodes", "--token-file=former.token"], "revoked"),
        (["--home=removed", "run", "removed.toml"], "removed"),
    ):
        with started([new, *command], fleet.folder / "refused.log", core=None) as refused:
            if not refused.popen.wait(START_SECONDS) or refusal not in refused.log.read_text():
                raise BenchmarkError(f"it should have been refused: {refused.describe()}")
