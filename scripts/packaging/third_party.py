#!/usr/bin/env python3
"""Lists the code that qshield's binaries contain, as licence notices or as a bill of materials."""

import argparse
import hashlib
import html
import json
import re
import subprocess
import sys
import tarfile
import tomllib
import uuid
from collections import defaultdict
from collections.abc import Iterator
from email import message_from_string
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

Json = dict[str, Any]

REPOSITORY = Path(__file__).resolve().parents[2]
LICENCE_FILE = re.compile(r"(?i)((un)?licen[cs]e|copying|copyright|notice)(?!.*\.(rs|c|h)$)")
# What a static link takes from the C toolchain.
STATIC_LIBRARIES = ["libc.a", "libgcc_eh.a"]
RELINKING = """This binary includes the GNU C Library, under the LGPL 2.1. To link qshield with
another version of it, run scripts/packaging/build-static in qshield's source."""


def output_of(*command: str) -> str:
    return subprocess.check_output(command, cwd=REPOSITORY, text=True).strip()


def purl(name: str, version: str) -> str:
    return f"pkg:cargo/{name}@{quote(version)}"


@cache
def crates() -> dict[str, Json]:
    host = output_of("rustc", "--print=host-tuple")
    flags = ["--locked", "--format-version=1", f"--filter-platform={host}"]
    packages = json.loads(output_of("cargo", "metadata", *flags))["packages"]
    return {purl(crate["name"], crate["version"]): crate for crate in packages}


def linked(package: str) -> dict[str, set[str]]:
    """Each crate in a package's binary, with those that it uses. The package comes first.

    `cargo metadata` would add what only tests, macros, build scripts and unused features need.
    """
    flags = ["--locked", "--edges=normal,no-proc-macro", "--prefix=depth", "--color=never"]
    graph: dict[str, set[str]] = {}
    path: list[str] = []
    tree = output_of("cargo", "tree", "--package", package, *flags)
    for depth, name, version in re.findall(r"(?m)^(\d+)(\S+) v(\S+)", tree):
        path[int(depth) :] = [crate := purl(name, version)]
        graph.setdefault(crate, set())
        if len(path) > 1:
            graph[path[-2]].add(crate)
    return graph


def toolchain_packages() -> list[str]:
    paths = (Path(output_of("cc", f"-print-file-name={name}")) for name in STATIC_LIBRARIES)
    return [output_of("dpkg-query", "-S", str(path.resolve())).split(":")[0] for path in paths]


def licences_of(crate: Json) -> Iterator[str]:
    """Those in its subfolders too, which cover the C libraries that it bundles."""
    files = sorted(Path(crate["manifest_path"]).parent.rglob("*"))
    found = [file for file in files if LICENCE_FILE.match(file.name) and file.is_file()]
    yield from (file.read_text(errors="replace") for file in found)
    if not found:
        authors = ", ".join(crate["authors"]) or f"the authors of {crate['name']}"
        yield f"Copyright {authors}. Licence: {crate['license']}. Source: {crate['repository']}"
        if "MIT" in crate["license"]:
            yield re.sub(r"(?m)^Copyright .*\n\n", "", (REPOSITORY / "LICENSE-MIT").read_text())
        if "Apache-2.0" in crate["license"]:
            yield (REPOSITORY / "LICENSE-APACHE").read_text()


def notices(package: str, is_static: bool) -> str:
    users: dict[str, list[str]] = defaultdict(list)
    if is_static:
        users[RELINKING].append("glibc")
        users[Path("/usr/share/common-licenses/LGPL-2.1").read_text()].append("glibc")
        for name in toolchain_packages():
            users[Path("/usr/share/doc", name, "copyright").read_text()].append(name)
    for crate in (crates()[name] for name in sorted(linked(package))):
        if crate["source"]:
            for text in licences_of(crate):
                users[text.strip()].append(f"{crate['name']} {crate['version']}")
    page = Path(output_of("rustc", "--print=sysroot"), "share/doc/rust/COPYRIGHT-library.html")
    text = html.unescape(re.sub(r"<[^>]*>", "", page.read_text()))
    users[re.sub(r"(\s*\n){3,}", "\n\n", text)].append("Rust's standard library")
    sections = (f"{'=' * 80}\n{', '.join(names)}\n\n{text}\n\n" for text, names in users.items())
    return "qshield includes code by others, under these licences.\n\n" + "".join(sections)


