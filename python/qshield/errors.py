"""What qshield raises. No message holds a secret."""


class QshieldError(Exception):
    """The base of them all."""


class InvalidKey(QshieldError, ValueError):
    """The data isn't a key, or the key is unsound."""


class WrongKeyType(InvalidKey, TypeError):
    """The key is sound, and not for this job."""


class PassphraseError(InvalidKey):
    """The key's passphrase is missing or wrong."""


class UnsupportedAlgorithm(QshieldError, ValueError):
    """The algorithm is unknown, or can't do what was asked."""


class Refused(QshieldError, ValueError):
    """An argument is past a limit, or the request would weaken something."""


class DecryptionError(QshieldError):
    """The data didn't open."""


class NoMatchingKey(DecryptionError):
    """The data is for a key that wasn't given, or that is retired."""


class DamagedData(DecryptionError):
    """An encrypted file or a keyring is changed, cut short, or of another kind."""


class InvalidSignature(QshieldError):
    """The key didn't sign this message under this context."""


class InvalidToken(QshieldError):
    """A token isn't accepted."""


class ExpiredToken(InvalidToken):
    """A token is good but for its age."""


class CertificateError(QshieldError):
    """A CA couldn't be made or opened, or couldn't issue."""


class PostQuantumUnavailable(QshieldError):
    """This Python's TLS can't be held to post-quantum key exchange."""
