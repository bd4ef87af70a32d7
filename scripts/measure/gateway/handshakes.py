"""The handshakes that are compared, and their certificates."""

from dataclasses import dataclass
from pathlib import Path

from common.processes import output_of


@dataclass(frozen=True)
class Certificate:
    """A leaf for localhost under a root of the same algorithm. Only the leaf is sent."""

    name: str
    signature_scheme: str
    key_options: tuple[str, ...]

    def root(self, folder: Path) -> Path:
        return folder / f"{self.name}-root.pem"

    def root_key(self, folder: Path) -> Path:
        return folder / f"{self.name}-root.key"

    def leaf(self, folder: Path) -> Path:
        return folder / f"{self.name}.pem"

    def key(self, folder: Path) -> Path:
        # HAProxy finds the key by this name.
        return folder / f"{self.name}.pem.key"

    def issue(self, openssl: Path, folder: Path) -> None:
        root_key = self.root_key(folder)
        for key in (root_key, self.key(folder)):
            output_of([openssl, "genpkey", "-quiet", *self.key_options, "-out", key])
        req: list[str | Path] = [openssl, "req", "-config", "/dev/null"]
        output_of([
            *req, "-x509", "-key", root_key, "-out", self.root(folder),
            "-subj", "/CN=Benchmark root",
            "-addext", "basicConstraints=critical,CA:TRUE",
            "-addext", "keyUsage=critical,keyCertSign",
        ])  # fmt: skip
        request = folder / f"{self.name}.csr"
        output_of([
            *req, "-new", "-key", self.key(folder), "-out", request, "-subj", "/CN=localhost",
        ])  # fmt: skip
        output_of([
            *req, "-in", request, "-out", self.leaf(folder), "-copy_extensions", "none",
            "-CA", self.root(folder), "-CAkey", root_key,
            "-addext", "subjectAltName=DNS:localhost",
            "-addext", "keyUsage=critical,digitalSignature",
            "-addext", "extendedKeyUsage=serverAuth",
        ])  # fmt: skip


@dataclass(frozen=True)
class Handshake:
    group: str
    certificate: Certificate

    def __str__(self) -> str:
        return f"{self.group} + {self.certificate.name}"


P256 = Certificate(
    "P-256", "ecdsa_secp256r1_sha256", ("-algorithm", "EC", "-pkeyopt", "ec_paramgen_curve:P-256")
)
# Envoy reads ML-DSA keys only in the seed form.
ML_DSA_65 = Certificate(
    "ML-DSA-65",
    "mldsa65",
    ("-algorithm", "ML-DSA-65", "-provparam", "ml-dsa.output_formats=seed-only"),
)
CERTIFICATES = (P256, ML_DSA_65)

CLASSICAL = Handshake("X25519", P256)
HYBRID = Handshake("X25519MLKEM768", P256)
POST_QUANTUM = Handshake("X25519MLKEM768", ML_DSA_65)