def crate_components(names: set[str]) -> Iterator[Json]:
    lock = tomllib.loads((REPOSITORY / "Cargo.lock").read_text())["package"]
    checksums = {purl(crate["name"], crate["version"]): crate.get("checksum") for crate in lock}
    for name in sorted(names):
        crate = crates()[name]
        component = library(crate["name"], crate["version"], name)
        # Older crates write SPDX's OR as a slash.
        component["licenses"] = [{"expression": re.sub(r" ?/ ?", " OR ", crate["license"])}]
        if checksums[name]:
            component["hashes"] = [{"alg": "SHA-256", "content": checksums[name]}]
        else:
            # It is ours. A crate of that name on crates.io would be someone else's.
            del component["purl"]
        yield component


def library(name: str, version: str, url: str) -> Json:
    return {"type": "library", "bom-ref": url, "name": name, "version": version, "purl": url}


def debian_component(status: str) -> Json:
    fields = message_from_string(status)
    name, version = fields["Package"], fields["Version"]
    system = output_of("sh", "-c", ". /etc/os-release && echo $ID")
    url = f"pkg:deb/{system}/{name}@{quote(version)}?arch={fields['Architecture']}"
    # Advisories name the source package, such as glibc.
    return library(name, version, f"{url}&upstream={quote(fields.get('Source', name).split()[0])}")


def packages_in_image(path: Path) -> Iterator[Json]:
    with tarfile.open(path) as image:
        [layer] = json.loads(read(image, "manifest.json"))[0]["Layers"]
        with tarfile.open(fileobj=image.extractfile(layer)) as files:
            for name in files.getnames():
                if "/dpkg/status.d/" in name:
                    yield debian_component(read(files, name))


def read(archive: tarfile.TarFile, name: str) -> str:
    file = archive.extractfile(name)
    assert file
    return file.read().decode()


def bill_of_materials(folder: Path) -> Json:
    """Each file of the release is a component, which depends on what it contains."""
    binary, module = linked("qshield"), linked("qshield-python")
    graph = {name: binary.get(name, set()) | module.get(name, set()) for name in binary | module}
    components = list(crate_components(set(graph)))
    rust = output_of("rustc", "--version").split()[1]
    std = library("rust-std", rust, f"pkg:generic/rust-std@{rust}")
    static = [debian_component(output_of("dpkg-query", "-s", one)) for one in toolchain_packages()]
    [image] = folder.glob("*-image-*.tar")
    contents = [
        ("*-linux-*.tar.gz", "application", binary, [std, *static]),
        ("*.deb", "application", binary, [std]),
        ("*.whl", "library", module, [std]),
        (image.name, "container", binary, [std, *packages_in_image(image)]),
        ("*.tgz", "file", {}, []),
    ]
    graph["release"] = set()
    for pattern, kind, its_crates, others in contents:
        [file] = folder.glob(pattern)
        hashes = [{"alg": "SHA-256", "content": hashlib.sha256(file.read_bytes()).hexdigest()}]
        components.append({"type": kind, "bom-ref": file.name, "name": file.name, "hashes": hashes})
        components.extend(other for other in others if other not in components)
        graph[file.name] = {*its_crates, *(other["bom-ref"] for other in others)}
        graph["release"].add(file.name)
    version = crates()[next(iter(binary))]["version"]
    release = {"type": "application", "bom-ref": "release", "name": "qshield", "version": version}
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.uuid4().urn,
        "version": 1,
        "metadata": {
            "timestamp": output_of("git", "log", "-1", "--format=%cI"),
            "component": release,
        },
        "components": components,
        "dependencies": [{"ref": name, "dependsOn": sorted(uses)} for name, uses in graph.items()],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    licences = commands.add_parser("notices", help="the licences of what a package links")
    licences.add_argument("package")
    licences.add_argument("--static", action="store_true", help="add the C library's")
    sbom = commands.add_parser("sbom", help="CycloneDX, for a folder of release files")
    sbom.add_argument("folder", type=Path)
    options = parser.parse_args()
    if options.command == "notices":
        sys.stdout.buffer.write(notices(options.package, options.static).encode())
    else:
        print(json.dumps(bill_of_materials(options.folder), indent=1))


main()
