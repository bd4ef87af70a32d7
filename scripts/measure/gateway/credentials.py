"""The CA, the callers and the tokens behind qshield's token check, all made by qshield."""

import shutil
from pathlib import Path

from common.processes import output_of
from gateway.proxies import Service
from gateway.toolkit import Toolkit

TENANT = "acme"
CALLERS = ("alice", "bob")
REVOKED_CERTIFICATES = 20


def credentials_folder(toolkit: Toolkit) -> Path:
    return toolkit.scratch / "credentials"


def create_credentials(toolkit: Toolkit) -> None:
    folder = credentials_folder(toolkit)
    # An earlier run's are there with --keep, and qshield overwrites no key.
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    _ca(toolkit, "init")
    former_callers = [f"former-{index}" for index in range(REVOKED_CERTIFICATES)]
    for name in (*CALLERS, *former_callers):
        _ca(
            toolkit, "issue", "--out", name, "--usage", "client",
            "--name", f"spiffe://example/{name}", "--tenant", TENANT, "--role", "submitter",
        )  # fmt: skip
    for name in former_callers:
        _ca(toolkit, "revoke", "--cert", f"{name}.crt")
    _qshield(toolkit, "token", "rotate", "token.keys")


def fetch_tokens(toolkit: Toolkit, gateway: Service) -> list[str]:
    """One for each caller. Later gateways share the keys, and so accept them."""
    root = gateway.handshake.certificate.root(toolkit.scratch)
    login = ("token", "fetch", f"https://localhost:{gateway.port}", "--ca", str(root))
    return [
        _qshield(toolkit, *login, "--cert", f"{name}.crt", "--key", f"{name}.key")
        for name in CALLERS
    ]


def _ca(toolkit: Toolkit, *arguments: str) -> None:
    _qshield(toolkit, "ca", *arguments, "--dir", "ca")


def _qshield(toolkit: Toolkit, *arguments: str) -> str:
    return output_of(
        [str(toolkit.qshield), *arguments], cwd=credentials_folder(toolkit), quiet=True
    )
