"""Times a reload, and measures memory, as the listeners or routes in a file grow tenfold."""

import re
import signal
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from common import BenchmarkError
from common.processes import Process, output_of, started
from common.setup import build_qshield, parser_with_binary

COUNTS = [500, 5000]
FILES = 'cert = "a.crt"\nkey = "a.key"\n'
CLIENTS = 'client_ca = "a.crt"\nallow = "c{0}.test"\n'
TABLES = {
    "listeners": '[[serve]]\nlisten = "unix:{0}.sock"\nlabel = "l{0}"\nto = 9\n' + FILES,
    "listeners, local CA": '[[serve]]\nlisten = "unix:{0}.sock"\nto = 9\n',
    "connect listeners": '[[connect]]\nlisten = 0\nto = "127.0.0.1:9"\nca = "a.crt"\n' + FILES,
    "routes": '[[serve.route]]\nsni = "r{0}.test"\nto = 9\n' + FILES + CLIENTS,
}
PATIENCE_SECONDS = 600


def wait_for(gateway: Process, text: str, count: int) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while gateway.log.read_text().count(text) < count:
        if gateway.popen.poll() is not None or time.monotonic() > deadline:
            raise BenchmarkError(gateway.describe())
        time.sleep(0.1)


def settled_cpu(gateway: Process) -> float:
    """Includes the work that goes on after the log's line."""
    before = -1.0
    while (now := gateway.cpu_seconds()) - before > 0.005:
        before = now
        time.sleep(0.2)
    return now


def measure(binary: Path, folder: Path, kind: str, count: int) -> str:
    head, listeners = ("[[serve]]\nlisten = 0\n", 1) if kind == "routes" else ("", count)
    (folder / "q.toml").write_text(head + "".join(map(TABLES[kind].format, range(count))))
    command: list[str | Path] = [binary, "run", folder / "q.toml", "--home", folder]
    with started(command, folder / "gateway.log", core=0) as gateway:
        wait_for(gateway, "listening on", listeners)
        start, resident = settled_cpu(gateway), gateway.resident_kib() >> 10
        gateway.popen.send_signal(signal.SIGHUP)
        wait_for(gateway, "reloaded", 1)
        reload = settled_cpu(gateway) - start
        status = Path(f"/proc/{gateway.popen.pid}/status").read_text()
        peak = int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) >> 10
    return f"| {count} {kind} | {start:.2f} | {reload:.2f} | {resident} | {peak} |"


def main() -> None:
    parser = parser_with_binary(__doc__)
    parser.add_argument("--kind", choices=TABLES, action="append", help="[default: each]")
    options = parser.parse_args()
    binary = options.binary or build_qshield()
    print("| File | CPU seconds to start | To reload | MiB after the start | Peak MiB |")
    print("|---|---|---|---|---|")
    with TemporaryDirectory() as name:
        folder = Path(name)
        for step in (
            "init --dir ca --root-algorithm ML-DSA-65",
            "issue --dir ca --usage both --name a.test --out a",
        ):
            output_of([binary, "ca", *step.split()], cwd=folder, quiet=True)
        for kind in options.kind or TABLES:
            for count in COUNTS:
                print(measure(binary, folder, kind, count), flush=True)
