import io
import os
from pathlib import Path

import pytest

import qshield

KEY = qshield.KemKey.generate()
PLAIN = os.urandom(150_000)


@pytest.mark.parametrize("armor", [False, True])
def test_bytes_streams_and_paths_read_each_other(tmp_path, armor):
    other = qshield.KemKey.generate()
    path = tmp_path / "file.age"
    qshield.encrypt_stream(io.BytesIO(PLAIN), path, [other.public_key, KEY.public_key], armor=armor)
    assert path.read_bytes().startswith(b"-----BEGIN AGE" if armor else b"age-encryption.org/v1")
    assert qshield.decrypt(path.read_bytes(), other) == PLAIN
    output = io.BytesIO()
    path.write_bytes(qshield.encrypt(PLAIN, KEY.public_key, armor=armor))
    qshield.decrypt_stream(str(path), output, (other, KEY))
    assert output.getvalue() == PLAIN


def test_a_failure_is_typed_and_leaves_no_file(tmp_path):
    encrypted = qshield.encrypt(PLAIN, KEY.public_key)
    with pytest.raises(qshield.DamagedData, match="cut short"):
        qshield.decrypt_stream(io.BytesIO(encrypted[:-1]), tmp_path / "plain", KEY)
    with pytest.raises(qshield.NoMatchingKey):
        qshield.decrypt_stream(io.BytesIO(encrypted), tmp_path / "plain", qshield.KemKey.generate())
    with pytest.raises(FileNotFoundError):
        qshield.decrypt_stream(tmp_path / "absent", tmp_path / "plain", KEY)
    with pytest.raises(qshield.Refused, match="is classical"):
        qshield.encrypt(b"", [KEY.public_key, qshield.KemKey.generate("X25519").public_key])
    with pytest.raises(TypeError, match="expected a key, not str"):
        qshield.encrypt(b"", "age1pq1")
    with pytest.raises(TypeError, match="expected a path, or a binary stream"):
        qshield.encrypt_stream(PLAIN, tmp_path / "plain", KEY.public_key)
    assert not list(tmp_path.iterdir())


def test_a_streams_own_exception_comes_back():
    class Failing(io.RawIOBase):
        def read(self, _):
            raise InterruptedError("from the stream")

    with pytest.raises(InterruptedError, match="from the stream"):
        qshield.encrypt_stream(Failing(), io.BytesIO(), KEY.public_key)


def test_a_raw_stream_that_takes_nothing_is_an_error():
    class Full(io.RawIOBase):
        def write(self, _):
            return None

    with pytest.raises(BlockingIOError):
        qshield.encrypt_stream(io.BytesIO(PLAIN), Full(), KEY.public_key)


def test_rewrap_leaves_what_needs_no_change(tmp_path):
    (tmp_path / "safe").write_bytes(qshield.encrypt(b"", KEY.public_key))
    (tmp_path / "text").write_text("text")
    found = [qshield.rewrap(tmp_path / name, KEY, KEY.public_key) for name in ["safe", "text"]]
    assert found == ["already_safe", "not_age"]


def test_rewrap_leaves_a_post_quantum_key_too(tmp_path):
    file, new = tmp_path / "file", qshield.KemKey.generate()
    file.write_bytes(qshield.encrypt(PLAIN, KEY.public_key))
    found = [qshield.rewrap(file, KEY, new.public_key) for _ in range(2)]
    assert found == ["rewrapped", "already_safe"]
    assert qshield.decrypt(file.read_bytes(), new) == PLAIN


def test_a_private_key_is_not_replaced(tmp_path):
    (tmp_path / "key").write_bytes(KEY.export())
    with pytest.raises(qshield.Refused):
        qshield.encrypt_stream(io.BytesIO(PLAIN), tmp_path / "key", KEY.public_key)
    assert (tmp_path / "key").read_bytes() == KEY.export()


def test_what_the_first_version_wrote_opens():
    stored = Path(__file__).parents[2] / "crates/crypto/tests/stored/v1"
    ring = qshield.Keyring.from_file(stored / "encryption.ring")
    message = ring.open((stored / "sealed/X25519HQC3").read_bytes(), context=b"fixture")
    key = qshield.KemKey.load((stored / "x-wing.txt").read_text())
    assert qshield.decrypt((stored / "armored.age").read_bytes(), key) == message
