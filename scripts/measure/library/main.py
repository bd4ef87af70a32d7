"""Builds and installs what is measured, and runs both parts."""

import subprocess
import sys
import tempfile
from pathlib import Path

from common import REPOSITORY
from common.setup import build_qshield, install_peers, parser_with_binary

from .streams import compare_streams

# Its wheel for Python 3.11 carries liboqs. Under another version it would try to download that.
PEER = "quantum-safe-py[liboqs]==1.0.0"


def main() -> None:
    parser = parser_with_binary("Time the library beside its peers.")
    parser.add_argument("--only", choices=["python", "streams"], help="run just this part")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.only != "streams":
            compare_python(Path(name) / "venv")
        if options.only != "python":
            binary = options.binary or build_qshield()
            compare_streams(binary, install_peers("age") / "bin/age", Path(name))


def compare_python(venv: Path) -> None:
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    install = ["install", "--quiet", "--disable-pip-version-check", PEER]
    subprocess.run([venv / "bin/pip", *install, REPOSITORY / "python"], check=True)
    subprocess.run(
        [venv / "bin/python", "-m", "library.kem"], cwd=REPOSITORY / "scripts/measure", check=True
    )
