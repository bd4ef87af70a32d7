"""The run, and its table."""

import json
import os
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from statistics import quantiles

from common import REPOSITORY, BenchmarkError
from common.processes import LOOPBACK, free_ports, output_of, started
from common.setup import build_qshield, install_peers, parser_with_binary

PIN = "12345678"
SECONDS = 5
CONCURRENCY = 64
# Within what every case can do, so that the pings meet the same load.
STEADY_RATE = 100
PING_PAUSE_SECONDS = 0.002
DELAY_MS = 100


class Echo(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        try:
            while data := self.request.recv(4096):
                self.request.sendall(data)
        except ConnectionError:
            pass


def main() -> None:
    parser = parser_with_binary(
        "Compare an ML-DSA-65 key in a file, on kryoptic, and on a slow token."
    )
    binary: Path = parser.parse_args().binary or build_qshield()
    module = install_peers("kryoptic", "softhsm") / "kryoptic/libkryoptic_pkcs11.so"
    with (
        tempfile.TemporaryDirectory() as name,
        socketserver.ThreadingTCPServer((LOOPBACK, 0), Echo, False) as echo,
    ):
        echo.daemon_threads, echo.request_queue_size = True, 1024
        echo.server_bind()
        echo.server_activate()
        threading.Thread(target=echo.serve_forever, daemon=True).start()
        folder = Path(name)
        os.chdir(folder)
        make_token(folder, module)
        on_token, on_slow_token = (
            f"pkcs11:token=hsm;object=web?module-path={path}&pin-source=file:{folder}/pin"
            for path in (module, folder / "slow.so")
        )
        output_of([binary, "ca", "init", "--dir=ca", "--root-algorithm=ML-DSA-65"], quiet=True)
        issue = [str(binary), "ca", "issue", "--dir=ca", "--name=localhost", "--usage=server"]
        output_of([*issue, "--out=file"])
        output_of([*issue, "--out=token", f"--key={on_token}"])

        print(
            f"| Key | Handshakes a second | ÷ file | Ping at {STEADY_RATE} handshakes a second: median | 99th percentile |"
        )
        print("|---|---|---|---|---|")
        rates = []
        for label, chain, key in [
            ("In a file", "file.crt", "file.key"),
            ("On kryoptic", "token.crt", on_token),
            (f"On kryoptic, {DELAY_MS} ms slower", "token.crt", on_slow_token),
        ]:
            rate, pings = measure(
                binary, [f"--cert={chain}", f"--key={key}"], echo.server_address[1]
            )
            rates.append(rate)
            marks = quantiles(pings, n=100)
            print(
                f"| {label} | {rate:,.0f} | {rate / rates[0]:.2f} | {marks[49]:.2f} ms | {marks[98]:.2f} ms |",
                flush=True,
            )
        echo.shutdown()


def make_token(folder: Path, module: Path) -> None:
    (folder / "pin").write_text(PIN)
    (folder / "token.conf").write_text(
        f"[[slots]]\nslot = 1\ndbtype = 'sqlite'\ndbargs = '{folder}/token.sql'\n"
    )
    os.environ.update(
        KRYOPTIC_CONF=str(folder / "token.conf"),
        SLOW_TOKEN_MODULE=str(module),
        SLOW_TOKEN_MS=str(DELAY_MS),
    )
    tool = [
        "env",
        f"LD_LIBRARY_PATH={module.parent}/lib",
        "pkcs11-tool",
        f"--module={module}",
        f"--so-pin={PIN}",
    ]
    output_of([*tool, "--slot-index=0", "--init-token", "--label=hsm"], quiet=True)
    output_of(
        [
            *tool,
            "--token-label=hsm",
            "--login",
            "--login-type=so",
            "--init-pin",
            f"--new-pin={PIN}",
        ],
        quiet=True,
    )
    output_of(
        [
            "cc",
            "-shared",
            "-fPIC",
            "-o",
            "slow.so",
            REPOSITORY / "tests/system/peers/slow_token.c",
            "-ldl",
        ]
    )


def measure(binary: Path, key_flags: list[str], service: int) -> tuple[float, list[float]]:
    """The most handshakes a second, and the times of pings on one connection during a steady load."""
    port, tunnel = free_ports(2)
    common = ["--workers=1", "--access-log=off", "--home=home"]
    serve = [str(binary), "serve", f"--listen={port}", f"--to={service}", *key_flags, *common]
    trust = [f"--to={LOOPBACK}:{port}", "--ca=ca/root.crt", "--server-name=localhost"]
    connect = [str(binary), "connect", f"--listen={tunnel}", *trust, *common]
    bench = [
        str(binary),
        "bench",
        "handshake",
        *trust,
        "--pin=0",
        f"--duration={SECONDS}s",
        "--count=1000000",
        "--format=json",
    ]
    with (
        started(serve, Path("serve.log"), core=1) as server,
        started(connect, Path("connect.log"), core=0) as client,
    ):
        server.wait_until_listening(port)
        client.wait_until_listening(tunnel)
        rate = completed_per_second(output_of([*bench, f"--concurrency={CONCURRENCY}"], quiet=True))
        with socket.create_connection((LOOPBACK, tunnel)) as established:
            ping(established)
            with subprocess.Popen(
                [*bench, f"--rate={STEADY_RATE}"],
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            ) as load:
                timed = []
                while load.poll() is None:
                    timed.append((time.monotonic(), ping(established)))
                    time.sleep(PING_PAUSE_SECONDS)
                completed_per_second(load.communicate()[0])
    # The load begins with X25519, which the policy refuses before anything is signed.
    return rate, [ms for at, ms in timed if at > timed[-1][0] - SECONDS]


def ping(connection: socket.socket) -> float:
    began = time.perf_counter()
    connection.sendall(b"x")
    if connection.recv(1) != b"x":
        raise BenchmarkError("the established connection was closed.")
    return (time.perf_counter() - began) * 1000


def completed_per_second(report: str) -> float:
    hybrid = json.loads(report)["results"][-1]
    if hybrid["failed"]:
        raise BenchmarkError(f"handshakes failed: {hybrid['failures']}")
    return float(hybrid["per_second"])
