"""The clients. Each keeps its default TLS settings, and is only told which roots to trust."""

import hashlib
import os
import re
import shlex
import sqlite3
import ssl
import subprocess
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from common.processes import LOOPBACK

SOURCES = Path(__file__).parent
URL = "https://localhost:$PORT/"
# Each is a shell command, with $PORT and $ROOTS set.
CURL = f'--disable --silent --cacert "$ROOTS" {URL}'
OPENSSL = """s_client -quiet -verify_return_error -verify_hostname localhost -CAfile "$ROOTS" \
    localhost:$PORT <<< $'GET / HTTP/1.0\\r\\n\\r'"""
NODE = f"-e 'fetch(process.argv[1]).then(r => r.text()).then(console.log)' {URL}"
PYTHON = f"-c 'import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read())' {URL}"
JAVA = f'"$SOURCES/Get.java" {URL} "$ROOTS"'
GO = f'run "$SOURCES/get.go" {URL}'
PSQL = """--no-psqlrc "host=localhost port=$PORT sslmode=verify-full sslrootcert=$ROOTS" \
    --command "select 'Key ' || 'exchange'" """
CHROMIUM = f"""--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --dump-dom \
    --no-proxy-server --disable-background-networking --disable-component-update \
    --user-data-dir=profile '--host-resolver-rules=MAP localhost {LOOPBACK}, MAP * ~NOTFOUND' {URL}"""
PASSWORD = "trial"


@dataclass(frozen=True)
class Client:
    name: str
    program: Path
    arguments: str
    version_flag: str = "--version"

    def version(self) -> str:
        text = subprocess.check_output([self.program, self.version_flag], text=True)
        return str(re.findall(r"\d+\.[\d.]+", text)[0])

    def connects(self, port: int, roots: Path, folder: Path) -> bool:
        """Whether it gets the gateway's page, or for psql the answer to a query."""
        environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "SOURCES": str(SOURCES)}
        environment |= dict.fromkeys(["ROOTS", "SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"], str(roots))
        environment |= {"PORT": str(port), "PGUSER": "postgres", "PGPASSWORD": PASSWORD}
        command = ["bash", "-c", f"exec {shlex.quote(str(self.program))} {self.arguments}"]
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, timeout=600, check=False
        )
        return b"Key exchange" in done.stdout


def all_clients(peers: Path) -> Iterator[Client]:
    """The system's build of each, and then a recent one."""
    yield Client("Chromium", Path("/usr/bin/chromium"), CHROMIUM)
    for name, program, newer, arguments, version_flag in (
        ("curl", "curl", "bin", CURL, "--version"),
        ("OpenSSL", "openssl", "bin", OPENSSL, "version"),
        ("Python", "python3", "python-3.13/bin", PYTHON, "--version"),
        ("Node", "node", "clients/bin", NODE, "--version"),
        ("Go", "go", "clients/bin", GO, "version"),
        ("Java", "java", "clients/bin", JAVA, "--version"),
        ("psql", "psql", "clients/bin", PSQL, "--version"),
    ):
        for folder in (Path("/usr/bin"), peers / newer):
            yield Client(name, folder / program, arguments, version_flag)


def trust_in_chromium(folder: Path, roots: Path) -> None:
    """Stores roots as chrome://certificate-manager does. The profile must have made a visit."""
    trusted = bytes([0x0A, 2, 0x08, 3])
    with closing(sqlite3.connect(folder / "profile/Default/ServerCertificate")) as store, store:
        for pem in re.findall(r"-----BEGIN.*?END CERTIFICATE-----", roots.read_text(), re.DOTALL):
            der = ssl.PEM_cert_to_DER_cert(pem)
            row = (hashlib.sha256(der).hexdigest(), der, trusted)
            store.execute("INSERT OR IGNORE INTO certificates VALUES (?, ?, ?)", row)
