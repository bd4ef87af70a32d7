"""Checks the static binary in a root folder with no C library: name lookups, CAs and PKCS#11.

It needs root. The root folder has no network beyond itself.
"""

import argparse
import asyncio
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import ProxyHandler, build_opener

from common import REPOSITORY, BenchmarkError
from common.processes import LOOPBACK, output_of, started
from common.setup import BUILD_SECONDS
from upstreams.peers import Dns

FILES = {
    # It names only modules that a static program must not load.
    "etc/nsswitch.conf": "hosts: mdns4_minimal [NOTFOUND=return] resolve\n",
    "etc/resolv.conf": f"nameserver {LOOPBACK}\n",
    # DNS would give 127.0.0.1.
    "etc/hosts": "127.0.0.2 in-hosts.test\n",
}
SERVERS = {"in-dns.test": LOOPBACK, "in-hosts.test": "127.0.0.2"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--archive", type=Path, help="the .tar.gz to check [default: build it]")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    script = REPOSITORY / "scripts/packaging/build-static"
    archive = options.archive or REPOSITORY / output_of([script], timeout=BUILD_SECONDS)
    if not options.inside:
        again = [sys.executable, str(REPOSITORY / "scripts/measure/run"), "static", "--inside"]
        os.execvp("unshare", ["unshare", "--net", *again, f"--archive={archive}"])
    output_of(["ip", "link", "set", "lo", "up"])
    with TemporaryDirectory() as root, tarfile.open(archive) as files:
        [binary] = (one for one in files if one.name.endswith("/qshield"))
        binary.name = "qshield"
        files.extract(binary, root)
        asyncio.run(check_with_dns(Path(root)))


async def check_with_dns(root: Path) -> None:
    await asyncio.get_running_loop().create_datagram_endpoint(Dns, local_addr=(LOOPBACK, 53))
    await asyncio.to_thread(check, root)


def check(root: Path) -> None:
    def qshield(arguments: str) -> list[str]:
        clean = ["env", "-i", "QSHIELD_HOME=/home", shutil.which("chroot") or "chroot"]
        return [*clean, str(root), "/qshield", *arguments.split()]

    (root / "etc/ssl/certs").mkdir(parents=True)
    for name, text in FILES.items():
        (root / name).write_text(text)
    output_of(qshield("ca init --dir ca --root-algorithm ML-DSA-65"))
    shutil.copy(root / "ca/root.crt", root / "etc/ssl/certs/ca-certificates.crt")

    for port, (name, address) in enumerate(SERVERS.items(), 8000):
        output_of(qshield(f"ca issue --dir ca --name {name} --usage server --out {port}"))
        serve = qshield(f"serve --listen {address}:1{port} --cert {port}.crt --key {port}.key")
        connect = qshield(f"connect --listen {port} --to {name}:1{port} --system-roots")
        with started(serve, root / "serve.log", core=None) as server:
            server.wait_until_listening(10000 + port, address)
            with started(connect, root / "connect.log", core=None) as client:
                client.wait_until_listening(port)
                page = build_opener(ProxyHandler({})).open(f"http://{LOOPBACK}:{port}", timeout=60)
                if b"MLKEM" not in page.read():
                    raise BenchmarkError(client.describe())
        print(f"{name} was found, and verified by the system's CAs")

    refusal = subprocess.run(
        qshield("scan files --pkcs11 /qshield"), capture_output=True, text=True, check=False
    )
    if refusal.returncode != 1 or "statically linked" not in refusal.stderr:
        raise BenchmarkError(f"PKCS#11 wasn't refused: {refusal}")
    print(refusal.stderr, end="")
