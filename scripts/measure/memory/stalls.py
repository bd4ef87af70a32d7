"""Puts a gateway under a memory cap, and opens HTTP/2 connections that stall 100 streams each."""

import os
import re
import resource
import socket
import ssl
import statistics
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from common import BenchmarkError
from common.processes import LOOPBACK, Command, free_ports, started
from common.setup import build_qshield, parser_with_binary

STREAMS = range(1, 200, 2)
DATA, HEADERS, SETTINGS, WINDOW_UPDATE = 0, 1, 4, 8
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
WINDOW_OPENED = bytes([0, 0, 4, WINDOW_UPDATE])
KINDS = ["never reads", "opens no window", "uploads"]
HOLD_SECONDS = 5
CONFIG = """admin = {admin}
access_log = "off"
workers = 2
[[serve]]
listen = {port}
protocol = "http"
policy = "compatible"
to = {service}
rule = {{ public = true, methods = "*", paths = "/**" }}
"""


def frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def opening(kind: str) -> bytes:
    """All that a client of this kind sends, once it has the gateway's settings."""
    window = 0 if kind == "opens no window" else 1 << 30
    method, flags = ("PUT", 4) if kind == "uploads" else ("GET", 5)
    fields = {":method": method, ":scheme": "https", ":authority": "localhost", ":path": "/endless"}
    head = "".join(f"\0{len(name):c}{name}{len(value):c}{value}" for name, value in fields.items())
    frames = [
        frame(SETTINGS, 0, 0, (4).to_bytes(2) + window.to_bytes(4)),
        frame(SETTINGS, 1, 0, b""),
        frame(WINDOW_UPDATE, 0, 0, (1 << 30).to_bytes(4)),
        *(frame(HEADERS, flags, stream, head.encode()) for stream in STREAMS),
    ]
    if kind == "uploads":
        # Whole stream windows, within the smallest connection window.
        frames += [frame(DATA, 0, stream, bytes(16 << 10)) for stream in [*STREAMS[:24]] * 16]
    return b"".join(frames)


def context_for(protocol: str, ca: Path) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=ca)
    context.set_alpn_protocols([protocol])
    return context


def connect(context: ssl.SSLContext, port: int) -> ssl.SSLSocket:
    plain = socket.create_connection((LOOPBACK, port), 30)
    return context.wrap_socket(plain, server_hostname="localhost")


def stall(context: ssl.SSLContext, port: int, sent: bytes) -> ssl.SSLSocket | None:
    with suppress(OSError):
        client = connect(context, port)
        with suppress(OSError):
            client.sendall(PREFACE + frame(SETTINGS, 0, 0, b""))
            received = b""
            while WINDOW_OPENED not in received and (more := client.recv(4096)):
                received += more
            client.settimeout(3)
            client.sendall(sent)
        return client
    return None


def visit(context: ssl.SSLContext, port: int) -> float | None:
    """The seconds that a new connection and a request took, if they worked."""
    start = time.monotonic()
    with suppress(OSError), connect(context, port) as client:
        client.sendall(b"GET /small HTTP/1.1\r\nhost: localhost\r\n\r\n")
        if client.recv(4096).startswith(b"HTTP/1.1 200"):
            return time.monotonic() - start
    return None


@contextmanager
def capped(mib: int) -> Iterator[tuple[Command, Path]]:
    """Gives a prefix that runs a command in a new cgroup, and the file with that one's peak."""
    name = f"qshield-measure-{os.getpid()}"
    if own := re.search(r":memory:/(.*)", Path("/proc/self/cgroup").read_text()):
        cgroup = Path("/sys/fs/cgroup/memory", own[1], name)
        limit, peak = "memory.limit_in_bytes", "memory.max_usage_in_bytes"
    else:
        cgroup, limit, peak = Path("/sys/fs/cgroup", name), "memory.max", "memory.peak"
    cgroup.mkdir()
    try:
        (cgroup / limit).write_text(str(mib << 20))
        yield ["sh", "-c", 'echo 0 > "$0" && exec "$@"', cgroup / "cgroup.procs"], cgroup / peak
    finally:
        cgroup.rmdir()


def count_dropped(admin: int) -> int:
    with urllib.request.urlopen(f"http://{LOOPBACK}:{admin}/metrics", timeout=30) as page:
        return sum(map(int, re.findall(rb'connections_total.*"memory_limit"} (\d+)', page.read())))


def measure(binary: Path, kind: str, clients: int, cap: int) -> str:
    port, admin, service = free_ports(3)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        (folder / "q.toml").write_text(CONFIG.format(port=port, admin=admin, service=service))
        program: Command = [sys.executable, Path(__file__).with_name("service.py"), service]
        backend = stack.enter_context(started(program, folder / "service.log", core=0))
        backend.wait_until_listening(service)
        prefix, peak = stack.enter_context(capped(cap))
        command: Command = [*prefix, binary, "run", folder / "q.toml", "--home", folder]
        gateway = stack.enter_context(started(command, folder / "gateway.log", core=1))
        gateway.wait_until_listening(port)
        bundle = re.search(r"clients trust (\S+)", wait_for_hint(gateway.log))
        if not bundle:
            raise BenchmarkError(gateway.describe())
        http1, http2 = (context_for(name, Path(bundle[1])) for name in ("http/1.1", "h2"))

        if not visit(http1, port):
            raise BenchmarkError(f"a first request failed; {gateway.describe()}")

        pool, sent = stack.enter_context(ThreadPoolExecutor(32)), opening(kind)
        stalled = [pool.submit(stall, http2, port, sent) for _ in range(clients)]
        visits, end = [], time.monotonic() + HOLD_SECONDS
        while time.monotonic() < end and gateway.popen.poll() is None:
            visits.append(visit(http1, port))
            time.sleep(0.05)
            if not stalled[-1].done():
                end = time.monotonic() + HOLD_SECONDS
        opened = [stack.enter_context(client) for one in stalled if (client := one.result())]
        if gateway.popen.poll() is not None:
            return f"| {kind} | {len(opened)} | killed | | | | |"
        times = [1000 * seconds for seconds in visits if seconds] or [float("nan")]
        return (
            f"| {kind} | {len(opened)} | {int(peak.read_text()) >> 20} | {count_dropped(admin)} "
            f"| {len(visits) - visits.count(None)} of {len(visits)} "
            f"| {statistics.median(times):.0f} | {max(times):.0f} |"
        )


def wait_for_hint(log: Path) -> str:
    deadline = time.monotonic() + 10
    while "listening on" not in log.read_text() and time.monotonic() < deadline:
        time.sleep(0.01)
    return log.read_text()


def main() -> None:
    parser = parser_with_binary(__doc__)
    parser.add_argument("--clients", type=int, default=1000)
    parser.add_argument("--cap", type=int, default=512, help="in MiB [default: 512]")
    parser.add_argument("--kind", choices=KINDS, action="append", help="[default: each]")
    options = parser.parse_args()
    _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    binary = options.binary or build_qshield()
    print("| Each client | Clients | Peak MiB | Dropped | Others served | Median ms | Most ms |")
    print("|---|---|---|---|---|---|---|")
    for kind in options.kind or KINDS:
        print(measure(binary, kind, options.clients, options.cap), flush=True)
