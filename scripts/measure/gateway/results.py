"""The samples that a measurement collects."""

import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from gateway.pairs import Pair
from gateway.proxies import Proxy

Measured = Proxy | Pair
Subject = TypeVar("Subject")


@dataclass(frozen=True)
class Metric:
    """One column of a table."""

    heading: str
    unit: str
    decimals: int

    def number(self, value: float) -> str:
        return f"{value:,.{self.decimals}f}"

    def quantity(self, value: float) -> str:
        return f"{self.number(value)} {self.unit}"


@dataclass
class Table:
    title: str
    method: str
    rounds: int
    samples: dict[Metric, dict[Measured, list[float]]] = field(default_factory=dict)

    def record(self, metric: Metric, proxy: Measured, value: float) -> None:
        self.samples.setdefault(metric, {}).setdefault(proxy, []).append(value)

    def medians(self) -> dict[Metric, dict[Measured, float]]:
        return {
            metric: {proxy: statistics.median(values) for proxy, values in column.items()}
            for metric, column in self.samples.items()
        }


def interleaved(table: Table, subjects: Sequence[Subject]) -> Iterator[Subject]:
    """Every subject once a round, starting one later each time, so that drift hits all alike."""
    for index in range(table.rounds):
        print(f"{table.title}: round {index + 1} of {table.rounds}", file=sys.stderr)
        first = index % len(subjects)
        yield from [*subjects[first:], *subjects[:first]]
