"""Post-quantum key exchange for the standard library's TLS."""

import _ssl
import ctypes
import ssl
import sys
from typing import TypeVar

from qshield.errors import PostQuantumUnavailable

_Context = TypeVar("_Context", bound=ssl.SSLContext)

# Those of qshield's `hybrid` policy.
_GROUPS = "X25519MLKEM768:SecP256r1MLKEM768:SecP384r1MLKEM1024"
_SSL_CTRL_SET_GROUPS_LIST = 92
_INSTEAD = "or put `qshield connect` or `qshield serve` beside the program"


def require_post_quantum(context: _Context) -> _Context:
    """Hold a context to TLS 1.3 with hybrid key exchange, and return it.

    A peer that offers only classical key exchange then fails its handshake. Which certificates
    are trusted doesn't change. Raises PostQuantumUnavailable, with the reason, if it can't be done.
    """
    if not isinstance(context, ssl.SSLContext):
        raise TypeError(f"expected an ssl.SSLContext, not {type(context).__name__}")
    if not ssl.OPENSSL_VERSION.startswith("OpenSSL") or ssl.OPENSSL_VERSION_INFO < (3, 5):
        raise PostQuantumUnavailable(
            f"this Python uses {ssl.OPENSSL_VERSION}, and ML-KEM needs OpenSSL 3.5 or later; "
            f"use a Python built with that, {_INSTEAD}"
        )
    # A wrapper such as truststore's makes its connections from another context.
    if any(getattr(context, name).__module__ != "ssl" for name in ["wrap_socket", "wrap_bio"]):
        raise PostQuantumUnavailable(
            f"{type(context).__module__} wraps the real context; pass a plain ssl.SSLContext"
        )
    if not _set_groups(context):
        raise PostQuantumUnavailable(
            f"{ssl.OPENSSL_VERSION} refuses the groups {_GROUPS}; "
            f"check that its configuration loads a provider with ML-KEM, {_INSTEAD}"
        )
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context


def _set_groups(context: ssl.SSLContext) -> bool:
    if sys.version_info >= (3, 15):
        try:
            context.set_groups(_GROUPS)
        except ssl.SSLError:
            return False
        return True
    openssl = _openssl()
    # These versions have no way to set groups. In each, a context starts with OpenSSL's pointer.
    pointer = ctypes.c_void_p.from_address(id(context) + object.__basicsize__)
    control = openssl.SSL_CTX_ctrl
    control.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_long, ctypes.c_char_p]
    control.restype = ctypes.c_long
    is_set: bool = control(pointer, _SSL_CTRL_SET_GROUPS_LIST, 0, _GROUPS.encode()) == 1
    openssl.ERR_clear_error()
    return is_set


def _openssl() -> ctypes.CDLL:
    """The copy that the ssl module itself is linked with."""
    if sys.implementation.name == "cpython":
        library = ctypes.PyDLL(getattr(_ssl, "__file__", None))
        if hasattr(library, "SSL_CTX_ctrl") and hasattr(library, "ERR_clear_error"):
            return library
    raise PostQuantumUnavailable(
        f"this Python hides its OpenSSL, so its groups can't be set; use Python 3.15, {_INSTEAD}"
    )
