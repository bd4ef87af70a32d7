"""Pairs of proxies with mutual TLS between them: one worker each, and no access log."""

import shutil
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from common.processes import LOOPBACK, Command, output_of
from gateway.proxies import ENVOY, QSHIELD, Proxy
from gateway.toolkit import Toolkit


@dataclass(frozen=True)
class Pki:
    """A root, an issuing CA, and a leaf for each end, from `qshield ca`."""

    name: str
    group: str
    signature_scheme: str
    init_flags: tuple[str, ...]

    def folder(self, toolkit: Toolkit) -> Path:
        return toolkit.scratch / "pki" / self.name.replace(" ", "-")

    def create(self, toolkit: Toolkit) -> None:
        folder, ca = self.folder(toolkit), [str(toolkit.qshield), "ca"]
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        output_of([*ca, "init", "--dir=ca", *self.init_flags], cwd=folder, quiet=True)
        for end in ("client", "server"):
            flags = ["--dir=ca", f"--out={end}", f"--usage={end}", f"--name={end}.example"]
            output_of([*ca, "issue", *flags], cwd=folder, quiet=True)


@dataclass(frozen=True)
class End:
    """One proxy of a pair. `role` is client or server."""

    role: str
    port: int
    upstream_port: int
    max_connections: int


@dataclass(frozen=True)
class Pair(ABC):
    proxy: ClassVar[Proxy]
    pki: Pki
    resumes: bool

    def __str__(self) -> str:
        return f"{self.proxy}, {self.pki.name}, {'resumed' if self.resumes else 'full'}"

    @abstractmethod
    def configure(self, toolkit: Toolkit, end: End) -> Command:
        """Writes one end's settings and returns the command that runs it."""


class QshieldPair(Pair):
    proxy = QSHIELD

    def configure(self, toolkit: Toolkit, end: End) -> Command:
        folder = self.pki.folder(toolkit)
        role: Command = (
            ["serve", "--client-ca", folder / "ca/root.crt"]
            if end.role == "server"
            else ["connect", "--ca", folder / "ca/root.crt", "--server-name", "server.example"]
        )
        return [
            str(toolkit.qshield), *role,
            "--home", folder / "home",
            "--listen", f"{LOOPBACK}:{end.port}",
            "--to", f"{LOOPBACK}:{end.upstream_port}",
            "--cert", folder / f"{end.role}.crt",
            "--key", folder / f"{end.role}.key",
            "--workers", 1,
            "--access-log", "off",
            *([] if self.resumes else ["--no-resumption"]),
        ]  # fmt: skip


class EnvoyPair(Pair):
    proxy = ENVOY

    def configure(self, toolkit: Toolkit, end: End) -> Command:
        common = self._common_tls(self.pki.folder(toolkit), end.role)
        sides: tuple[dict[str, object], dict[str, object]]
        if end.role == "server":
            downstream = ENVOY.tls(
                "DownstreamTlsContext",
                common_tls_context=common,
                require_client_certificate=True,
                disable_stateless_session_resumption=not self.resumes,
                disable_stateful_session_resumption=True,
            )
            sides = downstream, {}
        else:
            upstream = ENVOY.tls(
                "UpstreamTlsContext",
                common_tls_context=common,
                sni="server.example",
                # As many as qshield keeps. Its default of one is too few for concurrent connections.
                max_session_keys=32 if self.resumes else 0,
            )
            sides = {}, upstream
        listener = ENVOY.listener(end.port, sides[0])
        cluster = {**ENVOY.cluster(end.upstream_port, end.max_connections), **sides[1]}
        return ENVOY.command(toolkit, toolkit.scratch / f"envoy-{end.role}.json", listener, cluster)

    def _common_tls(self, folder: Path, role: str) -> dict[str, object]:
        certificate = {
            "certificate_chain": {"filename": str(folder / f"{role}.crt")},
            "private_key": {"filename": str(folder / f"{role}.key")},
        }
        peer = "client.example" if role == "server" else "server.example"
        return {
            "tls_certificates": [certificate],
            "validation_context": {
                "trusted_ca": {"filename": str(folder / "ca/root.crt")},
                "match_typed_subject_alt_names": [{"san_type": "DNS", "matcher": {"exact": peer}}],
            },
            "tls_params": {
                "tls_minimum_protocol_version": "TLSv1_3",
                "tls_maximum_protocol_version": "TLSv1_3",
                "ecdh_curves": [self.pki.group],
                "signature_algorithms": [self.pki.signature_scheme],
            },
        }


DEFAULT = Pki("SLH-DSA root", "X25519MLKEM768", "mldsa65", ())
ML_DSA = Pki("ML-DSA-65", "X25519MLKEM768", "mldsa65", ("--root-algorithm=ML-DSA-65",))
CLASSICAL = Pki(
    "X25519 and P-256",
    "X25519",
    "ecdsa_secp256r1_sha256",
    ("--algorithm=ECDSA-P256", "--root-algorithm=ECDSA-P256"),
)

OUR_DEFAULT = QshieldPair(DEFAULT, resumes=True)
OUR_RESUMED, OUR_FULL = QshieldPair(ML_DSA, resumes=True), QshieldPair(ML_DSA, resumes=False)
ENVOY_RESUMED, ENVOY_FULL = EnvoyPair(ML_DSA, resumes=True), EnvoyPair(ML_DSA, resumes=False)
ENVOY_CLASSICAL = EnvoyPair(CLASSICAL, resumes=True)
PAIRS = (OUR_DEFAULT, OUR_RESUMED, OUR_FULL, ENVOY_RESUMED, ENVOY_FULL, ENVOY_CLASSICAL)
