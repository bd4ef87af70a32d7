"""The proxies as HTTP reverse proxies: qshield with its token check on, and nginx with none."""

from dataclasses import dataclass

from common.processes import LOOPBACK, Command
from gateway.credentials import credentials_folder
from gateway.proxies import NGINX, QSHIELD, Nginx, Proxy, Qshield, Service
from gateway.toolkit import Toolkit

NEVER_REACHED = 1_000_000_000


def _backends(service: Service) -> list[str]:
    return [f"{LOOPBACK}:{port}" for port in (service.backend_port, *service.other_backend_ports)]


@dataclass(frozen=True)
class HttpQshield(Qshield):
    reuses_upstream: bool = True

    def configure(self, toolkit: Toolkit, service: Service) -> Command:
        credentials = credentials_folder(toolkit)
        config = service.folder / "qshield.toml"
        config.write_text(f"""\
workers = 1
access_log = "off"

[[serve]]
listen = "{LOOPBACK}:{service.port}"
protocol = "http"
to = {_backends(service)}
balance = "round-robin"
reuse_after_body = {str(self.reuses_upstream).lower()}
resumption = false
cert = "{service.leaf}"
key = "{service.key}"
client_ca = "{credentials}/ca/root.crt"
crl = "{credentials}/ca/crl.pem"
tokens = {{ keys = "{credentials}/token.keys", audience = "jobs", lifetime = "12h" }}

[[serve.rule]]
public = true
methods = "GET"
paths = "/health"

[[serve.rule]]
roles = ["admin"]
methods = "*"
paths = "/v1/*/settings/**"

[[serve.rule]]
roles = ["submitter"]
methods = ["POST", "DELETE"]
paths = ["/v1/{{tenant}}/jobs", "/v1/{{tenant}}/jobs/*"]

# A GET matches only this rule, which is last so that the others are tried too.
[[serve.rule]]
roles = ["viewer", "submitter"]
methods = "GET"
paths = ["/v1/{{tenant}}/jobs", "/v1/{{tenant}}/jobs/*"]

[[serve.limit]]
rate = "1000000/s"
concurrent = 1000
""")
        return [str(toolkit.qshield), "run", "--home", service.folder / "home", config]


@dataclass(frozen=True)
class HttpNginx(Nginx):
    modules = ""
    reuses_upstream: bool = True

    def _proxy_block(self, service: Service) -> str:
        # The built-in folders need root. Nothing is written to them.
        temporary_folders = "\n".join(
            f"    {module}_temp_path temporary;"
            for module in ("client_body", "proxy", "fastcgi", "scgi", "uwsgi")
        )
        servers = " ".join(f"server {address};" for address in _backends(service))
        return f"""\
http {{
    access_log off;
{temporary_folders}
    upstream backend {{
        {servers}
        {f"keepalive {service.max_connections};" if self.reuses_upstream else ""}
        keepalive_requests {NEVER_REACHED};
    }}
    server {{
        listen {LOOPBACK}:{service.port} ssl http2 backlog=4096;
{self._tls_settings(service)}
        keepalive_requests {NEVER_REACHED};
        # A head with a token then fits the first buffer.
        client_header_buffer_size 2k;
        location / {{
            proxy_pass http://backend;
            proxy_http_version 1.1;
            proxy_set_header Connection "{"" if self.reuses_upstream else "close"}";
        }}
    }}
}}"""


HTTP_PROXIES: dict[Proxy, Proxy] = {QSHIELD: HttpQshield(), NGINX: HttpNginx()}
# Each POST gets a new connection to the backend, which is the default of both.
WITHOUT_REUSE: dict[Proxy, Proxy] = {
    QSHIELD: HttpQshield(reuses_upstream=False),
    NGINX: HttpNginx(reuses_upstream=False),
}
