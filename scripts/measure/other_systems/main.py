"""Cross-builds for Windows and macOS, unoptimised, and runs the Windows build under Wine.

Files cross both ways between that and the Linux build. Nothing here can run the macOS build.
It needs root, micromamba, and Debian's debootstrap, gcc-mingw-w64-x86-64-win32 and nasm.
Wine has no network beyond itself.
"""

import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from common import REPOSITORY, BenchmarkError
from common.processes import Command, output_of
from common.setup import BUILD_SECONDS, build_qshield, debian_system, parser_with_binary

HERE = Path(__file__).parent
TOOLS = REPOSITORY / "target/cross-tools"
BUILDS = REPOSITORY / "target/cross"
WINDOWS, MACOS = "x86_64-pc-windows-gnu", "aarch64-apple-darwin"
ISOLATION = "unshare --net --mount --uts --pid --fork --mount-proc --kill-child"
# Only Apple's SDK has these, so their functions are left for the loader to find.
FRAMEWORKS = ["CoreFoundation", "Security", "SystemConfiguration"]
EMPTY_FRAMEWORK = """--- !tapi-tbd
tbd-version: 4
targets: [ arm64-macos ]
install-name: /System/Library/Frameworks/{0}.framework/Versions/A/{0}
...
"""


def from_conda_forge(name: str, *arguments: str) -> Path:
    if not (TOOLS / name).exists():
        create = "micromamba create -q -y --override-channels -c conda-forge -p"
        output_of([*create.split(), TOOLS / name, *arguments], timeout=BUILD_SECONDS)
    return TOOLS / name


def build(target: str, cargo: Command, *settings: str) -> Path:
    """Gives the folder that has the binary and the Python module."""
    command = [*cargo, "--locked", f"--target={target}", "-p=qshield", "-p=qshield-python"]
    environment = [f"CARGO_TARGET_DIR={BUILDS}", "CARGO_PROFILE_DEV_DEBUG=0", "CARGO_INCREMENTAL=0"]
    if not Path(output_of(["rustc", "--print=target-libdir", f"--target={target}"])).exists():
        # Rustup hasn't added the target. This is unstable, so it is only for checks.
        version = output_of(["rustc", "--version"]).split()[1]
        source = from_conda_forge("rust-src", "--no-deps", f"rust-src={version}")
        library = os.environ.get("RUST_SRC_PATH", source / "lib/rustlib/src/rust/library")
        environment += ["RUSTC_BOOTSTRAP=1", f"__CARGO_TESTS_ONLY_SRC_ROOT={library}"]
        command.append("-Zbuild-std")
    output_of(["env", *environment, *settings, *command], timeout=3 * BUILD_SECONDS, cwd=REPOSITORY)
    return BUILDS / target / "debug"


def check_macos() -> None:
    zig = TOOLS / "zig/bin"
    if not (zig / "cargo-zigbuild").exists():
        output_of([sys.executable, "-m", "venv", zig.parent])
        packages = ["ziglang==0.17.1", "cargo-zigbuild==0.24.1"]
        output_of([zig / "pip", "install", "--quiet", *packages], timeout=BUILD_SECONDS)
    for name in FRAMEWORKS:
        (folder := TOOLS / f"frameworks/{name}.framework").mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.tbd").write_text(EMPTY_FRAMEWORK.format(name))
    # exacl asks for this whenever it is built on Linux.
    (TOOLS / "frameworks/libacl.a").write_text("!<arch>\n")
    flags = f"-Lframework={TOOLS}/frameworks -Clink-arg=-undefined -Clink-arg=dynamic_lookup"
    flags += f" -Lnative={TOOLS}/frameworks"
    settings = [f"PATH={zig}:{os.environ['PATH']}", f"RUSTFLAGS={flags}"]
    built = build(MACOS, ["cargo-zigbuild", "zigbuild"], *settings)
    print(f"macOS: linked {built / 'qshield'} and its Python module", flush=True)


def check_windows(linux: Path) -> None:
    built = build(WINDOWS, ["cargo", "build"])
    python = from_conda_forge("windows-python", "--platform=win-64", "python=3.12")
    # Debian 12's Wine lacks a function that Rust's standard library calls.
    guest = debian_system("wine-guest", "trixie", "wine64,libz-mingw-w64")
    with TemporaryDirectory() as name:
        work = Path(name)
        shutil.copy(built / "qshield.exe", work)
        package = shutil.copytree(REPOSITORY / "python/qshield", work / "package/qshield")
        shutil.copy(built / "qshield_python.dll", package / "_native.pyd")
        on_linux: Command = [sys.executable, HERE / "checks.py", linux]
        print(output_of([*on_linux, work / "linux"], timeout=600), flush=True)
        wine: Command = ["bash", HERE / "wine.sh", guest, REPOSITORY, python, work]
        print(output_of([*ISOLATION.split(), *wine], timeout=BUILD_SECONDS), flush=True)
        print(output_of([*on_linux, work / "back", work / "windows"], timeout=600).splitlines()[-1])


def main() -> None:
    parser = parser_with_binary(__doc__)
    parser.add_argument("--only", choices=["windows", "macos"])
    options = parser.parse_args()
    if options.only != "macos":
        if os.geteuid() != 0:
            raise BenchmarkError("Wine runs in a chroot, which needs root; run this with sudo.")
        check_windows(options.binary or build_qshield())
    if options.only != "windows":
        check_macos()
