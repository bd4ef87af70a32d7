"""How each proxy is set up: one worker, one certificate, no resumption and no access log."""

import json
import re
import subprocess
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from common.processes import LOOPBACK, Command, output_of
from gateway.handshakes import CLASSICAL, Handshake
from gateway.toolkit import Toolkit


@dataclass(frozen=True)
class Service:
    """What a proxy is to serve. The client's offer fixes the cipher suite."""

    folder: Path
    port: int
    backend_port: int
    handshake: Handshake
    leaf: Path
    key: Path
    max_connections: int
    # Further copies of the backend, for an HTTP proxy to balance over.
    other_backend_ports: tuple[int, ...] = ()


@dataclass(frozen=True)
class Proxy(ABC):
    title: ClassVar[str]

    @property
    def name(self) -> str:
        """Its name for --proxies and for install-peers."""
        return self.title.lower()

    def __str__(self) -> str:
        return self.title

    @abstractmethod
    def configure(self, toolkit: Toolkit, service: Service) -> Command:
        """Writes its settings and returns the command that runs it in the foreground."""

    @abstractmethod
    def version(self, toolkit: Toolkit) -> str: ...

    def environment(self, toolkit: Toolkit) -> dict[str, str]:
        return {}


class Qshield(Proxy):
    title = "qshield"

    def configure(self, toolkit: Toolkit, service: Service) -> Command:
        return [
            str(toolkit.qshield), "serve",
            "--home", service.folder / "home",
            "--listen", f"{LOOPBACK}:{service.port}",
            "--to", f"{LOOPBACK}:{service.backend_port}",
            "--cert", service.leaf,
            "--key", service.key,
            "--workers", 1,
            "--no-resumption",
            "--access-log", "off",
            "--policy", "compatible" if service.handshake == CLASSICAL else "hybrid",
        ]  # fmt: skip

    def version(self, toolkit: Toolkit) -> str:
        return output_of([str(toolkit.qshield), "--version"]).removeprefix("qshield ")


class MutualQshield(Qshield):
    """Admits the clients of the CA that its own certificate is from."""

    def configure(self, toolkit: Toolkit, service: Service) -> Command:
        root = service.handshake.certificate.root(toolkit.scratch)
        return [*super().configure(toolkit, service), "--client-ca", root]


@dataclass(frozen=True)
class OpensslProxy(Proxy):
    """A Debian build, which is post-quantum once it loads the newer OpenSSL."""

    program: ClassVar[str]
    version_option: ClassVar[str]
    buffer_kib: int | None = None

    def __str__(self) -> str:
        return f"{self.title}, {self.buffer_kib} KiB buffers" if self.buffer_kib else self.title

    def environment(self, toolkit: Toolkit) -> dict[str, str]:
        return toolkit.openssl_environment

    def version(self, toolkit: Toolkit) -> str:
        banner = subprocess.check_output(
            [self.program, self.version_option],
            env=self.environment(toolkit),
            stderr=subprocess.STDOUT,
            text=True,
            timeout=60,
        )
        own = re.findall(r"\d+\.\d+\.\d+", banner)[0]
        # Both name the OpenSSL they were built with, then the one they loaded.
        loaded = re.findall(r"OpenSSL \d+\.\d+\.\d+", banner)[-1]
        return f"{own} on {loaded}"


class Nginx(OpensslProxy):
    title = "nginx"
    program = "/usr/sbin/nginx"
    version_option = "-V"
    modules: ClassVar[str] = "load_module /usr/lib/nginx/modules/ngx_stream_module.so;"

    def configure(self, toolkit: Toolkit, service: Service) -> Command:
        config = service.folder / "nginx.conf"
        config.write_text(f"""\
{self.modules}
daemon off;
worker_processes 1;
pid nginx.pid;
error_log stderr error;
events {{
    worker_connections {2 * service.max_connections};
}}
{self._proxy_block(service)}
""")
        return [self.program, "-p", service.folder, "-c", config, "-e", "stderr"]

    def _proxy_block(self, service: Service) -> str:
        buffers = f"proxy_buffer_size {self.buffer_kib}k;" if self.buffer_kib else ""
        return f"""\
stream {{
    server {{
        listen {LOOPBACK}:{service.port} ssl backlog=4096;
{self._tls_settings(service)}
        proxy_pass {LOOPBACK}:{service.backend_port};
        proxy_timeout 1h;
        {buffers}
    }}
}}"""

    @staticmethod
    def _tls_settings(service: Service) -> str:
        return f"""\
        ssl_protocols TLSv1.3;
        ssl_ecdh_curve {service.handshake.group};
        ssl_certificate "{service.leaf}";
        ssl_certificate_key "{service.key}";
        ssl_session_cache off;
        ssl_session_tickets off;"""


