from concurrent.futures import ThreadPoolExecutor

import pytest

import qshield


def test_old_data_opens_after_a_rotation_until_its_key_is_retired(tmp_path):
    ring = qshield.Keyring.create(tmp_path / "ring", qshield.KemKey.generate("X25519"))
    first, old = ring.primary.id, ring.seal(b"old", context=b"a")
    ring.rotate()
    last = ring.rotate("ML-KEM-1024")
    again = qshield.Keyring.from_file(tmp_path / "ring")
    assert [entry.state for entry in again.entries] == ["classical", "hybrid", "post-quantum"]
    assert qshield.Keyring.key_named_in(again.public().seal(b"new")) == last
    assert again.open(old, context=b"a") == b"old"

    ring.retire(first)
    again.reload()
    with pytest.raises(qshield.NoMatchingKey, match="is retired"):
        again.open(old, context=b"a")
    again.reinstate(first)
    with pytest.raises(qshield.Refused, match="is classical"):
        again.promote(first)


def test_verifying_gives_the_key_and_raises_one_exception():
    key = qshield.SigningKey.generate()
    ring, stranger = qshield.Keyring(key), qshield.Keyring(qshield.SigningKey.generate())
    signature = ring.sign(b"message")
    ring.promote(ring.add(qshield.SigningKey.generate("ML-DSA-44")))
    public = qshield.Keyring.load(ring.public().export())
    assert public.verify(b"message", signature) == key.public_key
    for message, signed in [(b"massage", signature), (b"message", stranger.sign(b"message"))]:
        with pytest.raises(qshield.InvalidSignature):
            public.verify(message, signed)


@pytest.mark.parametrize("in_file", [False, True])
def test_threads_lose_no_key(tmp_path, in_file):
    key = qshield.KemKey.generate()
    ring = qshield.Keyring.create(tmp_path / "ring", key) if in_file else qshield.Keyring(key)

    def rotate_and_seal(_):
        ring.rotate()
        return ring.seal(b"message")

    with ThreadPoolExecutor(8) as pool:
        sealed = list(pool.map(rotate_and_seal, range(16)))
    assert len(ring.entries) == 17
    assert {ring.open(one) for one in sealed} == {b"message"}


def test_a_ring_keeps_its_passphrase_through_changes(tmp_path):
    ring = qshield.Keyring.create(tmp_path / "ring", qshield.KemKey.generate(), passphrase="a walk")
    sealed = ring.seal(b"old")
    ring.rotate()
    ring.reload()
    with pytest.raises(qshield.QshieldError, match="give its passphrase"):
        qshield.Keyring.from_file(tmp_path / "ring")
    again = qshield.Keyring.load((tmp_path / "ring").read_bytes(), passphrase="a walk")
    assert (len(again.entries), again.open(sealed)) == (2, b"old")
