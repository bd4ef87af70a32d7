"""The cases. None has a suite that `bench calibrate` fits its overheads to."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import fmean

from common.timing import Command, gateway

from .model import Json, Qshield, Suite

ROUNDS = 3
# What `bench` sends each way through its own gateways.
DATA = 100
TWO_HOSTS = "[[host]]\nname = 'client'\n[[host]]\nname = 'server'\n"
LINK = TWO_HOSTS + "[[link]]\nbetween = ['client', 'server']\n"

HYBRID = Suite("X25519MLKEM768", "ECDSA-P256/ECDSA-P256")
HQC = Suite("X25519HQC3", "ML-DSA-65/ML-DSA-65")
LEVEL_5 = Suite("MLKEM1024", "ML-DSA-87/ML-DSA-87/ML-DSA-87")
HASH_LEAF = Suite("X25519MLKEM768", "SLH-DSA-SHA2-128f/ML-DSA-65")
HASH_ROOT = Suite("X25519MLKEM768", "ML-DSA-65/ML-DSA-65/SLH-DSA-SHA2-128s")

PINNED = [
    HYBRID,
    Suite("MLKEM768", "ML-DSA-44/Ed25519"),
    Suite("MLKEM1024", "ML-DSA-87/Ed25519"),
    HASH_LEAF,
    replace(LEVEL_5, is_mutual=True),
    HASH_ROOT,
    HQC,
]
ON_BOTH_CPUS = [HYBRID, LEVEL_5, HASH_LEAF, HQC]
MEGABITS = [(1, HASH_ROOT), (3, replace(HYBRID, chain="ECDSA-P256/ECDSA-P256/ECDSA-P256"))]
MEGABITS += [(10, replace(HASH_ROOT, group=HQC.group)), (30, HASH_ROOT), (100, LEVEL_5)]
PATHS = ["lan", "wan", "edge", "delay=30ms,bandwidth=10Mbit/s"]


@dataclass(frozen=True)
class Row:
    case: str
    suite: Suite
    predicted: float
    measured: float

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1


def last_result(report: Json) -> Json:
    result: Json = report["results"][-1]
    assert result["failed"] == 0, report
    return result


def on_cpus(qshield: Qshield) -> Iterator[Row]:
    def compare(suite: Suite, hosts: str, server: str, flags: str) -> tuple[str, float, float]:
        predicted, measured = [], []
        for _ in range(ROUNDS):
            qshield.calibrate(suite)
            predicted.append(qshield.predict(suite, hosts, DATA, server))
            bounds = ["--duration", "2s", "--count", "100000", *flags.split()]
            report = qshield.ask("bench", "handshake", *suite.bench_flags(), *bounds)
            measured.append(last_result(report))
        busier = max(("client", "server"), key=lambda e: sum(m[f"{e}_cpu_us"] for m in measured))
        served = fmean(one["served"] for one in predicted)
        return busier, served, fmean(one["per_second"] for one in measured)

    for suite in PINNED:
        busier, *rates = compare(suite, TWO_HOSTS, "server", "--pin 0 --pin-server 1")
        yield Row(f"One worker, {busier}-bound", suite, *rates)
    for suite in ON_BOTH_CPUS:
        one_host = "[[host]]\nname = 'client'\ncpus = 2\n"
        _, *rates = compare(suite, one_host, "client", "--workers 2 --threads 2")
        yield Row("Two workers", suite, *rates)


@contextmanager
def network() -> Iterator[str]:
    """A new network namespace, as the id of a process in it that ends when we do."""
    command = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout and holder.stdout.readline(), "this needs root"
        yield str(holder.pid)


@contextmanager
def bucket_between_two(megabits: int) -> Iterator[list[Command]]:
    """The commands that enter the networks of 198.18.0.1 and 198.18.0.2."""
    with network() as first, network() as second:
        ends: list[Command] = [["nsenter", "--net", "--target", pid] for pid in (first, second)]
        pair = f"ip link add wire type veth peer name wire netns {second}"
        subprocess.run([*ends[0], *pair.split()], check=True)
        for number, inside in enumerate(ends, 1):
            # With segmentation offload, a whole flight would arrive as one packet.
            script = f"""ip address add 198.18.0.{number}/24 dev wire
                ip link set wire gso_max_segs 1 up
                tc qdisc add dev wire root tbf rate {megabits}mbit burst {megabits + 2}k limit 1m"""
            subprocess.run([*inside, "sh", "-ec", script], check=True)
        yield ends


def on_buckets(qshield: Qshield) -> Iterator[Row]:
    for megabits, suite in MEGABITS:
        ca = qshield.folder / f"ca{megabits}"
        _, issuer, root = suite.chain.split("/")
        qshield.ask("ca", "init", "--dir", ca, "--algorithm", issuer, "--root-algorithm", root)
        qshield.ask(
            "ca", "issue", "--dir", ca, "--usage=both", "--name=bench.example", "--out", ca / "own"
        )
        (ca / "policy.toml").write_text(f"extends = 'hybrid'\nkey_exchange = '{suite.group}'")
        serve = qshield.command(
            *("serve", "--listen", "198.18.0.2:443", "--no-resumption", "--access-log", "off"),
            *("--cert", ca / "own.crt", "--key", ca / "own.key", "--policy", ca / "policy.toml"),
        )
        qshield.calibrate(suite)
        predicted = qshield.predict(suite, f"{LINK}capacity = '{megabits}Mbit/s'", data=0)
        assert predicted["bottleneck_kind"] == "link", predicted
        with bucket_between_two(megabits) as (client, server), gateway([*server, *serve]) as [to]:
            report = qshield.ask(
                *("bench", "handshake", "--to", to, "--server-name", "bench.example"),
                *("--ca", ca / "root.crt", "--group", suite.group, "--duration", "10s"),
                *("--count", "100000", "--concurrency", "4" if megabits < 10 else "16"),
                inside=client,
            )
        rate = last_result(report)["per_second"]
        yield Row(f"{megabits} Mbit/s", suite, predicted["served"], rate)


def predict_path(qshield: Qshield, suite: Suite, result: Json) -> Json:
    """Takes only the path's settings from the result."""
    keys = f"""delay = '{result["round_trip_ms"] / 2}ms'
        loss = {result["loss"]}
        capacity = '{result["bits_per_second"] or 1e11}bit/s'
        [tcp]
        mss = {result["mtu"] - 52}
        congestion_control = '{result["congestion_control"]}'
        initial_window = {"'auto'" if result["window"] == "auto" else 10}"""
    return qshield.predict(suite, LINK + keys, DATA)


