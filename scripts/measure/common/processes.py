"""Starts, observes and stops the programs of a run."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from common import BenchmarkError

Command = Sequence[str | int | Path]

LOOPBACK = "127.0.0.1"
START_SECONDS = 20
STOP_SECONDS = 5
LOG_LINES_SHOWN = 15


@dataclass(frozen=True)
class Process:
    """A program in a session of its own, together with every process it forks."""

    popen: subprocess.Popen[bytes]
    log: Path

    def cpu_seconds(self) -> float:
        """User and system time of all threads, living or ended, from the scheduler's clock."""
        # Linux's encoding of clock_getcpuclockid(3), which Python lacks.
        return sum(time.clock_gettime_ns(~pid << 3 | 2) for pid in self._pids()) / 1e9

    def resident_kib(self) -> int:
        # /proc/PID/status is approximate; smaps_rollup walks the page tables.
        rollups = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in self._pids())
        return sum(map(int, re.findall(r"^Rss:\s+(\d+) kB", rollups, re.MULTILINE)))

    def sockets(self) -> set[str]:
        """A name for each open socket, which a later socket does not get again."""
        targets = set()
        for pid in self._pids():
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(FileNotFoundError):
                    targets.add(str(descriptor.readlink()))
        return {target for target in targets if target.startswith("socket:")}

    def wait_until_listening(self, port: int, address: str = LOOPBACK) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self.popen.poll() is None and time.monotonic() < deadline:
            with suppress(ConnectionError), socket.create_connection((address, port), 1):
                return
            time.sleep(0.005)
        raise BenchmarkError(f"{self.log.stem} did not start to listen on port {port}.")

    def describe(self) -> str:
        """Its state and last words, for an error message."""
        status = self.popen.poll()
        state = "was running" if status is None else f"exited with status {status}"
        lines = self.log.read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:]
        return "\n  ".join([f"{self.log.stem} {state}", *lines])

    def _pids(self) -> list[int]:
        if self.popen.poll() is not None:
            raise BenchmarkError("a program ended while it was being measured.")
        members = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(ProcessLookupError):
                if os.getsid(pid) == self.popen.pid:
                    members.append(pid)
        return members


@contextmanager
def started(
    command: Command,
    log: Path,
    *,
    core: int | None,
    environment: Mapping[str, str] | None = None,
    interactive: bool = False,
    pass_fds: Sequence[int] = (),
) -> Iterator[Process]:
    """Runs a program until the block ends, on one core or on any. Interactive ones get pipes."""
    pinned = [] if core is None else ["taskset", "--cpu-list", str(core)]
    with (
        log.open("wb") as log_file,
        subprocess.Popen(
            [*pinned, *map(str, command)],
            stdin=subprocess.PIPE if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE if interactive else log_file,
            stderr=log_file,
            bufsize=0,
            pass_fds=pass_fds,
            env={**os.environ, **(environment or {})},
            start_new_session=True,
        ) as popen,
    ):
        try:
            yield Process(popen, log)
        finally:
            _stop(popen)


def _stop(popen: subprocess.Popen[bytes]) -> None:
    try:
        popen.terminate()
        with suppress(subprocess.TimeoutExpired):
            popen.wait(STOP_SECONDS)
    finally:
        # Also reaches the worker of a master that crashed.
        with suppress(ProcessLookupError):
            os.killpg(popen.pid, signal.SIGKILL)


def output_of(
    command: Command, *, timeout: float = 60, cwd: Path | None = None, quiet: bool = False
) -> str:
    """Runs a command to its end. Its standard error goes to ours; if quiet, only on failure."""
    words = list(map(str, command))
    stderr = subprocess.PIPE if quiet else None
    try:
        return subprocess.check_output(
            words, text=True, timeout=timeout, cwd=cwd, stderr=stderr
        ).strip()
    except OSError as error:
        raise BenchmarkError(
            f"cannot run {words[0]}: {error.strerror}. Install it and run this again."
        ) from error
    except subprocess.TimeoutExpired as error:
        raise BenchmarkError(f"`{shlex.join(words)}` took over {timeout} s.") from error
    except subprocess.CalledProcessError as error:
        sys.stderr.write(error.stderr or "")
        raise BenchmarkError(f"`{shlex.join(words)}` failed; its message is above.") from error


def wait_until(holds: Callable[[], bool], what: str, seconds: float = START_SECONDS) -> None:
    deadline = time.monotonic() + seconds
    while not holds():
        if time.monotonic() > deadline:
            raise BenchmarkError(f"gave up waiting for {what}.")
        time.sleep(0.01)


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [bound.getsockname()[1] for bound in sockets]