class Haproxy(OpensslProxy):
    title = "HAProxy"
    program = "/usr/sbin/haproxy"
    version_option = "-vv"

    def configure(self, toolkit: Toolkit, service: Service) -> Command:
        buffers = f"tune.bufsize {self.buffer_kib * 1024}" if self.buffer_kib else ""
        config = service.folder / "haproxy.cfg"
        config.write_text(f"""\
global
    nbthread 1
    maxconn {service.max_connections}
    ssl-default-bind-options ssl-min-ver TLSv1.3 no-tls-tickets
    ssl-default-bind-curves {service.handshake.group}
    tune.ssl.cachesize 0
    {buffers}
listen gateway
    mode tcp
    timeout connect 30s
    timeout client 1h
    timeout server 1h
    bind {LOOPBACK}:{service.port} ssl crt "{service.leaf}"
    server backend {LOOPBACK}:{service.backend_port}
""")
        return [self.program, "-db", "-f", config]


class Envoy(Proxy):
    title = "Envoy"

    def configure(self, toolkit: Toolkit, service: Service) -> Command:
        certificate = {
            "certificate_chain": {"filename": str(service.leaf)},
            "private_key": {"filename": str(service.key)},
        }
        tls = self.tls(
            "DownstreamTlsContext",
            disable_stateless_session_resumption=True,
            disable_stateful_session_resumption=True,
            common_tls_context={
                "tls_certificates": [certificate],
                "tls_params": {
                    "tls_minimum_protocol_version": "TLSv1_3",
                    "ecdh_curves": [service.handshake.group],
                    "signature_algorithms": [service.handshake.certificate.signature_scheme],
                },
            },
        )
        listener = self.listener(service.port, tls)
        cluster = self.cluster(service.backend_port, service.max_connections)
        return self.command(toolkit, service.folder / "envoy.json", listener, cluster)

    def version(self, toolkit: Toolkit) -> str:
        banner = output_of([toolkit.peers / "bin/envoy", "--version"])
        _commit, release, *_build, tls_library = banner.split()[-1].split("/")
        return f"{release} on {tls_library}"

    def command(self, toolkit: Toolkit, config: Path, listener: object, cluster: object) -> Command:
        bootstrap = {
            "static_resources": {"listeners": [listener], "clusters": [cluster]},
            # Counters cost CPU, and the other peers keep few.
            "stats_config": {"stats_matcher": {"reject_all": True}},
        }
        config.write_text(json.dumps(bootstrap, indent=2))
        return [
            toolkit.peers / "bin/envoy", "--config-path", config,
            "--concurrency", 1, "--disable-hot-restart", "--log-level", "error",
        ]  # fmt: skip

    def tls(self, context: str, **settings: object) -> dict[str, object]:
        """The key that gives a listener's filter chain, or a cluster, its TLS."""
        return {"transport_socket": self._extension("transport_sockets.tls", context, **settings)}

    def listener(self, port: int, tls: dict[str, object]) -> dict[str, object]:
        relay = self._extension(
            "filters.network.tcp_proxy", "TcpProxy", stat_prefix="gateway", cluster="backend"
        )
        return {"address": self._address(port), "filter_chains": [{**tls, "filters": [relay]}]}

    def cluster(self, port: int, max_connections: int) -> dict[str, object]:
        endpoint = {"endpoint": {"address": self._address(port)}}
        limits = dict.fromkeys(
            ("max_connections", "max_pending_requests", "max_requests"), max_connections
        )
        return {
            "name": "backend",
            "connect_timeout": "30s",
            "circuit_breakers": {"thresholds": [limits]},
            "load_assignment": {
                "cluster_name": "backend",
                "endpoints": [{"lb_endpoints": [endpoint]}],
            },
        }

    @staticmethod
    def _extension(name: str, message: str, **settings: object) -> dict[str, object]:
        type_url = f"type.googleapis.com/envoy.extensions.{name}.v3.{message}"
        return {"name": f"envoy.{name}", "typed_config": {"@type": type_url, **settings}}

    @staticmethod
    def _address(port: int) -> dict[str, object]:
        return {"socket_address": {"address": LOOPBACK, "port_value": port}}


QSHIELD = Qshield()
NGINX = Nginx()
ENVOY = Envoy()
LARGE_BUFFER_HAPROXY = Haproxy(buffer_kib=256)

PROXIES = (QSHIELD, NGINX, Haproxy(), ENVOY)
LARGE_BUFFER_PROXIES = (Nginx(buffer_kib=256), LARGE_BUFFER_HAPROXY)
