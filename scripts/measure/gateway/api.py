"""The requests that the HTTP loads send, and the checks on a proxy before it is measured."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from common import BenchmarkError
from common.processes import output_of
from gateway.credentials import TENANT
from gateway.rig import Rig

IN_FLIGHT = 32
PATH = f"/v1/{TENANT}/jobs/7f3a9c2e"
BODY = json.dumps(
    {
        "id": "7f3a9c2e",
        "tenant": TENANT,
        "state": "running",
        "queue": "standard",
        "submitted": "2026-01-15T09:30:00Z",
        "started": "2026-01-15T09:30:04Z",
        "progress": {"done": 640, "total": 1024},
        "links": {"self": PATH, "result": f"{PATH}/result"},
    }
)
POST_PATH = f"/v1/{TENANT}/jobs"
POST_BODY = json.dumps({"queue": "standard", "shots": 1024, "circuit": "h 0; cx 0 1; " * 75})


def headers(token: str | None) -> list[str]:
    return [
        "user-agent: qshield-bench/1.0",
        "accept: application/json",
        "accept-encoding: gzip, deflate",
        "accept-language: en-US,en;q=0.9",
        *([f"authorization: Bearer {token}"] if token else []),
    ]


def expect_answer(rig: Rig, version: str, token: str) -> None:
    status, body = _get(rig, version, token)
    if (status, body) != (200, BODY):
        raise BenchmarkError(f"a request with a good token got {status} with this body: {body}")


def expect_refusals(rig: Rig, version: str, token: str) -> None:
    """Proves that the token check is on."""
    # This falls in the seal, so the token still parses and only the MAC can refuse it.
    at = len(token) - 10
    altered = token[:at] + ("B" if token[at] == "A" else "A") + token[at + 1 :]
    for what, offered in (("no token", None), ("an altered token", altered)):
        status, _ = _get(rig, version, offered)
        if status != 401:
            raise BenchmarkError(
                f"a request with {what} got {status}, not 401, so the token check may be off."
            )


@contextmanager
def keeping_connections(rig: Rig) -> Iterator[None]:
    """Fails if the proxy closes a connection, to a client or the backend, during the block."""
    before = rig.proxy.sockets()
    yield
    if closed := before - rig.proxy.sockets():
        raise BenchmarkError(
            f"the proxy closed {len(closed)} kept connections during a sample. "
            "If that took a minute or more, lower --requests or --http2-ms."
        )


def _get(rig: Rig, version: str, token: str | None) -> tuple[int, str]:
    handshake = rig.service.handshake
    output = output_of([
        rig.toolkit.curl, "--disable", "--silent", "--show-error", "--noproxy", "*", "--ipv4",
        f"--http{version}", "--cacert", handshake.certificate.root(rig.toolkit.scratch),
        "--curves", handshake.group, "--tls13-ciphers", rig.suite,
        *(word for header in headers(token) for word in ("--header", header)),
        "--write-out", r"\n%{http_version} %{http_code}",
        f"https://localhost:{rig.service.port}{PATH}",
    ])  # fmt: skip
    body, _, summary = output.rpartition("\n")
    spoken, status = summary.split()
    if spoken != version:
        raise BenchmarkError(f"the proxy spoke HTTP/{spoken}, not HTTP/{version}.")
    return int(status), body
