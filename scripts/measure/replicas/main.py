"""The run, and its tables."""

import asyncio
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from common import BenchmarkError
from common.setup import build_qshield, parser_with_binary

from .fleet import Fleet, Program

CHURNING_AT_ONCE = 8
ONE_KILLED_IN = 10
ROLLOUTS = 10
# Over the default --replica-timeout.
DROP_SECONDS = 90
# Past the time over which a rollout's control channels reconnect.
SETTLE_SECONDS = 3


def main() -> None:
    parser = parser_with_binary("Start replicas at once, and then let many come and go.")
    parser.add_argument("--replicas", type=int, default=100, help="[default: 100]")
    parser.add_argument("--churn", type=int, default=10_000, help="[default: 10000]")
    arguments = parser.parse_args()
    binary: Path = arguments.binary or build_qshield()
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(run(binary, Path(folder), arguments.replicas, arguments.churn))


async def run(binary: Path, home: Path, count: int, churn: int) -> None:
    fleet, service = Fleet(binary, home), await asyncio.start_server(echo, "127.0.0.1", 0)
    try:
        plane = await fleet.start("control", "serve", "--listen=0")
        web, app = [
            (await fleet.control("invite", "--name", name, "--replicas"))["token"]
            for name in ("web", "app")
        ]
        port = service.sockets[0].getsockname()[1]
        serve = ["serve", "--listen=0", f"--to={port}", "--allow=app", "--join", web]
        began, cpu = time.monotonic(), plane.cpu_seconds()
        servers = await asyncio.gather(*(fleet.start(*serve) for _ in range(count)))
        elapsed = time.monotonic() - began
        await fleet.wait_for_nodes(count, DROP_SECONDS)
        cpu, own = plane.cpu_seconds() - cpu, sum(one.cpu_seconds() for one in servers)
        print(f"{count} replicas were serving {elapsed:.1f} s after the first was started.")
        print(f"Each cost the control plane {cpu / count * 1000:.0f} ms of CPU,", end=" ")
        print(f"and used {own / count * 1000:.0f} ms itself.")
        print(f"A single node cost it {await single_node_cost(fleet, plane, home):.0f} ms.\n")

        before = await costs(fleet, plane, home, count)
        numbers = iter(range(churn))

        async def come_and_go() -> None:
            for number in numbers:
                to = f"--to={servers[number % count].address}"
                client = await fleet.start(
                    "connect", "--listen=0", to, "--server-name=web", "--join", app
                )
                await check_echo(client.address)
                await fleet.stop(client, kill=number % ONE_KILLED_IN == 0)
                if number % 1000 == 999:
                    print(f"{number + 1:,} have come and gone", file=sys.stderr)

        await asyncio.gather(*(come_and_go() for _ in range(CHURNING_AT_ONCE)))
        await fleet.wait_for_nodes(count, DROP_SECONDS)
        after = await costs(fleet, plane, home, count)
        print(f"| With {count} replicas | Before | After {churn:,} have come and gone |")
        print("|---|---|---|")
        for measure, value in before.items():
            print(f"| {measure} | {value:,.0f} | {after[measure]:,.0f} |")
    finally:
        service.close()
        await fleet.close()


async def single_node_cost(fleet: Fleet, plane: Program, home: Path) -> float:
    """The control plane's CPU in ms, as the median of five that enrol one after another."""
    samples, names = [], [f"single-{number}" for number in range(5)]
    for name in names:
        token = (await fleet.control("invite", "--name", name))["token"]
        cpu = plane.cpu_seconds()
        node = await fleet.start("serve", "--listen=0", f"--home={home / name}", "--join", token)
        samples.append((plane.cpu_seconds() - cpu) * 1000)
        await fleet.stop(node)
    await fleet.control("remove", *names)
    return median(samples)


async def costs(fleet: Fleet, plane: Program, home: Path, count: int) -> dict[str, float]:
    with closing(sqlite3.connect(f"file:{home}/control/control.db?mode=ro", uri=True)) as database:
        names = database.execute("SELECT name FROM sqlite_schema WHERE type = 'table'").fetchall()
        # The rollouts that are timed add rows to these.
        counted = {name for (name,) in names} - {"revisions", "progress", "audit"}
        rows = sum(database.execute(f"SELECT COUNT(*) FROM {one}").fetchone()[0] for one in counted)
    times, cpu = [], []
    for number in range(ROLLOUTS):
        used = plane.cpu_seconds()
        applied = await fleet.control("apply", ["hqc", "post-quantum"][number % 2])
        cpu.append((plane.cpu_seconds() - used) * 1000)
        if applied["confirmed"] != count:
            raise BenchmarkError(f"only {applied['confirmed']} of {count} confirmed a rollout.")
        times.append(applied["elapsed_ms"])
        await asyncio.sleep(SETTLE_SECONDS)
        await fleet.wait_for_nodes(count, DROP_SECONDS)
    return {
        "A revision, in bytes": (home / "control/last-revision.json").stat().st_size,
        "A rollout, in ms": median(times),
        "The control plane's CPU for it and its preview, in ms": median(cpu),
        "Rows in the database, apart from revisions and the audit log": rows,
    }


async def echo(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    writer.write(await reader.read())
    writer.close()


async def check_echo(address: str) -> None:
    host, port = address.split(":")
    reader, writer = await asyncio.open_connection(host, port)
    writer.write(b"ping")
    writer.write_eof()
    if await reader.read() != b"ping":
        raise BenchmarkError("a connection through two replicas lost its bytes.")
    writer.close()
