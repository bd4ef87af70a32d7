"""Archives and container images, with no dates in them."""

import gzip
import io
import json
import lzma
import tarfile
import zipfile
from collections.abc import Iterator


def tar(files: dict[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue().rstrip(b"\0") + bytes(1536)


def archives(key: bytes) -> Iterator[bytes]:
    files = {"a/key.pem": key, "a/b.py": b"import hashlib\nhashlib.md5()"}
    yield from (tar(files), gzip.compress(tar(files), mtime=0), lzma.compress(tar(files)))
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    yield packed.getvalue()

    names = [f"blobs/sha256/{digit * 64}" for digit in "0123"]
    config = b'{"config":{"Env":["GODEBUG=tlsmlkem=0"]}}'
    blobs = dict(zip(names, [config, tar(files), tar({"a/.wh.key.pem": b"-"})], strict=False))
    saved = [{"Config": names[0], "RepoTags": ["a:1"], "Layers": names[1:3]}]
    yield tar(blobs | {"manifest.json": json.dumps(saved).encode()})
    listed = [{"mediaType": "tar", "digest": f"sha256:{digit * 64}"} for digit in "012"]
    yield tar(blobs | {names[3]: json.dumps({"config": listed[0], "layers": listed[1:]}).encode()})
