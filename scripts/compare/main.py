"""Runs the benchmark from start to finish."""

import signal
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from compare import BenchmarkError, report
from compare.http_proxies import HTTP_PROXIES
from compare.measurements import MEASUREMENTS
from compare.options import Options, parse_options
from compare.proxies import QSHIELD
from compare.rig import max_connections
from compare.targets import verdicts
from compare.toolkit import allow_connections, build_qshield, prepare


def main() -> None:
    options = parse_options(list(MEASUREMENTS))
    # Exiting by exception unwinds the blocks that stop what was started.
    for stop_signal in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop_signal, lambda number, _frame: sys.exit(128 + number))
    try:
        with (
            nullcontext(options.keep)
            if options.keep
            else tempfile.TemporaryDirectory(prefix="compare-peers-")
        ) as scratch:
            _compare(options, Path(scratch))
    except (BenchmarkError, OSError) as error:
        sys.exit(f"compare-peers: {error}")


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
