"""Installs the Debian package in a throwaway systemd-nspawn guest, and checks it over two boots.

It needs root, debootstrap and systemd-container. The guest has no network beyond itself.
"""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from common import REPOSITORY, BenchmarkError
from common.processes import Command, output_of
from common.setup import BUILD_SECONDS, build_qshield, debian_system, parser_with_binary

HERE = Path(__file__).parent
# No procps, so that the package can't use /bin/kill without depending on it.
PACKAGES = "systemd,systemd-sysv,dbus,nftables,iproute2,logrotate,curl,busybox,adduser"
ISOLATION = "unshare --net --mount --uts --pid --fork --mount-proc --kill-child"
RUN_SECONDS = 1200
UNIT = """[Service]
ExecStart=/bin/bash /mnt/checks.sh
ExecStopPost=/bin/sh -c 'journalctl >/mnt/journal; systemctl --no-block poweroff'
StandardOutput=append:/mnt/results
StandardError=append:/mnt/results
"""


def build_package(binary: Path) -> Path:
    os.environ["DPKG_DEB_COMPRESSOR_TYPE"] = "none"
    script = REPOSITORY / "scripts/packaging/build-deb"
    return REPOSITORY / output_of([script, binary], timeout=BUILD_SECONDS, quiet=True)


def main() -> None:
    parser = parser_with_binary(__doc__)
    parser.add_argument("--package", type=Path, help="the .deb to check [default: build it]")
    options = parser.parse_args()
    if os.geteuid() != 0:
        raise BenchmarkError("booting a guest needs root; run this with sudo.")
    package = options.package or build_package(options.binary or build_qshield())
    base = debian_system("package-guest", "bookworm", PACKAGES)

    with TemporaryDirectory() as folder:
        (shared := Path(folder, "shared")).mkdir()
        shutil.copy(package, shared / "qshield.deb")
        shutil.copy(HERE / "checks.sh", shared)
        (shared / "checks.service").write_text(UNIT)
        boot: Command = [*ISOLATION.split(), "bash", HERE / "boot.sh", base, folder]
        output_of(boot, timeout=RUN_SECONDS, quiet=True)
        results = (shared / "results").read_text()
        print(results, end="", flush=True)
        if "FAILED" in results or not results.endswith("finished\n"):
            journal = shutil.copy(shared / "journal", REPOSITORY / "target/package-journal.txt")
            raise BenchmarkError(f"a check failed; the guest's journal is in {journal}.")
