"""Builds the targets, gives each its seeds and a dictionary, and runs them in turn."""

import argparse
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from common import REPOSITORY

from .seeds import SOURCES, seeds

WORK = REPOSITORY / "target/fuzz"
# Only one crate has `unsafe`, and it parses nothing, so a sanitizer and nightly Rust aren't needed.
BUILD = ["--sanitizer=none", "--features=targets", "--release", "--debug-assertions"]
BUILD += ["--codegen-units=16", f"--target-dir={WORK}"]
PROFILE = {"LTO": "false", "OPT_LEVEL": "2", "DEBUG": "0"}


def build() -> None:
    tool = WORK / "bin/cargo-fuzz"
    if not tool.exists():
        install = ["cargo", "install", "--locked", "--debug", f"--root={WORK}", "cargo-fuzz"]
        subprocess.run(install, check=True)
    profile = {f"CARGO_PROFILE_RELEASE_{key}": value for key, value in PROFILE.items()}
    subprocess.run(
        [str(tool), "build", *BUILD], cwd=REPOSITORY, env=os.environ | profile, check=True
    )


def dictionary(target: str) -> str:
    """The short strings in a target's parsers, which libFuzzer can't see inside a `memcmp`."""
    files = [file for pattern in SOURCES[target] for file in REPOSITORY.glob(f"crates/{pattern}")]
    source = "".join(file.read_text() for file in files)
    strings = re.findall(r'"([ !#-\[\]-~]{2,32})"', source)
    fields = re.findall(r"^    (?:pub\S* )?(\w+): ", source, re.MULTILINE)
    words = {one for one in strings if one.count(" ") < 2} | set(fields)
    return "".join(f'"{word}"\n' for word in ["\\x0a--\\x0a", *sorted(words)])


def run(target: str, seconds: int, scratch: Path) -> bool:
    (words := scratch / "dictionary").write_text(dictionary(target))
    options = [f"-max_total_time={seconds}", f"-dict={words}", "-timeout=20", "-max_len=32768"]
    program = next(WORK.glob(f"*/release/{target}"))
    options += [f"-artifact_prefix={WORK}/{target}-", str(WORK / "corpus" / target)]
    environment = os.environ | {"TMPDIR": str(scratch)}
    fuzzer = subprocess.run([program, *options], env=environment, capture_output=True, check=False)
    log = fuzzer.stderr.decode(errors="replace")
    done = re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", log)
    if fuzzer.returncode or not done:
        print(f"{target} failed:", *log.splitlines()[-60:], sep="\n", flush=True)
        return False
    print(f"{target}: {int(done[1]):,} inputs, {int(done[2]):,} edges, no fault", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs the fuzz targets. It needs a C++ compiler.")
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(SOURCES)} (default: all)")
    parser.add_argument("--seconds", type=int, default=300, help="for each (default: 300)")
    parser.add_argument("--binary", type=Path, help="a qshield to make seeds (default: build one)")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(SOURCES):
        parser.error(f"there is no target {unknown.pop()}")
    build()
    if not options.binary:
        subprocess.run(["cargo", "build", "--locked"], cwd=REPOSITORY, check=True)

    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        binary = (options.binary or REPOSITORY / "target/debug/qshield").resolve()
        for target, seed in seeds(binary, Path(scratch)):
            (corpus := WORK / "corpus" / target).mkdir(parents=True, exist_ok=True)
            (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
        passed = [run(one, options.seconds, Path(scratch)) for one in options.targets or SOURCES]
    sys.exit(0 if all(passed) else 1)
