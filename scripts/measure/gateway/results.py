"""The samples that a measurement collects."""

import statistics
from dataclasses import dataclass, field

from gateway.proxies import Proxy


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
    samples: dict[Metric, dict[Proxy, list[float]]] = field(default_factory=dict)

    def record(self, metric: Metric, proxy: Proxy, value: float) -> None:
        self.samples.setdefault(metric, {}).setdefault(proxy, []).append(value)

    def medians(self) -> dict[Metric, dict[Proxy, float]]:
        return {
            metric: {proxy: statistics.median(values) for proxy, values in column.items()}
            for metric, column in self.samples.items()
        }
