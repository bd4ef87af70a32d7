"""Fetches and unpacks the pinned packages. None of them is built or run."""

import os
import shutil
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from common import BenchmarkError
from common.processes import output_of

DATA = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qshield-sources"
DEBIAN_RELEASE = "bookworm"
FETCH_SECONDS = 600


@dataclass(frozen=True)
class Package:
    set_name: str
    language: str
    registry: str
    name: str
    version: str

    @property
    def folder(self) -> Path:
        name = f"{self.name}-{self.version}".strip("@").replace("/", "-").replace(":", "-")
        return CACHE / self.set_name / self.language / name


def rows_of(table: Path) -> list[list[str]]:
    lines = table.read_text().splitlines()
    return [line.split("\t") for line in lines if line and not line.startswith("#")]


def packages_of(set_name: str) -> list[Package]:
    packages = [Package(*row) for row in rows_of(DATA / "packages.tsv")]
    known = sorted({package.set_name for package in packages})
    if set_name not in known:
        raise BenchmarkError(f"packages.tsv has no set {set_name}. Use {' or '.join(known)}.")
    return [package for package in packages if package.set_name == set_name]


def fetch(set_name: str) -> Path:
    """Fetches what the cache lacks. The folder returned holds LANGUAGE/PACKAGE/."""
    for package in packages_of(set_name):
        if package.folder.exists():
            continue
        print(f"Fetching {package.name} {package.version}", file=sys.stderr)
        package.folder.parent.mkdir(parents=True, exist_ok=True)
        # Renamed into place, so that an interrupted run leaves no half of a package.
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            archive = download(package, Path(scratch))
            unpack(archive, Path(scratch, "unpacked")).rename(package.folder)
    return CACHE / set_name


def download(package: Package, scratch: Path) -> Path:
    name, version, folder = package.name, package.version, scratch
    match package.registry:
        case "pypi":
            pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
            command, pattern = [*pip, f"{name}=={version}"], "*.whl"
        case "npm":
            command, pattern = ["npm", "pack", "--ignore-scripts", f"{name}@{version}"], "*.tgz"
        case "crates":
            command = ["cargo", "info", "--registry=crates-io", f"{name}@{version}"]
            folder = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo")
            pattern = f"registry/cache/*/{name}-{version}.crate"
        case "debian":
            command, pattern = [*private_apt(), "download", f"{name}={version}"], "*.deb"
        case "debian-source":
            source = ["source", "--download-only", "--tar-only", "--only-source"]
            command, pattern = [*private_apt(), *source, f"{name}={version}"], "*.orig.tar.*"
        case other:
            raise BenchmarkError(f"{name} has the unknown registry {other}. Correct packages.tsv.")
    output_of(command, timeout=FETCH_SECONDS, cwd=scratch, quiet=True)
    # An upstream signature has the archive's name with a suffix, so it sorts later.
    archive = min(folder.glob(pattern), default=None)
    if not archive:
        raise BenchmarkError(f"fetching {name} left no {pattern}. Check its row in packages.tsv.")
    return archive


@cache
def private_apt() -> list[str]:
    """An apt-get that knows source packages, from the system's mirror but with its own lists."""
    query = ["indextargets", "--no-release-info", "--format=$(REPO_URI)"]
    mirrors = output_of(["apt-get", *query, f"Release: {DEBIAN_RELEASE}"]).split()
    if not mirrors:
        raise BenchmarkError(f"apt has no source for {DEBIAN_RELEASE}. Run this on Debian 12.")
    folder = CACHE / "apt"
    (folder / "lists/partial").mkdir(parents=True, exist_ok=True)
    lines = (f"{kind} {mirrors[0]} {DEBIAN_RELEASE} main\n" for kind in ("deb", "deb-src"))
    (folder / "sources.list").write_text("".join(lines))
    apt = ["apt-get", f"-oDir::Etc::SourceList={folder}/sources.list", "-oDir::Etc::SourceParts=-"]
    apt += [f"-oDir::State::Lists={folder}/lists", f"-oDir::Cache={folder}"]
    output_of([*apt, "update"], timeout=FETCH_SECONDS, quiet=True)
    return apt


def unpack(archive: Path, folder: Path) -> Path:
    """Returns the top of the sources, below the folders that only wrap them."""
    if archive.suffix == ".deb":
        output_of(["dpkg-deb", "--extract", archive, folder])
        folder /= "usr/share/gocode/src"
    elif archive.suffix == ".whl":
        shutil.unpack_archive(archive, folder, "zip")
    else:
        with tarfile.open(archive) as tar:
            tar.extractall(folder, (member for member in tar if member.isfile()), filter="data")
    while len(entries := list(folder.iterdir())) == 1 and entries[0].is_dir():
        folder = entries[0]
    return folder
