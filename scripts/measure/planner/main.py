"""The command line, and the table of predictions beside measurements."""

import tempfile
from pathlib import Path
from statistics import median

from common.setup import build_qshield, parser_with_binary

from . import accuracy, speed
from .model import Qshield


def main() -> None:
    parser = parser_with_binary("Check the predictions and speed of the planner.")
    parser.add_argument("--only", choices=["accuracy", "speed"], help="accuracy needs root")
    parser.add_argument("--germany50", type=Path, help="TopoHub's data/sndlib/germany50.json")
    arguments = parser.parse_args()
    binary: Path = arguments.binary or build_qshield()
    with tempfile.TemporaryDirectory() as folder:
        qshield = Qshield(binary, Path(folder))
        if arguments.only != "speed":
            print_accuracy(qshield)
        if arguments.only != "accuracy":
            speed.print_table(qshield, arguments.germany50)


def print_accuracy(qshield: Qshield) -> None:
    errors = []
    for title, rows in (
        ("Connections a second, bound by CPU", accuracy.on_cpus(qshield)),
        ("Connections a second, bound by bandwidth", accuracy.on_buckets(qshield)),
        ("Milliseconds to the first byte", accuracy.on_paths(qshield)),
    ):
        print(f"| {title} | Suite | Predicted | Measured | Error |\n|---|---|---|---|---|")
        own = []
        for row in rows:
            own.append(abs(row.error))
            figures = " | ".join(f"{x:,.{int(x < 100)}f}" for x in (row.predicted, row.measured))
            print(f"| {row.case} | {row.suite} | {figures} | {row.error:+.0%} |", flush=True)
        print(f"\nMedian error: {median(own):.1%}\n")
        errors += own
    verdict = "met" if median(errors) <= 0.08 else "MISSED"
    print(f"Median error of all {len(errors)} cases: {median(errors):.1%}, against 8%: {verdict}\n")
    counts = list(accuracy.round_trips(qshield))
    misses = [row for row in counts if row.error]
    print(f"Round trips at other segment sizes: {len(counts) - len(misses)} of {len(counts)} exact")
    for row in misses:
        print(f"- {row.case}, {row.suite}: predicted {row.predicted}, measured {row.measured}")
