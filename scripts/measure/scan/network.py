"""The measurements, each checked for the right answer and printed against its target."""

import json
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

from common.setup import build_qshield, install_peers, parser_with_binary
from common.timing import Command, Cost, gateway, measure, repeated, verdict

from .traffic import Turn, encrypted_body, record_handshake, web_page, write_capture

ENDPOINTS = 1000
CONNECTIONS = 27_000
TSHARK_FIELDS = [
    "tls.handshake.type",
    "tls.handshake.extensions_key_share_group",
    "ip.src",
    "tcp.srcport",
    "ip.dst",
    "tcp.dstport",
    "tls.handshake.extensions.supported_version",
    "tls.handshake.ciphersuite",
    "tls.handshake.extensions_server_name",
    "http.host",
]


def main() -> None:
    parser = parser_with_binary("Time `qshield scan` beside tshark and OpenSSL.")
    binary: Path = parser.parse_args().binary or build_qshield()
    peers = install_peers("openssl", "tshark")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        qshield: Command = [binary, "--home", folder]
        compare_probes(qshield, folder, peers / "bin/openssl")
        compare_captures(qshield, folder)


def compare_captures(qshield: Command, folder: Path) -> None:
    hybrid, classical = (record_handshake(qshield, folder, g) for g in ("X25519MLKEM768", "X25519"))
    body, capture = encrypted_body(24_000), folder / "capture.pcap"
    mix = [*[hybrid + body] * 2, *[classical + body] * 2, web_page(30_000)]

    def scan(kinds: list[list[Turn]], count: int, closes: bool) -> tuple[Cost, Counter[str]]:
        write_capture(capture, islice(cycle(kinds), count), closes)
        command: Command = [*qshield, "scan", "capture", capture, "--format", "json"]
        cost = repeated(command, folder / "out")
        found = Counter[str]()
        for finding in json.loads((folder / "out").read_text())["findings"]:
            found[finding["status"]] += finding["connections"]
        assert found.total() == count, found
        size = capture.stat().st_size / 1e9
        print(
            f"  {count} connections, {size:.2f} GB: {cost.seconds:.2f} s, {cost.peak_mib:.0f} MiB"
        )
        return cost, found

    print("Captures of TLS and HTTP")
    (small, _), (large, found) = (scan(mix, n, True) for n in (CONNECTIONS // 10, CONNECTIONS))
    wanted = "tls.handshake.type == 1 || tls.handshake.type == 2 || http.request"
    fields = [part for field in TSHARK_FIELDS for part in ("-e", field)]
    tshark = measure(
        ["tshark", "-n", "-r", capture, "-Y", wanted, "-Tfields", *fields], folder / "out"
    )
    seen = Counter(
        tuple(line.split("\t")[:2]) for line in (folder / "out").read_text().splitlines()
    )
    theirs = {
        "quantum-safe": seen["2", "4588"],
        "classical": seen["2", "29"],
        "cleartext": seen["", ""],
    }
    assert theirs == found, (theirs, found)
    ratio = tshark.seconds / large.seconds
    print(f"  tshark on the larger: {tshark.seconds:.1f} s, {tshark.peak_mib:.0f} MiB")
    verdict(f"{ratio:.1f} times as fast, against 10", ratio >= 10)

    print("Captures of short HTTP connections that never close")
    (few, _), (many, _) = (scan([web_page(100)], n, False) for n in (100_000, 1_000_000))
    verdict("under 200 MiB", max(large.peak_mib, many.peak_mib) < 200)
    for growth in (large.seconds / small.seconds, many.seconds / few.seconds):
        verdict(
            f"ten times the connections take {growth:.1f} times as long, against 12", growth <= 12
        )


def compare_probes(qshield: Command, folder: Path, openssl: Path) -> None:
    print(f"{ENDPOINTS} TLS endpoints on loopback")
    listener = "[[serve]]\nlisten = 0\npolicy = 'compatible'\n"
    (folder / "servers.toml").write_text("access_log = 'off'\n" + listener * ENDPOINTS)
    with gateway([*qshield, "run", folder / "servers.toml"], ENDPOINTS) as addresses:
        (folder / "targets").write_text("\n".join(addresses))
        command: Command = [
            *qshield,
            "scan",
            "hosts",
            "--targets",
            folder / "targets",
            "--format=json",
        ]
        seconds = repeated(command, folder / "out").seconds
        findings = json.loads((folder / "out").read_text())["findings"]
        judged = [
            one["status"] == "quantum-safe" and one["supported"]["complete"] for one in findings
        ]
        assert sum(judged) == ENDPOINTS

        def shake_hands(address: str) -> None:
            client: Command = [openssl, "s_client", "-brief", "-connect", address]
            subprocess.run(client, input=b"", capture_output=True, check=True)

        start = time.perf_counter()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(shake_hands, addresses))
        peer = time.perf_counter() - start
    print(f"  one handshake each by OpenSSL's s_client: {peer:.1f} s")
    verdict(f"a whole survey of each: {seconds:.1f} s, against 10", seconds < 10)
