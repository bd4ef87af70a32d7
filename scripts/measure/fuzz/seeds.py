"""Sound inputs for each target to start from: from the docs, the tests' files and the binary.

With QSHIELD_TEST_DATA, the public captures, certificates and topologies are added.
"""

import contextlib
import json
import os
import re
import ssl
import subprocess
from collections.abc import Iterator
from pathlib import Path

from common import REPOSITORY

from . import archive_samples, control_samples, samples

STORED = REPOSITORY / "crates/crypto/tests/stored/v1"
INSTALLATION = REPOSITORY / "tests/stored/v1"
# Each target, and where under crates/ its parsers are.
SOURCES = {
    "capture": ["discover/src/passive/**/*.rs"],
    "certificate": ["pki/src/**/*.rs"],
    "conversation": ["discover/src/passive/**/*.rs", "discover/src/hosts/*.rs"],
    "dashboard": ["control/src/sign_in/*.rs", "control/src/dashboard/**/*.rs", "fleet/src/api/*"],
    "kubernetes": ["kubernetes/src/**/*.rs"],
    "library": ["crypto/src/**/*.rs"],
    "message": ["fleet/src/**/*.rs", "proxy/src/**/usage.rs", "qkd/src/*.rs", "tls/src/policy/*"],
    "opening": ["proxy/src/io/postgres.rs", "proxy/src/io/proxy_protocol.rs"],
    "request": ["proxy/src/http/**/*.rs", "proxy/src/io/link_*.rs", "qkd/src/simulator/call.rs"],
    "scan_input": ["discover/src/logs/*.rs", "discover/src/hosts/*.rs", "findings/src/**/*.rs"],
    "scanned_file": ["discover/src/files/**/*.rs"],
    "scenario": ["plan/src/**/*.rs", "base/src/*.rs"],
    "settings": ["proxy/src/config/**/*.rs", "base/src/*.rs", "tls/src/policy/*.rs"],
}
Seeds = Iterator[tuple[str, bytes]]


def fixed() -> Seeds:
    """Those that are the same on every run."""
    yield from ((target, seed) for target, written in samples.WRITTEN.items() for seed in written)
    yield from (("dashboard", seed) for seed in control_samples.dashboard())
    yield from (("kubernetes", seed) for seed in control_samples.kubernetes())
    yield from from_installation()
    yield from from_files()
    yield from from_docs()


def varying(binary: Path, folder: Path) -> Seeds:
    def qshield(arguments: str) -> bytes:
        command = [str(binary), "--home", "home", *arguments.split()]
        return subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout

    qshield("ca init --dir ca --root-algorithm ECDSA-P256 --algorithm ECDSA-P256")
    qshield("ca issue --dir ca --usage both --name a.test,::1 --tenant t --role r --out leaf")
    qshield("ca revoke --dir ca --cert leaf.crt")
    issued = [*folder.glob("leaf.*"), *folder.glob("ca/root.crt"), *folder.glob("ca/crl.pem")]
    yield "certificate", b"".join(file.read_bytes() for file in issued)
    yield from from_keys([*issued, *public("rfc9*/**/*")])
    yield "scan_input", b"scan\n" + qshield("scan files ca --format json")
    for capture in public("captures/*.pcap*"):
        yield "capture", capture.read_bytes()
        yield "scan_input", b"scan\n" + qshield(f"scan capture {capture} --format json")
    yield from (("library", b"age\n" + file.read_bytes()) for file in public("age/*"))
    yield from (("certificate", file.read_bytes()) for file in public("pqc-certificates/**/*.der"))
    yield from from_openssl()


def public(pattern: str) -> list[Path]:
    folder = os.environ.get("QSHIELD_TEST_DATA")
    return (
        [file for file in Path(folder).resolve().glob(pattern) if file.is_file()] if folder else []
    )


def from_keys(files: list[Path]) -> Seeds:
    for content in map(Path.read_bytes, files):
        yield "certificate", content
        yield "library", b"key\n" + content
        yield "scanned_file", b"a\n" + content


def from_installation() -> Seeds:
    def read(name: str) -> bytes:
        return (INSTALLATION / name).read_bytes()

    authority = "fleet/control/keys/node-ca-ecdsa-p256"
    yield from from_keys([*INSTALLATION.glob(f"{authority}.*"), INSTALLATION / "ca/root.crl"])
    yield "certificate", ssl.PEM_cert_to_DER_cert(read(f"{authority}.crt").decode())
    yield "settings", b"token-keys\n%s\n--\n%s" % (read("token.keys"), read("token").strip())
    for archive in archive_samples.archives(read(f"{authority}.key")):
        yield "scanned_file", b"a\n" + archive
    for scan in INSTALLATION.glob("scans/*.json"):
        yield "scan_input", b"scan\n" + scan.read_bytes()
    revision = json.loads(read("fleet/sqlite/last-revision.json"))["signed"]["body"]
    policy = json.loads(revision)["rules"]["fleet"]
    yield "dashboard", control_samples.joined("body", {"policy": policy})
    yield from samples.messages(policy)


def from_files() -> Seeds:
    yield from from_keys([*STORED.glob("x-wing.*"), *STORED.glob("composite.*")])
    yield from from_keys([STORED / "jwks.json"])
    kinds = {"*.ring": "ring", "sealed/*": "envelope", "signatures/*": "envelope", "*.jwt": "jwt"}
    for pattern, kind in (kinds | {"*.age": "age"}).items():
        yield from (
            ("library", f"{kind}\n".encode() + f.read_bytes()) for f in STORED.glob(pattern)
        )
    captures = REPOSITORY.glob("tests/operator/scan/captures/*")
    yield from (("capture", file.read_bytes()) for file in captures)

    plan = [
        (REPOSITORY / "examples/plan" / name).read_bytes()
        for name in ("offices.toml", "demands.csv")
    ]
    yield "scenario", b"\n--\n".join(plan)
    calibration = (REPOSITORY / "crates/plan/src/model/built_in.toml").read_bytes()
    for topology in samples.TOPOLOGIES:
        yield "scenario", b"\n--\n".join([samples.SCENARIO, b"", topology, calibration])


def from_docs() -> Seeds:
    pages = "".join(page.read_text() for page in REPOSITORY.glob("docs/**/*.md"))
    files = re.findall(r"```toml\n(.*?)```", pages, re.DOTALL)
    for text in files + [file.read_text() for file in REPOSITORY.glob("examples/**/*.toml")]:
        for kind in ["rules"] if "[[rule]]" in text else ["gateway", "policy", "sites"]:
            yield "settings", f"{kind}\n{text}".encode()
    for line in re.findall(r'{"schema":1,"event".*?}', pages, re.DOTALL):
        yield "scan_input", b"log\n" + line.replace("\n", "").encode()


def from_openssl() -> Seeds:
    """Python's TLS hellos, of each version."""
    for version in (ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3):
        context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
        context.maximum_version = version
        context.set_alpn_protocols(["h2"])
        with contextlib.suppress(ssl.SSLWantReadError):
            context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname="a.test").do_handshake()
        hello = sent.read()
        yield "opening", hello
        yield "conversation", b"tcp 443\n" + hello + b"\n--\n" + samples.SERVER_HELLO
        crypto_frame = b"\x06\x00" + (0x4000 + len(hello) - 5).to_bytes(2) + hello[5:]
        yield "conversation", b"quic \n\x02\0\0\0\0" + crypto_frame
