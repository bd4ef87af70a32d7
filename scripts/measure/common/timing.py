"""Times commands, and prints results against their targets."""

import os
import subprocess
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mib: float


def measure(command: Command, output: Path) -> Cost:
    """Runs a command that must succeed, with its standard output going to a file."""
    with output.open("wb") as file:
        start = time.perf_counter()
        child = subprocess.Popen(command, stdout=file, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    return Cost(time.perf_counter() - start, usage.ru_maxrss / 1024)


def typical(costs: Iterable[Cost]) -> Cost:
    """The median time, and the highest peak of memory."""
    runs = list(costs)
    return Cost(median(run.seconds for run in runs), max(run.peak_mib for run in runs))


def repeated(command: Command, output: Path, rounds: int = 3) -> Cost:
    return typical(measure(command, output) for _ in range(rounds))


def verdict(what: str, is_met: bool) -> None:
    print(f"  {what}: {'met' if is_met else 'MISSED'}", flush=True)


@contextmanager
def gateway(command: Command, listeners: int = 1) -> Iterator[list[str]]:
    """Starts a qshield that listens, and gives its addresses."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        assert child.stderr
        try:
            lines = (line for line in child.stderr if "listening on " in line)
            yield [next(lines).split("listening on ")[1].split()[0] for _ in range(listeners)]
        finally:
            child.kill()
