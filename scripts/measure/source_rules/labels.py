"""Reads a set's labels, and holds each to the file that it was made for."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from common import BenchmarkError

from .corpus import DATA, rows_of

FAMILIES = ["RSA", "DSA", "DH", "EC", "MD5", "SHA-1", "weak-cipher", "post-quantum"]


@dataclass(frozen=True)
class Label:
    path: str
    # Each family with a line that shows it.
    direct: dict[str, int]
    indirect: dict[str, int]

    @property
    def language(self) -> str:
        return self.path.partition("/")[0]


def digest_of(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16]


def read_labels(set_name: str, folder: Path) -> list[Label]:
    table = DATA / f"labels-{set_name}.tsv"
    if not table.exists():
        raise BenchmarkError(f"{table} is missing. Draw the files with `sample`, and label them.")
    labels = []
    for row in rows_of(table):
        # An editor may have stripped the tabs of empty columns.
        path, digest, direct, indirect = [*row, "", "", ""][:4]
        file = folder / path
        if not file.is_file() or digest_of(file) != digest:
            fault = "differs from the one that was labelled" if file.is_file() else "is missing"
            package = folder.joinpath(*Path(path).parts[:2])
            raise BenchmarkError(f"{file} {fault}. Delete {package} to have it fetched again.")
        labels.append(Label(path, parse_families(direct, path), parse_families(indirect, path)))
    return labels


def parse_families(cell: str, path: str) -> dict[str, int]:
    lines = {}
    for entry in filter(None, cell.split(",")):
        family, _, line = entry.partition(":")
        if family not in FAMILIES or not line.isdecimal():
            raise BenchmarkError(
                f"{path} has the label {entry}. Write FAMILY:LINE, with one of {FAMILIES}."
            )
        lines[family] = int(line)
    return lines
