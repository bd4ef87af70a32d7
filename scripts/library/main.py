"""Builds and installs what is measured, and runs both parts."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from compare.toolkit import build_qshield

from .streams import compare_streams

ROOT = Path(__file__).resolve().parents[2]
# Its wheel for Python 3.11 carries liboqs. Under another version it would try to download that.
PEER = "quantum-safe-py[liboqs]==1.0.0"


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the library beside its peers.")
    parser.add_argument("--binary", type=Path, help="the qshield to measure [default: build it]")
    parser.add_argument("--only", choices=["python", "streams"], help="run just this part")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.only != "streams":
            compare_python(Path(name) / "venv")
        if options.only != "python":
            peers = subprocess.check_output([ROOT / "scripts/install-peers", "age"], text=True)
            binary = options.binary or build_qshield()
            compare_streams(binary, Path(peers.strip()) / "bin/age", Path(name))


def compare_python(venv: Path) -> None:
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    install = ["install", "--quiet", "--disable-pip-version-check", PEER]
    subprocess.run([venv / "bin/pip", *install, ROOT / "python"], check=True)
    subprocess.run([venv / "bin/python", "-m", "library.kem"], cwd=ROOT / "scripts", check=True)
