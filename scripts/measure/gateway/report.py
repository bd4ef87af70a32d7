"""Writes the results as Markdown."""

import platform
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from common.processes import output_of
from gateway.options import Options
from gateway.results import Metric, Table
from gateway.targets import Verdict
from gateway.toolkit import Toolkit


def setup_section(toolkit: Toolkit, options: Options) -> str:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    rows = [
        ("CPU", model[1] if model else platform.machine()),
        ("Cores", f"proxy on {toolkit.proxy_core}, client and backend on {toolkit.load_core}"),
        ("Kernel", f"{platform.system()} {platform.release()}"),
        ("Cipher suite", options.suite),
        ("Load client", " ".join(output_of([toolkit.openssl, "version"]).split()[:2])),
        *((str(proxy), proxy.version(toolkit)) for proxy in options.proxies),
    ]
    return f"## Setup\n\n{_grid(('Part', 'Used'), rows)}"


def table_section(table: Table) -> str:
    if not table.samples:
        return f"## {table.title}\n\n{table.method}\n"
    proxies = dict.fromkeys(proxy for column in table.samples.values() for proxy in column)
    rows = [
        [
            str(proxy),
            *(_cell(metric, column.get(proxy)) for metric, column in table.samples.items()),
        ]
        for proxy in proxies
    ]
    grid = _grid(["Proxy", *(metric.heading for metric in table.samples)], rows)
    rounds = f"Median (min-max) of {table.rounds} rounds." if table.rounds > 1 else "One round."
    return f"## {table.title}\n\n{table.method} {rounds}\n\n{grid}"


def verdict_section(verdicts: Sequence[Verdict]) -> str:
    if not verdicts:
        return "## Targets\n\nNone judged: this run left out qshield or what it is compared with.\n"
    headings = ("Measure", "qshield", "Reference", "Ratio", "Target", "Verdict")
    grid = _grid(headings, map(_verdict_row, verdicts))
    return f"## Targets\n\nThe ratio is the reference divided by qshield's median.\n\n{grid}"


def _verdict_row(verdict: Verdict) -> Sequence[str]:
    target = verdict.target
    return (
        target.subject,
        target.metric.quantity(verdict.measured),
        f"{target.reference_name}: {target.metric.quantity(verdict.reference)}",
        # A resident set need not grow at all under a handful of connections.
        f"{verdict.reference / verdict.measured:.2f}" if verdict.measured > 0 else "",
        f"{target.advantage:.3g} or more",
        "met" if verdict.excess <= 0 else f"**missed**, {verdict.excess:.1%} over",
    )


def _cell(metric: Metric, samples: Sequence[float] | None) -> str:
    if not samples:
        return "not measured"
    median = metric.number(statistics.median(samples))
    if len(samples) == 1:
        return median
    return f"{median} ({metric.number(min(samples))}-{metric.number(max(samples))})"


def _grid(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (headings, ["---"] * len(headings), *rows))
