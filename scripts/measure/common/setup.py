"""Builds qshield and installs its peers."""

import json
import shutil
from argparse import ArgumentParser
from pathlib import Path

from common import REPOSITORY
from common.processes import output_of

BUILD_SECONDS = 3600


def parser_with_binary(description: str) -> ArgumentParser:
    parser = ArgumentParser(description=description)
    parser.add_argument(
        "--binary",
        type=lambda text: Path(text).resolve(),
        help="the qshield to measure [default: build it]",
    )
    return parser


def build_qshield() -> Path:
    output_of(["cargo", "build", "--release", "--locked"], timeout=BUILD_SECONDS, cwd=REPOSITORY)
    metadata = output_of(["cargo", "metadata", "--no-deps", "--format-version=1"], cwd=REPOSITORY)
    return Path(json.loads(metadata)["target_directory"]) / "release/qshield"


def install_peers(*names: str) -> Path:
    return Path(output_of([REPOSITORY / "scripts/ci/install-peers", *names], timeout=BUILD_SECONDS))


def debian_system(name: str, release: str, packages: str) -> Path:
    """A root folder, which is kept for the next run."""
    root = REPOSITORY / "target" / name
    if not root.exists():
        draft = root.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        bootstrap = ["debootstrap", "--variant=minbase", f"--include={packages}"]
        output_of([*bootstrap, release, draft], timeout=BUILD_SECONDS)
        draft.rename(root)
    return root