def round_trips(qshield: Qshield) -> Iterator[Row]:
    """Small segments move each flight across the window's edges."""
    chains = ["/".join([f"ML-DSA-{level}"] * 3) for level in (44, 65, 87)]
    suites = [Suite(HYBRID.group, chain, is_mutual=True) for chain in chains]
    paths = [f"--path=delay=200ms,mtu={mtu}" for mtu in (1500, 1280, 1150, 1000, 700)]
    for suite in [*suites, replace(suites[-1], group=HQC.group)]:
        qshield.calibrate(suite)
        for control in (["--congestion-control=reno"], []):
            flags = [*suite.bench_flags(), *paths, *control, "--window=off", "--count=3"]
            for result in qshield.ask("bench", "paths", *flags, "--rate=5")["results"][1::2]:
                case = f"{result['congestion_control']}, MTU {result['mtu']}"
                predicted = predict_path(qshield, suite, result)["round_trips"]
                yield Row(case, suite, predicted, result["round_trips"])


def on_paths(qshield: Qshield) -> Iterator[Row]:
    suite = replace(HASH_ROOT, is_mutual=True)
    for path in PATHS:
        qshield.calibrate(suite)
        rate, count = (10, 100) if "bandwidth" in path else (100, 1000)
        pace = ["--rate", str(rate), "--count", str(count), "--timeout", "1m"]
        report = qshield.ask("bench", "paths", "--path", path, *suite.bench_flags(), *pace)
        for result in report["results"][1:]:
            predicted = predict_path(qshield, suite, result)
            assert predicted["round_trips"] == result["round_trips"], (predicted, result)
            case = f"{path}, window {result['window']}, {result['round_trips']} round trips"
            yield Row(f"{case}: p50", suite, predicted["first_byte_ms"], result["p50_ms"])
            if result["loss"]:
                yield Row(f"{case}: p99", suite, predicted["first_byte_p99_ms"], result["p99_ms"])
