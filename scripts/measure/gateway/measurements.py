"""What is measured. Each function in MEASUREMENTS fills one table."""

import time
from collections.abc import Callable
from dataclasses import replace

from common.processes import Command
from common.setup import install_peers
from gateway import api, http1_load, http2_load
from gateway.credentials import create_credentials, fetch_tokens
from gateway.handshakes import CLASSICAL, HYBRID, POST_QUANTUM, Handshake
from gateway.http_proxies import HTTP_PROXIES, WITHOUT_REUSE
from gateway.mutual import measure_pairs
from gateway.options import Options
from gateway.proxies import LARGE_BUFFER_PROXIES, QSHIELD, MutualQshield
from gateway.results import Metric, Table, interleaved
from gateway.rig import SMALL_BYTES, Load, Rig, fresh_rig, warmed_up_rig
from gateway.toolkit import Toolkit

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

WARM_UP_BYTES = 16 * MIB
IDLE_TRANSFERS_AT_ONCE = 32
CERTIFICATE_STEPS = 4
BALANCED_BACKENDS = 3

DOWNLOAD = Metric("Download", "s", 2)
UPLOAD = Metric("Upload", "s", 2)
HTTP1 = Metric("HTTP/1.1", "µs", 1)
HTTP2 = Metric("HTTP/2", "µs", 1)
HTTP1_TWO_TOKENS = Metric("HTTP/1.1, two tokens in turn", "µs", 1)
HTTP1_BALANCED = Metric(f"HTTP/1.1, round-robin over {BALANCED_BACKENDS} backends", "µs", 1)
POST_REUSED = Metric("POST, `reuse_after_body`", "µs", 1)
POST_NOT_REUSED = Metric("POST, a backend connection each", "µs", 1)


def per_connection(handshake: Handshake) -> Metric:
    return Metric(str(handshake), "µs", 0)


def idle_after_exchange(handshake: Handshake) -> Metric:
    return Metric(f"{handshake.certificate.name}, after a small exchange", "KiB", 1)


def idle_after_transfer(handshake: Handshake) -> Metric:
    return Metric(f"{handshake.certificate.name}, after a large transfer", "KiB", 1)


def measure_connections(toolkit: Toolkit, options: Options) -> Table:
    load = Load(options.connections, options.concurrency)
    table = Table(
        "CPU per connection, µs",
        f"Each sample is {load.connections:,} connections, {load.concurrency} at a time: accept, "
        f"handshake, dial, {SMALL_BYTES} bytes of payload each way, close_notify.",
        options.rounds,
    )
    subjects = [
        (proxy, handshake)
        for handshake in (CLASSICAL, HYBRID, POST_QUANTUM)
        for proxy in options.proxies
    ]
    for proxy, handshake in interleaved(table, subjects):
        with warmed_up_rig(toolkit, options, proxy, handshake) as rig:
            seconds = rig.cpu_seconds_for(load)
        table.record(per_connection(handshake), proxy, seconds * 1e6 / load.connections)
    return table


def measure_throughput(toolkit: Toolkit, options: Options) -> Table:
    size = options.transfer_mib * MIB
    streams = Load(options.streams, options.streams)
    loads = {DOWNLOAD: replace(streams, download=size), UPLOAD: replace(streams, upload=size)}
    table = Table(
        "CPU per GiB, seconds",
        f"Each sample is {options.transfer_mib:,} MiB per stream, {options.streams} at a time, "
        f"with {HYBRID}.",
        options.rounds,
    )
    chosen = {proxy.name for proxy in options.proxies}
    subjects = [*options.proxies, *(p for p in LARGE_BUFFER_PROXIES if p.name in chosen)]
    for proxy in interleaved(table, subjects):
        with warmed_up_rig(toolkit, options, proxy, HYBRID) as rig:
            rig.run(replace(streams, upload=WARM_UP_BYTES, download=WARM_UP_BYTES))
            for metric, load in loads.items():
                seconds = rig.cpu_seconds_for(load)
                table.record(metric, proxy, seconds * GIB / (size * options.streams))
    return table


def measure_memory(toolkit: Toolkit, options: Options) -> Table:
    size = options.idle_transfer_kib * KIB
    load = Load(options.idle_connections, IDLE_TRANSFERS_AT_ONCE, upload=size, download=size)
    table = Table(
        "Memory per idle connection, KiB",
        f"Growth of the resident set with {load.connections:,} {HYBRID.group} connections, idle "
        f"for {options.idle_seconds} s. The large transfer is {options.idle_transfer_kib:,} KiB "
        f"each way on every connection, {load.concurrency} at a time.",
        options.memory_rounds,
    )
    subjects = [(proxy, HYBRID) for proxy in options.proxies]
    if QSHIELD in options.proxies:
        subjects.append((QSHIELD, POST_QUANTUM))
    for proxy, handshake in interleaved(table, subjects):
        with warmed_up_rig(toolkit, options, proxy, handshake) as rig:
            baseline = rig.proxy.resident_kib()
            with rig.client(load, "--hold") as client:
                for metric in (idle_after_exchange(handshake), idle_after_transfer(handshake)):
                    client.wait_until_idle()
                    time.sleep(options.idle_seconds)
                    growth = rig.proxy.resident_kib() - baseline
                    table.record(metric, proxy, growth / load.connections)
                    client.resume()
    return table


