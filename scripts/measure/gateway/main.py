"""Runs the benchmark from start to finish."""

import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from common import BenchmarkError
from common.setup import build_qshield
from gateway import report
from gateway.http_proxies import HTTP_PROXIES
from gateway.measurements import MEASUREMENTS
from gateway.options import Options, parse_options
from gateway.proxies import QSHIELD
from gateway.rig import max_connections
from gateway.targets import verdicts
from gateway.toolkit import allow_connections, prepare


def main() -> None:
    options = parse_options(list(MEASUREMENTS))
    with (
        nullcontext(options.keep)
        if options.keep
        else tempfile.TemporaryDirectory(prefix="measure-gateway-")
    ) as scratch:
        _compare(options, Path(scratch))


def _compare(options: Options, scratch: Path) -> None:
    if options.only == "requests":
        if QSHIELD not in options.proxies:
            raise BenchmarkError("the requests' tokens come from qshield. Add it to --proxies.")
        options = replace(options, proxies=tuple(p for p in options.proxies if p in HTTP_PROXIES))
    scratch.mkdir(parents=True, exist_ok=True)
    allow_connections(max_connections(options))
    qshield = (options.binary or build_qshield()) if QSHIELD in options.proxies else None
    peers = [proxy.name for proxy in options.proxies if proxy != QSHIELD]
    toolkit = prepare(scratch, peers, qshield)

    print(report.setup_section(toolkit, options), flush=True)
    medians = {}
    for name, measure in MEASUREMENTS.items():
        if options.only in (None, name):
            table = measure(toolkit, options)
            print(report.table_section(table), flush=True)
            medians.update(table.medians())
    print(report.verdict_section(list(verdicts(medians))), end="")
