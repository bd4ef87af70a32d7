"""Each case runs in network and mount namespaces of its own, with qshield's default timeouts."""

import argparse
import asyncio
import os
import signal
import sys
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from common import REPOSITORY
from common.processes import LOOPBACK, Command, Process, output_of, started
from common.setup import build_qshield, install_peers, parser_with_binary
from upstreams.peers import Dns, Load, Request, start_service

CLIENTS, SERVER, STANDBY = 9000, 8000, 8001
GOOD, ALSO_GOOD, HUNG, BUSY, CLOSING, DROPPING = range(7000, 7006)
SERVICES = {GOOD: "200", ALSO_GOOD: "200", HUNG: "hang", BUSY: "503", CLOSING: "close"}
ANY_CLIENT = "protocol = 'http'\n[[serve.rule]]\nroles = '*'\nmethods = '*'\npaths = '/**'"
# The default dial timeout, and a second more.
TIME_TO_NOTICE = 6
CASE_SECONDS = 300


@dataclass(frozen=True)
class Site:
    binary: Path
    running: ExitStack

    def serve(self, port: int, to: list[int], keys: str = "") -> Process:
        return self._start("serve", port, f"to = {to}\nclient_ca = 'ca/root.crt'\n{keys}")

    def connect(self, to: list[int] | list[str], keys: str = "") -> None:
        trust = "ca = 'ca/root.crt'\nserver_name = 'db'"
        self._start("connect", CLIENTS, f"to = {to}\n{trust}\n{keys}")

    def _start(self, table: str, port: int, keys: str) -> Process:
        file = Path(f"{port}.toml")
        file.write_text(f"[[{table}]]\nlisten = {port}\ncert = 'db.crt'\nkey = 'db.key'\n{keys}")
        core = min(os.sched_getaffinity(0))
        command: Command = [self.binary, "--home", "home", "run", file]
        process = self.running.enter_context(started(command, file.with_suffix(".log"), core=core))
        process.wait_until_listening(port)
        return process


async def bad_services(site: Site, is_http: bool, is_checked: bool) -> list[Request]:
    # A 503 means nothing to a TCP listener, unless a health check sees it.
    failing = BUSY if is_http or is_checked else CLOSING
    keys = "balance = 'round-robin'\n" + ("health_check = '/'\n" if is_checked else "")
    to = [GOOD, HUNG, failing, DROPPING, ALSO_GOOD]
    server = site.serve(SERVER, to, keys + (ANY_CLIENT if is_http else "link = true"))
    site.connect([SERVER], "" if is_http else "link = true")
    reload = partial(server.popen.send_signal, signal.SIGHUP)
    load = Load(CLIENTS, rate=50, patience=2, keeps_connections=is_http)
    return await load.run(TIME_TO_NOTICE + 60, {30: reload})


async def dropping_primary(site: Site) -> list[Request]:
    site.serve(SERVER, [DROPPING, GOOD], "link = true")
    site.connect([SERVER], "link = true")
    return await Load(CLIENTS, rate=20, patience=30).run(TIME_TO_NOTICE + 40, {})


async def servfail(site: Site) -> list[Request]:
    Path("resolv.conf").write_text(f"nameserver {LOOPBACK}\n")
    output_of(["mount", "--bind", "resolv.conf", "/etc/resolv.conf"])
    _, dns = await asyncio.get_running_loop().create_datagram_endpoint(Dns, (LOOPBACK, 53))
    site.serve(SERVER, [GOOD])
    site.connect([f"db.test:{SERVER}"])
    fail = partial(setattr, dns, "is_failing", True)
    return await Load(CLIENTS, rate=20, patience=30).run(TIME_TO_NOTICE + 8, {TIME_TO_NOTICE: fail})


async def frozen_link(site: Site) -> list[Request]:
    primary, _ = (site.serve(port, [GOOD], "link = true") for port in (SERVER, STANDBY))
    site.connect([SERVER, STANDBY], "link = true")
    freeze = partial(primary.popen.send_signal, signal.SIGSTOP)
    load = Load(CLIENTS, rate=20, patience=30)
    return await load.run(TIME_TO_NOTICE + 30, {TIME_TO_NOTICE: freeze})


CASES: dict[str, Callable[[Site], Awaitable[list[Request]]]] = {
    "http": partial(bad_services, is_http=True, is_checked=False),
    "http-checked": partial(bad_services, is_http=True, is_checked=True),
    "tcp": partial(bad_services, is_http=False, is_checked=False),
    "tcp-checked": partial(bad_services, is_http=False, is_checked=True),
    "dropping-primary": dropping_primary,
    "servfail": servfail,
    "frozen-link": frozen_link,
}


def main() -> None:
    parser = parser_with_binary("Count the requests that failing upstreams affect.")
    parser.add_argument("--case", choices=CASES, action="append", help="[default: all]")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    binary: Path = arguments.binary or build_qshield()
    if arguments.inside:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
            os.chdir(folder)
            print(asyncio.run(measure(arguments.case[0], Site(binary, running))))
        return
    install_peers("nftables")
    print(f"| Case | Affected in the first {TIME_TO_NOTICE} s | Later | Failed | Slow | Affected |")
    print("|---" * 6 + "|")
    for case in arguments.case or CASES:
        namespaces = ["unshare", "--map-root-user", "--net", "--mount"]
        again: Command = [sys.executable, REPOSITORY / "scripts/measure/run", "upstreams"]
        options: Command = ["--inside", "--binary", binary, "--case", case]
        print(output_of([*namespaces, *again, *options], timeout=CASE_SECONDS), flush=True)


async def measure(case: str, site: Site) -> str:
    output_of(["ip", "link", "set", "lo", "up"])
    rule = f"type filter hook input priority 0; tcp dport {DROPPING} drop;"
    output_of(["/usr/sbin/nft", f"table ip test {{ chain input {{ {rule} }}; }}"])
    for step in ("init --root-algorithm ML-DSA-65", "issue --name db --usage both --out db"):
        output_of([site.binary, "ca", *step.split(), "--dir", "ca"], quiet=True)
    for port, behaviour in SERVICES.items():
        await start_service(port, behaviour)

    requests = await CASES[case](site)
    early = [one.has_failed or one.is_slow for one in requests if one.began < TIME_TO_NOTICE]
    later = requests[len(early) :]
    failed, slow = sum(one.has_failed for one in later), sum(one.is_slow for one in later)
    counts = f"{sum(early)} of {len(early)} | {len(later)} | {failed} | {slow}"
    return f"| {case} | {counts} | {(failed + slow) / len(later):.2%} |"
