"""HTTP/2 requests from h2load. It cannot pause, so a sample is a window within its run."""

import re
import time
from pathlib import Path

from common import BenchmarkError
from common.processes import LOOPBACK, START_SECONDS, Command, Process, output_of, started
from gateway import api
from gateway.rig import LOAD_SECONDS, Rig

H2LOAD = "h2load"
CONNECTIONS = 4
WARM_UP_SECONDS = 0.2
# Keeps the end of h2load's run out of the window, even on a busy machine.
SPARE_SECONDS = 0.25


def version() -> str:
    return output_of([H2LOAD, "--version"]).replace("nghttp2/", "")


def seconds_per_request(rig: Rig, token: str, window_seconds: float) -> float:
    """The proxy's CPU time in the window, over the requests that h2load logs as ending in it."""
    request_log = rig.service.folder / "h2load-requests.tsv"
    request_log.unlink(missing_ok=True)  # h2load appends
    with started(
        _command(rig, token, WARM_UP_SECONDS + window_seconds + SPARE_SECONDS, request_log),
        rig.service.folder / "h2load.log",
        core=rig.toolkit.load_core,
        environment=rig.toolkit.openssl_environment,
    ) as h2load:
        _wait_for_handshake(h2load)
        time.sleep(WARM_UP_SECONDS)
        with api.keeping_connections(rig):
            cpu_before, opened = rig.proxy.cpu_seconds(), time.time()
            time.sleep(window_seconds)
            cpu_after, closed = rig.proxy.cpu_seconds(), time.time()
        h2load.popen.wait(LOAD_SECONDS)
        _check_summary(h2load, rig.suite)

    endings = _endings(request_log)
    in_window = sum(opened <= ending < closed for ending in endings)
    if not in_window or min(endings) >= opened or max(endings) < closed:
        raise BenchmarkError(
            "h2load was not busy from before the sample until after it. Run this on a quieter "
            "machine, or raise --http2-ms."
        )
    return (cpu_after - cpu_before) / in_window


def _command(rig: Rig, token: str, seconds: float, request_log: Path) -> Command:
    # Offering one group and one suite leaves the proxy no choice.
    return [
        H2LOAD,
        "--npn-list=h2",
        f"--groups={rig.service.handshake.group}",
        f"--tls13-ciphers={rig.suite}",
        f"--clients={CONNECTIONS}",
        f"--max-concurrent-streams={api.IN_FLIGHT // CONNECTIONS}",
        f"--duration={round(seconds * 1000)}ms",
        f"--log-file={request_log}",
        *(f"--header={header}" for header in api.headers(token)),
        f"--connect-to={LOOPBACK}:{rig.service.port}",
        f"https://localhost:{rig.service.port}{api.PATH}",
    ]


def _wait_for_handshake(h2load: Process) -> None:
    deadline = time.monotonic() + START_SECONDS
    while "Application protocol: h2" not in h2load.log.read_text():
        if h2load.popen.poll() is not None or time.monotonic() > deadline:
            raise BenchmarkError(f"h2load got no HTTP/2 connection.\n{h2load.describe()}")
        time.sleep(0.005)


def _check_summary(h2load: Process, suite: str) -> None:
    summary = h2load.log.read_text()
    counts = re.search(
        r"(\d+) succeeded, 0 failed, 0 errored, 0 timeout.*\((\d+)\) data", summary, re.DOTALL
    )
    if h2load.popen.returncode != 0 or not counts:
        raise BenchmarkError(f"some of h2load's requests failed.\n{h2load.describe()}")
    if f"TLS Protocol: TLSv1.3\nCipher: {suite}\n" not in summary:
        raise BenchmarkError(f"h2load did not get TLS 1.3 with {suite}.\n{h2load.describe()}")
    # h2load discards bodies and only counts their bytes, with those of the requests it cuts off.
    answers, body_bytes = map(int, counts.groups())
    if not 0 <= body_bytes - answers * len(api.BODY) <= api.IN_FLIGHT * len(api.BODY):
        raise BenchmarkError(
            f"{answers} answers held {body_bytes} bytes, not {len(api.BODY)} each."
        )


def _endings(request_log: Path) -> list[float]:
    """When each request ended, on the wall clock. Each must have got 200."""
    endings = []
    for line in request_log.read_text().splitlines():
        start_us, status, duration_us = map(int, line.split()[:3])
        if status != 200:
            raise BenchmarkError(f"an HTTP/2 request got {status}, not 200.")
        endings.append((start_us + duration_us) / 1e6)
    return endings
