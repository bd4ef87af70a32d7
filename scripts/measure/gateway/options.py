"""The command line."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gateway.proxies import PROXIES, Proxy

SUITES = ("TLS_AES_128_GCM_SHA256", "TLS_AES_256_GCM_SHA384", "TLS_CHACHA20_POLY1305_SHA256")


@dataclass(frozen=True)
class Options:
    only: str | None
    proxies: tuple[Proxy, ...]
    binary: Path | None
    keep: Path | None
    suite: str
    rounds: int
    connections: int
    concurrency: int
    transfer_mib: int
    streams: int
    memory_rounds: int
    idle_connections: int
    idle_transfer_kib: int
    idle_seconds: int
    client_certificates: int
    requests: int
    http2_ms: int


def parse_options(measurements: Sequence[str]) -> Options:
    parser = argparse.ArgumentParser(
        description="Measures qshield beside nginx, HAProxy and Envoy on loopback and prints "
        "Markdown. A failed connection fails the run; a missed target is only reported."
    )
    parser.add_argument("--only", choices=measurements, help="take just this measurement")
    parser.add_argument(
        "--proxies",
        type=_proxies,
        default=",".join(proxy.name for proxy in PROXIES),
        metavar="A,B",
        help="the proxies to measure (default: %(default)s)",
    )
    parser.add_argument(
        "--binary", type=_executable, metavar="PATH", help="measure this qshield and build none"
    )
    parser.add_argument(
        "--keep",
        type=lambda text: Path(text).resolve(),
        metavar="DIR",
        help="leave the client, backend, certificates, settings and logs in DIR",
    )
    parser.add_argument(
        "--suite",
        choices=SUITES,
        default=SUITES[0],
        metavar="NAME",
        help="one of %(choices)s (default: the first)",
    )
    for flag, default, meaning in (
        ("--rounds", 10, "rounds of each CPU measurement"),
        ("--connections", 500, "connections: how many in each sample"),
        ("--concurrency", 8, "connections: how many at a time"),
        ("--transfer-mib", 256, "throughput: MiB on each stream in each sample"),
        ("--streams", 1, "throughput: connections that transfer at once"),
        ("--memory-rounds", 1, "memory: rounds"),
        ("--idle-connections", 5000, "memory: connections held"),
        ("--idle-transfer-kib", 1024, "memory: KiB that each one then carries each way"),
        ("--idle-seconds", 2, "memory: how long they are idle before each reading"),
        ("--client-certificates", 100_000, "certificates: how many different ones"),
        ("--requests", 250, "requests: how many on each HTTP/1.1 connection in each sample"),
        ("--http2-ms", 600, "requests: milliseconds of each HTTP/2 sample"),
    ):
        parser.add_argument(
            flag, type=_count, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )
    return Options(**vars(parser.parse_args()))


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number of 1 or more, not '{text}'")
    return int(text)


def _proxies(text: str) -> tuple[Proxy, ...]:
    names = text.lower().split(",")
    known = [proxy.name for proxy in PROXIES]
    for name in names:
        if name not in known:
            raise argparse.ArgumentTypeError(f"unknown proxy '{name}'; use {', '.join(known)}")
    return tuple(proxy for proxy in PROXIES if proxy.name in names)


def _executable(text: str) -> Path:
    if not (os.path.isfile(text) and os.access(text, os.X_OK)):
        raise argparse.ArgumentTypeError(
            f"{text} is not an executable file; leave the option out to build qshield"
        )
    return Path(text).resolve()
