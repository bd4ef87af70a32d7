import copy
import pickle

import pytest

import qshield

QUICK_SIGNATURES = [
    name for name in qshield.SigningKey.algorithms() if "SLH" not in name or "SHA2-128f" in name
]


def test_the_three_lines():
    key = qshield.KemKey.generate()
    ciphertext, secret = key.public_key.encapsulate()
    assert key.decapsulate(ciphertext) == secret
    assert key.algorithm == "X-Wing"
    assert secret != key.public_key.encapsulate()[1]
    assert len(bytes(secret)) == len(secret) == 32


@pytest.mark.parametrize("algorithm", qshield.KemKey.algorithms())
def test_a_message_opens_only_in_its_context(algorithm):
    key = qshield.KemKey.generate(algorithm.lower())
    sealed = key.public_key.seal(bytearray(b"message"), context=b"a", aad=b"b")
    assert key.open(sealed, context=b"a", aad=b"b") == b"message"
    for data, options in [(sealed, {"context": b"a"}), (sealed, {"aad": b"b"}), (sealed[:9], {})]:
        with pytest.raises(qshield.DecryptionError):
            key.open(data, **options)


@pytest.mark.parametrize("algorithm", [None, *QUICK_SIGNATURES])
def test_a_signature_holds_only_for_its_message(algorithm):
    key = qshield.SigningKey.generate(algorithm)
    signature = key.sign(b"message")
    public = qshield.VerifyingKey.from_bytes(key.algorithm, bytes(key.public_key))
    assert public.verify(b"message", signature) is None
    with pytest.raises(qshield.InvalidSignature):
        public.verify(b"massage", signature)
    with pytest.raises(qshield.InvalidSignature):
        public.verify(b"message", signature, context=b"other")


@pytest.mark.parametrize("encoding", ["pem", "der", "jwk", "age"])
def test_keys_come_back_from_each_encoding(encoding):
    key = qshield.KemKey.generate()
    again = qshield.KemKey.load(key.export(encoding))
    public = qshield.KemPublicKey.load(key.public_key.export(encoding))
    assert len({key.public_key, again.public_key, public}) == 1


def test_a_passphrase_is_needed_and_checked():
    key = qshield.SigningKey.generate()
    locked = key.export(passphrase="a long walk").decode()
    assert qshield.SigningKey.load(locked, passphrase="a long walk").public_key == key.public_key
    with pytest.raises(qshield.PassphraseError, match="give its passphrase"):
        qshield.SigningKey.load(locked)


def test_types_are_kept_apart():
    key, signer = qshield.KemKey.generate(), qshield.SigningKey.generate()
    _, secret = key.public_key.encapsulate()
    with pytest.raises(TypeError):
        key.decapsulate(secret)
    with pytest.raises(TypeError):
        signer.sign("text")
    with pytest.raises(qshield.WrongKeyType, match="given a private key for signing"):
        qshield.KemKey.load(signer.export())
    with pytest.raises(qshield.UnsupportedAlgorithm, match="choose from X-Wing"):
        qshield.KemKey.generate("ML-DSA-65")
    with pytest.raises(qshield.InvalidKey, match="cut short"):
        qshield.KemKey.load(key.export()[:-40])
    assert [type(one) for one in qshield.load_keys(key.export() + signer.public_key.export())] == [
        qshield.KemKey,
        qshield.VerifyingKey,
    ]


def test_secrets_are_neither_printed_nor_pickled():
    key = qshield.KemKey.generate()
    _, secret = key.public_key.encapsulate()
    assert f"{key} {secret!r}" == "KemKey(X-Wing) SharedSecret(..)"
    for leak in [pickle.dumps, copy.copy]:
        for holder in [key, secret]:
            with pytest.raises(TypeError):
                leak(holder)
