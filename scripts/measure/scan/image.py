"""`scan files` on a container image of real software, and on one ten times as large."""

import gzip
import hashlib
import io
import json
import os
import tarfile
import tempfile
from pathlib import Path

from common.setup import build_qshield, install_peers, parser_with_binary
from common.timing import repeated, verdict

IMAGE_BYTES = 10**9
GROWTH = 10


def main() -> None:
    binary: Path = parser_with_binary(__doc__).parse_args().binary or build_qshield()
    peers = install_peers("new-clients", "new-pythons", "kubernetes")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # A JDK, Node, Go and PostgreSQL, and then Python and Go programs until it is large enough.
        size = write_layer(
            folder / "layer", [peers / one for one in ("clients", "python-3.13", "kubernetes")]
        )
        costs = []
        for copies in (1, GROWTH):
            write_image(folder / "image.tar", folder / "layer", copies)
            # Or the kernel would write gigabytes to disk while the scan is timed.
            os.sync()
            command = [str(binary), "scan", "files", str(folder / "image.tar"), "--format=json"]
            costs.append(cost := repeated(command, folder / "out"))
            files = json.loads((folder / "out").read_text())["files"]["read"]
            print(
                f"  {copies * size / 1e9:.1f} GB, {files:,} files read: {cost.seconds:.1f} s, {cost.peak_mib:.0f} MiB",
                flush=True,
            )
    small, large = costs
    verdict("under 30 s and 300 MiB", small.seconds < 30 and small.peak_mib < 300)
    growth = large.seconds / small.seconds
    verdict(f"ten times the image takes {growth:.1f} times as long, against 12", growth <= 12)


def write_layer(path: Path, folders: list[Path]) -> int:
    """Gives its size before compression."""
    with (
        gzip.open(path, "wb", compresslevel=3) as packed,
        tarfile.open(fileobj=packed, mode="w|") as layer,
    ):
        for folder in folders:
            for file in sorted(folder.rglob("*")):
                if layer.offset < IMAGE_BYTES:
                    layer.add(file, f"usr/local/{file.relative_to(folder)}", recursive=False)
        return layer.offset


def write_image(path: Path, layer: Path, copies: int) -> None:
    """As `docker save` writes it. Each copy of the layer is stored, and read, by itself."""
    names = [f"blobs/sha256/{hashlib.sha256(bytes([one])).hexdigest()}" for one in range(copies)]
    manifest = json.dumps([{"Config": "config.json", "Layers": names}]).encode()
    with tarfile.open(path, "w") as image:
        for name in names:
            image.add(layer, name)
        entry = tarfile.TarInfo("manifest.json")
        entry.size = len(manifest)
        image.addfile(entry, io.BytesIO(manifest))
