"""Fills a control plane with findings, and then reads them back with each command."""

import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from common import BenchmarkError
from common.processes import free_ports, output_of, started
from common.setup import build_qshield, parser_with_binary

# How many findings, and the bytes of text in each.
CASES = [(10_000, 500), (200_000, 500), (10_000, 30_000)]
SCAN_BYTES = 10 << 20
ROUNDS = 3


def main() -> None:
    binary: Path = parser_with_binary(__doc__).parse_args().binary or build_qshield()
    print(
        "| Findings | The counts | The worst 10,000, as JSON | Peak of the control plane, and of the command |"
    )
    print("|---|---|---|---|")
    for count, size in CASES:
        with tempfile.TemporaryDirectory() as folder:
            measure([str(binary), "--home", folder], Path(folder), count, size)


def measure(qshield: list[str], folder: Path, count: int, size: int) -> None:
    (port,), core = free_ports(1), min(os.sched_getaffinity(0))
    with started(
        [*qshield, "control", "serve", "--listen", port], folder / "log", core=core
    ) as plane:
        plane.wait_until_listening(port)
        step = SCAN_BYTES // size
        for first in range(0, count, step):
            findings = [finding(number, size) for number in range(first, min(count, first + step))]
            (scan := folder / "scan.json").write_text(
                json.dumps({"schema": 1, "findings": findings})
            )
            output_of(
                [*qshield, "report", scan, "--send", "--format=json"], timeout=600, quiet=True
            )
        listing = [*qshield, "control", "inventory"]
        if f" {count} " not in output_of(listing):
            raise BenchmarkError("not every finding was stored.")
        counts = [run(listing) for _ in range(ROUNDS)]
        lists = [run([*listing, "--format=json"]) for _ in range(ROUNDS)]
        peak = peak_mib(plane.popen.pid)
    times = [f"{median(seconds for seconds, _ in runs):.2f} s" for runs in (counts, lists)]
    own = max(mib for _, mib in lists)
    print(
        f"| {count:,} of {size / 1000:g} kB | {' | '.join(times)} | {peak:.0f} and {own:.0f} MiB |"
    )


def finding(number: int, size: int) -> dict[str, object]:
    server = "10.{}.{}.{}:80".format(*number.to_bytes(3))
    return {"server": server, "risk": "critical", "risk_reasons": ["x" * size]}


def run(command: list[str]) -> tuple[float, float]:
    """Seconds, and peak MiB. The peak is polled, since wait4 would count this process's own before exec."""
    began, peak = time.monotonic(), 0.0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, peak_mib(process.pid))
            time.sleep(0.002)
    if process.returncode:
        raise BenchmarkError("`control inventory` failed.")
    return time.monotonic() - began, peak


def peak_mib(pid: int) -> float:
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1024 if found else 0
