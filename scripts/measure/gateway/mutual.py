"""What a connection costs both proxies of a pair."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from statistics import median, quantiles

from common import BenchmarkError
from common.processes import Command, Process, free_ports, output_of, started
from gateway.options import Options
from gateway.pairs import PAIRS, End, Pair
from gateway.proxies import QSHIELD
from gateway.results import Metric, Table, interleaved
from gateway.rig import (
    CLOSING_SECONDS,
    LOAD_SECONDS,
    SMALL_BYTES,
    WARM_UP_CONNECTIONS,
    Client,
    max_connections,
)
from gateway.toolkit import Toolkit
from gateway.wire_tap import Carried, tapped

CPU = Metric("CPU of both ends, µs", "µs", 0)
FULL_LOAD = Metric("Connections a second", "a second", 0)
P50 = Metric("First byte at half of that: p50, ms", "ms", 2)
P99 = Metric("p99, ms", "ms", 2)
BYTES = Metric("Bytes, both ways", "bytes", 0)
IDLE_AT_CLIENT = Metric("Idle KiB at the client's end", "KiB", 1)
IDLE_AT_SERVER = Metric("At the server's", "KiB", 1)

# Enough that a connection never waits for a free thread at half load.
PACED_THREADS = 64


@dataclass(frozen=True)
class PairRig:
    toolkit: Toolkit
    port: int
    ends: list[Process]

    def run(self, *load: int) -> tuple[float, list[float]]:
        """Seconds in all, and each connection's to its first byte."""
        pinned = ["taskset", "--cpu-list", str(self.toolkit.load_core)]
        printed = output_of(
            [*pinned, self.toolkit.plain_client, self.port, *load], timeout=LOAD_SECONDS
        )
        time.sleep(CLOSING_SECONDS)
        elapsed, *waits = map(float, printed.split())
        return elapsed, waits

    def cpu_seconds(self) -> float:
        return sum(end.cpu_seconds() for end in self.ends)


def measure_pairs(toolkit: Toolkit, options: Options) -> Table:
    title, count = "Mutual TLS between a pair", options.connections
    if QSHIELD not in options.proxies:
        return Table(title, "Not measured: qshield makes the CAs. Add it to --proxies.", 0)
    table = Table(
        title,
        f"Both proxies share one core, and each shows a leaf and an issuing CA. A sample is "
        f"{count:,} connections of {SMALL_BYTES} bytes each way, {options.concurrency} at a time, and "
        f"then as many at half of that rate. Bytes and memory are measured once, the memory with "
        f"{options.idle_connections:,} connections.",
        options.rounds,
    )
    pairs = [pair for pair in PAIRS if pair.proxy in options.proxies]
    for pki in {pair.pki for pair in pairs}:
        pki.create(toolkit)
    for pair in interleaved(table, pairs):
        with _warmed_up(toolkit, options, pair) as rig:
            before = rig.cpu_seconds()
            rate = count / rig.run(count, options.concurrency)[0]
            table.record(CPU, pair, (rig.cpu_seconds() - before) * 1e6 / count)
            table.record(FULL_LOAD, pair, rate)
            percentiles = quantiles(rig.run(count, PACED_THREADS, round(rate / 2))[1], n=100)
            table.record(P50, pair, percentiles[49] * 1e3)
            table.record(P99, pair, percentiles[98] * 1e3)
    for pair in pairs:
        table.record(BYTES, pair, _bytes(toolkit, options, pair))
        idle = _idle_kib(toolkit, options, pair)
        for metric, kib in zip((IDLE_AT_CLIENT, IDLE_AT_SERVER), idle, strict=True):
            table.record(metric, pair, kib)
    return table


def _bytes(toolkit: Toolkit, options: Options, pair: Pair) -> float:
    """Also checks that the pair resumes when it should, and only then."""
    carried: list[list[Carried]] = []
    with _warmed_up(toolkit, options, pair, carried) as rig:
        rig.run(WARM_UP_CONNECTIONS, options.concurrency)
    latest = carried[0][-WARM_UP_CONNECTIONS:]
    if abs((resumed := sum(one.is_resumed for one in latest)) / len(latest) - pair.resumes) > 0.05:
        raise BenchmarkError(f"{pair}: {resumed} of {len(latest)} connections were resumed.")
    return median(one.size for one in latest)


def _idle_kib(toolkit: Toolkit, options: Options, pair: Pair) -> list[float]:
    count = options.idle_connections
    with _warmed_up(toolkit, options, pair) as rig:
        before = [end.resident_kib() for end in rig.ends]
        command: Command = [toolkit.plain_client, rig.port, count, options.concurrency, "hold"]
        log = toolkit.scratch / "plain_client.log"
        with started(command, log, core=toolkit.load_core, interactive=True) as process:
            Client(process).wait_until_idle()
            time.sleep(options.idle_seconds)
            return [
                (end.resident_kib() - kib) / count
                for end, kib in zip(rig.ends, before, strict=True)
            ]


@contextmanager
def _warmed_up(
    toolkit: Toolkit, options: Options, pair: Pair, taps: list[list[Carried]] | None = None
) -> Iterator[PairRig]:
    """Fresh processes. If `taps` is given, it gets a list of what passes between them."""
    client_port, server_port, backend_port = free_ports(3)
    with ExitStack() as running:
        dialled = server_port
        if taps is not None:
            dialled, carried = running.enter_context(tapped(server_port))
            taps.append(carried)
        log = toolkit.scratch / "backend.log"
        backend = started([toolkit.backend, backend_port], log, core=toolkit.load_core)
        running.enter_context(backend).wait_until_listening(backend_port)
        ends: list[Process] = []
        try:
            for role, port, upstream in (
                ("server", server_port, backend_port),
                ("client", client_port, dialled),
            ):
                end = End(role, port, upstream, max_connections(options))
                log = toolkit.scratch / f"{role}.log"
                proxy = started(pair.configure(toolkit, end), log, core=toolkit.proxy_core)
                ends.insert(0, running.enter_context(proxy))
                ends[0].wait_until_listening(end.port)
            rig = PairRig(toolkit, client_port, ends)
            rig.run(WARM_UP_CONNECTIONS, options.concurrency)
            yield rig
        except BenchmarkError as error:
            states = "\n".join(end.describe() for end in ends)
            raise BenchmarkError(f"{pair}: {error}\n{states}") from error