def measure_certificates(toolkit: Toolkit, options: Options) -> Table:
    table = Table(
        "Resident MiB, by the number of different client certificates seen",
        f"Each connection shows a new P-256 leaf, with {HYBRID}.",
        1,
    )
    if QSHIELD not in options.proxies:
        return table
    load = Load(options.client_certificates // CERTIFICATE_STEPS, options.concurrency)
    with fresh_rig(toolkit, options, MutualQshield(), HYBRID, [toolkit.backend]) as rig:
        for step in range(CERTIFICATE_STEPS + 1):
            if step:
                with rig.client(load, f"--ca-key={HYBRID.certificate.root_key(toolkit.scratch)}"):
                    pass
            metric = Metric(f"{step * load.connections:,}", "MiB", 0)
            table.record(metric, QSHIELD, rig.proxy.resident_kib() / KIB)
    return table


def measure_requests(toolkit: Toolkit, options: Options) -> Table:
    title = "CPU per request, µs"
    if QSHIELD not in options.proxies:
        return Table(title, "Not measured: the tokens come from qshield. Add it to --proxies.", 0)
    install_peers("curl", "h2load")
    table = Table(
        title,
        f"Each request has a bearer token, which only qshield checks, and gets "
        f"{len(api.BODY)} bytes of JSON. It is a GET, or an HTTP/1.1 POST of "
        f"{len(api.POST_BODY):,} bytes. "
        f"{api.IN_FLIGHT} are in flight, on warm connections with "
        f"{HYBRID}. An HTTP/1.1 sample is {options.requests:,} on each of {api.IN_FLIGHT} "
        f"connections. An HTTP/2 sample is {options.http2_ms:,} ms of {http2_load.version()} on "
        f"{http2_load.CONNECTIONS} connections.",
        options.rounds,
    )
    backend: Command = [toolkit.http_backend, api.BODY]
    create_credentials(toolkit)
    with fresh_rig(toolkit, options, HTTP_PROXIES[QSHIELD], HYBRID, backend) as rig:
        tokens = fetch_tokens(toolkit, rig.service)
    token = tokens[0]

    def gets(rig: Rig, tokens: list[str]) -> float:
        requests = [http1_load.get(rig, token) for token in tokens]
        return http1_load.seconds_per_request(rig, requests, options.requests)

    def posts(rig: Rig, reuses_upstream: bool) -> float:
        return http1_load.seconds_per_request(
            rig, [http1_load.post(rig, token)], options.requests, reuses_upstream=reuses_upstream
        )

    samplers: dict[Metric, Callable[[Rig], float]] = {
        HTTP1: lambda rig: gets(rig, [token]),
        HTTP2: lambda rig: http2_load.seconds_per_request(rig, token, options.http2_ms / 1000),
        HTTP1_TWO_TOKENS: lambda rig: gets(rig, list(tokens)),
        HTTP1_BALANCED: lambda rig: gets(rig, [token]),
        POST_REUSED: lambda rig: posts(rig, reuses_upstream=True),
        POST_NOT_REUSED: lambda rig: posts(rig, reuses_upstream=False),
    }
    for proxy in interleaved(table, [p for p in options.proxies if p in HTTP_PROXIES]):
        for metric, sample in samplers.items():
            configured = (WITHOUT_REUSE if metric == POST_NOT_REUSED else HTTP_PROXIES)[proxy]
            backends = BALANCED_BACKENDS if metric == HTTP1_BALANCED else 1
            with fresh_rig(toolkit, options, configured, HYBRID, backend, backends) as rig:
                version = "2" if metric == HTTP2 else "1.1"
                if proxy == QSHIELD:
                    api.expect_refusals(rig, version, token)
                api.expect_answer(rig, version, token)
                table.record(metric, proxy, sample(rig) * 1e6)
    return table


MEASUREMENTS: dict[str, Callable[[Toolkit, Options], Table]] = {
    "connections": measure_connections,
    "mutual": measure_pairs,
    "throughput": measure_throughput,
    "memory": measure_memory,
    "certificates": measure_certificates,
    "requests": measure_requests,
}
