"""Draws the files to label: true uses, near misses and negatives, evenly over the packages."""

import hashlib
import re
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from .corpus import Package, packages_of

SEED = "qshield-sources-1"
FILES_WITH_ALGORITHM = 20
FILES_WITH_GENERAL_WORD = 10
MOST_LINES = 1200
MINIFIED_MEAN_LINE = 200
SUFFIXES = {
    "python": [".py"],
    "go": [".go"],
    "java": [".java"],
    "javascript": [".ts", ".tsx", ".js", ".jsx", ".mjs", ".cjs"],
    "rust": [".rs"],
    "c": [".c", ".h"],
}
GENERATED = re.compile(r"\.d\.ts$|\.min\.|bundle\.[cm]?js$|\bumd\b|node_modules/")
BUILD_PARTS = re.compile(r"\b(src|lib(\.\w+)?|dist|build|script|esm?|cjs|commonjs|browser)/")
# These short names are also parts of ordinary words, so they count only as whole words.
SHORT_NAMES = r"rsa|dsa|dss|dhe?|ecc?|3?des|rc[24]|md[245]|idea|cast5|[rpe]s(256|384|512)|hqc"
ALGORITHM = re.compile(
    rf"(?<![a-z])({SHORT_NAMES})(?![a-z])|ecdsa|ecdh|eddsa|25519|(ed|x)[-_ ]?448|secp\d|nistp\d"
    r"|prime256|\bp-?(256|384|521)|elliptic|diffie|elgamal|sha[-_ ]?1(?!\d)|blowfish|arcfour"
    r"|desede|nacl|kyber|dilithium|sphincs|sntrup|xmss|ml[-_ ]?kem|mldsa|slhdsa"
)
GENERAL_WORD = re.compile(
    r"crypt|cipher|digest|hash|hmac|jw[tkse]|signature|signing|key[-_ ]?exchange|x\.?509"
    r"|(public|private)[-_ ]?key|certificate"
)


def draw(set_name: str) -> Iterator[Path]:
    packages = packages_of(set_name)
    for language in SUFFIXES:
        strata = [candidates(package) for package in packages if package.language == language]
        for stratum, count in enumerate((FILES_WITH_ALGORITHM, FILES_WITH_GENERAL_WORD)):
            turns = zip_longest(*(package[stratum] for package in strata))
            yield from [file for turn in turns for file in turn if file][:count]


def candidates(package: Package) -> tuple[list[Path], list[Path]]:
    """The files that name an algorithm, and those with only general words, in seeded order."""

    def rank(file: Path) -> bytes:
        path = file.relative_to(package.folder.parent)
        return hashlib.sha256(f"{SEED}/{path}".encode()).digest()

    named: list[Path] = []
    general: list[Path] = []
    seen = set()
    for file in sorted(source_files(package), key=rank):
        text = file.read_text(encoding="utf-8", errors="replace")
        lines = text.count("\n") + 1
        if text in seen or lines > MOST_LINES or len(text) / lines > MINIFIED_MEAN_LINE:
            continue
        seen.add(text)
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", text).lower()
        if ALGORITHM.search(words):
            named.append(file)
        elif GENERAL_WORD.search(words):
            general.append(file)
    return named, general


def source_files(package: Package) -> list[Path]:
    """Of a module that npm ships in several builds, only one: the TypeScript if it is there."""
    modules: dict[str, Path] = {}
    for suffix in SUFFIXES[package.language]:
        for file in sorted(package.folder.rglob(f"*{suffix}")):
            path = str(file.relative_to(package.folder))
            if file.is_symlink() or not file.is_file() or GENERATED.search(path):
                continue
            if package.language == "javascript":
                path = BUILD_PARTS.sub("", path.removesuffix(suffix))
            modules.setdefault(path, file)
    return list(modules.values())
