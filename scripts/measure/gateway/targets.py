"""qshield's targets, and how the medians stand against them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gateway import mutual, pairs
from gateway.handshakes import CLASSICAL, HYBRID, POST_QUANTUM
from gateway.measurements import (
    DOWNLOAD,
    HTTP1,
    HTTP1_BALANCED,
    HTTP2,
    UPLOAD,
    idle_after_exchange,
    idle_after_transfer,
    per_connection,
)
from gateway.proxies import LARGE_BUFFER_HAPROXY, NGINX, QSHIELD
from gateway.results import Measured, Metric

Medians = Mapping[Metric, Mapping[Measured, float]]

IDLE_LIMIT_KIB = 12
RESUMED_BYTES_LIMIT = 5000


@dataclass(frozen=True)
class Target:
    """Met when qshield's median is at most the reference divided by `advantage`."""

    subject: str
    metric: Metric
    reference_name: str
    reference: float | None
    advantage: float = 1
    ours: Measured = QSHIELD


@dataclass(frozen=True)
class Verdict:
    target: Target
    measured: float
    reference: float

    @property
    def excess(self) -> float:
        """The share by which qshield is over what the target allows. Met at zero or below."""
        return self.measured * self.target.advantage / self.reference - 1


def verdicts(medians: Medians) -> Iterator[Verdict]:
    """Judges the targets whose figures this run measured."""
    for target in _targets(medians):
        measured = medians.get(target.metric, {}).get(target.ours)
        if measured is not None and target.reference is not None:
            yield Verdict(target, measured, target.reference)


def _targets(medians: Medians) -> Iterator[Target]:
    for handshake, advantage in ((HYBRID, 1.5), (POST_QUANTUM, 2)):
        metric = per_connection(handshake)
        peers = {peer: cost for peer, cost in medians.get(metric, {}).items() if peer != QSHIELD}
        if peers:
            best = min(peers, key=peers.__getitem__)
            subject = f"CPU per connection, {handshake}"
            yield Target(subject, metric, f"best peer measured ({best})", peers[best], advantage)

    yield Target(
        f"CPU per connection, {POST_QUANTUM}",
        per_connection(POST_QUANTUM),
        f"{NGINX} with {CLASSICAL}",
        medians.get(per_connection(CLASSICAL), {}).get(NGINX),
    )

    for ours, theirs, advantage in (
        (pairs.OUR_DEFAULT, pairs.ENVOY_CLASSICAL, 1 / 0.75),
        (pairs.OUR_RESUMED, pairs.ENVOY_RESUMED, 1.7),
        (pairs.OUR_FULL, pairs.ENVOY_FULL, 1.8),
    ):
        reference = medians.get(mutual.CPU, {}).get(theirs)
        yield Target(f"CPU of {ours}", mutual.CPU, str(theirs), reference, advantage, ours)
    for subject, metric, limit in (
        ("Bytes of a resumed mutual connection", mutual.BYTES, RESUMED_BYTES_LIMIT),
        ("Idle memory, mutual, in connect", mutual.IDLE_AT_CLIENT, IDLE_LIMIT_KIB),
        ("Idle memory, mutual, in serve", mutual.IDLE_AT_SERVER, IDLE_LIMIT_KIB),
    ):
        yield Target(subject, metric, "limit", limit, ours=pairs.OUR_DEFAULT)

    for metric in (DOWNLOAD, UPLOAD):
        reference = medians.get(metric, {}).get(LARGE_BUFFER_HAPROXY)
        subject = f"CPU per GiB, {metric.heading.lower()}"
        yield Target(subject, metric, str(LARGE_BUFFER_HAPROXY), reference)

    for metric in (HTTP1, HTTP2, HTTP1_BALANCED):
        reference = medians.get(metric, {}).get(NGINX)
        yield Target(f"CPU per GET, {metric.heading}", metric, str(NGINX), reference)

    for handshake in (HYBRID, POST_QUANTUM):
        for metric in (idle_after_exchange(handshake), idle_after_transfer(handshake)):
            yield Target(f"Idle memory, {metric.heading}", metric, "limit", IDLE_LIMIT_KIB)
