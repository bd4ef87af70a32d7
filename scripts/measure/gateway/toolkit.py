"""Installs and builds what a run needs."""

import os
import resource
from collections.abc import Iterable
from pathlib import Path

from common import BenchmarkError
from common.processes import output_of
from common.setup import install_peers
from gateway.handshakes import CERTIFICATES

SOURCES = Path(__file__).resolve().parent

# Neither nginx's nor HAProxy's own settings stop OpenSSL sending TLS 1.3 tickets.
OPENSSL_CONFIG = """\
openssl_conf = init
[init]
ssl_conf = ssl
[ssl]
system_default = defaults
[defaults]
NumTickets = 0
"""


class Toolkit:
    def __init__(self, peers: Path, scratch: Path, qshield: Path | None) -> None:
        self.peers, self.scratch, self.qshield = peers, scratch, qshield
        cores = os.sched_getaffinity(0)
        self.proxy_core, self.load_core = max(cores), min(cores)
        self.openssl = peers / "bin/openssl"
        self.curl = peers / "bin/curl"
        self.client = scratch / "client"
        self.plain_client = scratch / "plain_client"
        self.backend = scratch / "backend"
        self.http_backend = scratch / "http_backend"
        # Holds only libssl and libcrypto, so that a peer keeps the system's other libraries.
        self.openssl_libraries = scratch / "lib"
        self.openssl_config = scratch / "openssl.cnf"
        # Has a Debian build load the newer OpenSSL.
        self.openssl_environment = {
            "LD_LIBRARY_PATH": str(self.openssl_libraries),
            "OPENSSL_CONF": str(self.openssl_config),
        }


def prepare(scratch: Path, packages: Iterable[str], qshield: Path | None) -> Toolkit:
    peers = install_peers("openssl", *packages)
    toolkit = Toolkit(peers, scratch, qshield)

    toolkit.openssl_config.write_text(OPENSSL_CONFIG)
    toolkit.openssl_libraries.mkdir(exist_ok=True)
    libraries = [toolkit.openssl_libraries / name for name in ("libssl.so.3", "libcrypto.so.3")]
    for link in libraries:
        link.unlink(missing_ok=True)
        link.symlink_to(peers / "lib" / link.name)

    compiler = ["cc", "-O2", "-g", "-Wall", "-Wextra", "-Werror"]
    for backend in (toolkit.backend, toolkit.http_backend):
        output_of([*compiler, SOURCES / f"{backend.name}.c", SOURCES / "server.c", "-o", backend])
    output_of([*compiler, SOURCES / "plain_client.c", "-o", toolkit.plain_client, "-pthread"])
    output_of([
        *compiler, SOURCES / "client.c", SOURCES / "http_exchange.c",
        "-o", toolkit.client, "-pthread",
        "-isystem", peers / "include", *libraries, f"-Wl,-rpath,{toolkit.openssl_libraries}",
    ])  # fmt: skip

    for certificate in CERTIFICATES:
        certificate.issue(toolkit.openssl, scratch)
    return toolkit


def allow_connections(count: int) -> None:
    """Raises the limit on open files, which the proxies inherit."""
    needed = 2 * count + 100
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit < needed:
        raise BenchmarkError(
            f"a proxy needs {needed} open files and the hard limit is {limit}. "
            "Raise it (ulimit -Hn) or lower --idle-connections."
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
