"""Builds the targets, gives each its seeds and a dictionary, and runs them in turn."""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import REPOSITORY

from . import seeds
from .mutation import mutations
from .seeds import SOURCES

WORK = REPOSITORY / "target/fuzz"
# Only one crate has `unsafe`, and it parses nothing, so a sanitizer and nightly Rust aren't needed.
BUILD = ["--sanitizer=none", "--features=targets", "--release", "--debug-assertions"]
BUILD += ["--codegen-units=16", f"--target-dir={WORK}"]
PROFILE = {"LTO": "false", "OPT_LEVEL": "2", "DEBUG": "0"}
MAX_INPUT_BYTES = 32768
QUICK_MUTATIONS = 200


def build_guided() -> Path:
    tool = WORK / "bin/cargo-fuzz"
    if not tool.exists():
        install = ["cargo", "install", "--locked", "--debug", f"--root={WORK}", "cargo-fuzz"]
        subprocess.run(install, check=True)
    profile = {f"CARGO_PROFILE_RELEASE_{key}": value for key, value in PROFILE.items()}
    subprocess.run(
        [str(tool), "build", *BUILD], cwd=REPOSITORY, env=os.environ | profile, check=True
    )
    return next(WORK.glob("*/release/qshield-fuzz"))


def build_plain() -> Path:
    """From the crates that `cargo test` has built, without coverage."""
    command = "cargo test --workspace --locked --features qshield-fuzz/targets --bin qshield-fuzz"
    flags = ["--no-run", "--message-format=json-render-diagnostics"]
    output = subprocess.check_output([*command.split(), *flags], cwd=REPOSITORY)
    built = (json.loads(line).get("executable") for line in output.splitlines())
    return Path(next(filter(None, built)))


def dictionary(target: str) -> str:
    """The short strings in a target's parsers, which libFuzzer can't see inside a `memcmp`."""
    files = [file for pattern in SOURCES[target] for file in REPOSITORY.glob(f"crates/{pattern}")]
    source = "".join(file.read_text() for file in files)
    strings = re.findall(r'"([ !#-\[\]-~]{2,32})"', source)
    fields = re.findall(r"^    (?:pub\S* )?(\w+): ", source, re.MULTILINE)
    words = {one for one in strings if one.count(" ") < 2} | set(fields)
    return "".join(f'"{word}"\n' for word in ["\\x0a--\\x0a", *sorted(words)])


def store(corpus: Path, inputs: seeds.Seeds) -> None:
    for target, content in inputs:
        (corpus / target).mkdir(parents=True, exist_ok=True)
        (corpus / target / hashlib.sha1(content).hexdigest()).write_bytes(content)


def run(program: Path, target: str, corpus: Path, scratch: Path, options: list[str]) -> bool:
    WORK.mkdir(parents=True, exist_ok=True)
    command = [str(program), *options, f"-max_len={MAX_INPUT_BYTES}"]
    command += [f"-artifact_prefix={WORK}/{target}-", str(corpus / target)]
    environment = os.environ | {"TMPDIR": str(scratch), "QSHIELD_FUZZ_TARGET": target}
    fuzzer = subprocess.run(command, env=environment, capture_output=True, check=False)
    log = fuzzer.stderr.decode(errors="replace")
    done = re.search(r"#(\d+)\s+DONE\s+(?:cov: (\d+))?", log)
    if fuzzer.returncode or not done:
        print(f"{target} failed:", *log.splitlines()[-60:], sep="\n", flush=True)
        return False
    edges = f" {int(done[2]):,} edges," if done[2] else ""
    print(f"{target}: {int(done[1]):,} inputs,{edges} no fault", flush=True)
    return True


def quick(program: Path, targets: list[str], scratch: Path) -> bool:
    def try_all(target: str) -> bool:
        own = {seed for name, seed in seeds.fixed() if name == target}
        inputs = (one for seed in own for one in [seed, *mutations(seed, QUICK_MUTATIONS)])
        with tempfile.TemporaryDirectory(dir=scratch) as corpus:
            store(Path(corpus), ((target, one) for one in inputs))
            return run(program, target, Path(corpus), scratch, ["-runs=0", "-timeout=120"])

    with ThreadPoolExecutor(2) as pool:
        return all(list(pool.map(try_all, targets)))


def guided(program: Path, targets: list[str], scratch: Path, options: argparse.Namespace) -> bool:
    if not options.binary:
        subprocess.run(["cargo", "build", "--locked"], cwd=REPOSITORY, check=True)
    binary = (options.binary or REPOSITORY / "target/debug/qshield").resolve()
    store(options.corpus, seeds.fixed())
    store(options.corpus, seeds.varying(binary, scratch))
    passed = []
    for target in targets:
        (words := scratch / "dictionary").write_text(dictionary(target))
        flags = [f"-max_total_time={options.seconds}", f"-dict={words}", "-timeout=20"]
        passed.append(run(program, target, options.corpus, scratch, flags))
    return all(passed)


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs the fuzz targets. It needs a C++ compiler.")
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(SOURCES)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="try only CI's fixed inputs")
    parser.add_argument("--seconds", type=int, default=300, help="for each (default: 300)")
    parser.add_argument("--corpus", type=Path, default=WORK / "corpus", help="where inputs stay")
    parser.add_argument("--program", type=Path, help="a qshield-fuzz to run (default: build one)")
    parser.add_argument("--binary", type=Path, help="a qshield to make seeds (default: build one)")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(SOURCES):
        parser.error(f"there is no target {unknown.pop()}")
    program = options.program or (build_plain() if options.quick else build_guided())
    targets = options.targets or list(SOURCES)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        if options.quick:
            passed = quick(program, targets, Path(scratch))
        else:
            passed = guided(program, targets, Path(scratch), options)
    sys.exit(0 if passed else 1)
