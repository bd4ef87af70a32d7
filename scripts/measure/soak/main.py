"""The run, and the verdict."""

import asyncio
import itertools
import resource
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

from common import BenchmarkError
from common.setup import build_qshield, install_peers, parser_with_binary

from .faults import FAULTS, Faults
from .fleet import SERVICES, Fleet
from .load import Load

# In a shorter run, memory is still warming up.
SETTLED_SECONDS = 300
MAX_GROWTH = 1.1
SPARE_MIB = 8
SPARE_DESCRIPTORS = 4
# A spare link closes after a minute.
IDLE_SECONDS = 90

Usage = dict[str, tuple[float, int]]
# Each with the number of open connections.
Samples = list[tuple[int, Usage]]


def main() -> None:
    parser = parser_with_binary("Soak a small fleet on loopback.")
    parser.add_argument("--connections", type=int, default=10_000, help="[default: 10000]")
    parser.add_argument("--seconds", type=int, default=600, help="[default: 600]")
    parser.add_argument("--seed", type=int, default=1, help="orders the faults [default: 1]")
    parser.add_argument(
        "--faults", nargs="+", choices=FAULTS, default=list(FAULTS), help="[default: all]"
    )
    arguments = parser.parse_args()
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit < arguments.connections + 1000:
        raise BenchmarkError("raise the limit on open files, or lower --connections.")
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    binary: Path = arguments.binary or build_qshield()
    install_peers("postgresql", "faketime")
    with tempfile.TemporaryDirectory() as folder:
        fleet = Fleet(binary, Path(folder), arguments.seconds)
        faults = asyncio.run(soak(fleet, arguments.connections, arguments.seed, arguments.faults))
    if faults:
        sys.exit("\n".join(["soak: FAILED", *faults]))


async def soak(fleet: Fleet, connections: int, seed: int, names: list[str]) -> list[str]:
    seconds = fleet.seconds
    load, samples = Load(longest_life=seconds / 3), Samples()
    faults = Faults(fleet, load, seed)
    done = faults.done

    def usage() -> Usage:
        return {name: fleet.usage(name) for name in fleet.single_nodes}

    try:
        await fleet.open()
        idle = usage()
        ports = itertools.cycle(SERVICES.values())
        clients = [
            # One in ten goes by the upstream that is killed.
            load.keep_a_connection(number, next(ports) + (number % 40 < 4), number % 40 < 4)
            for number in range(connections)
        ]
        everyone = asyncio.gather(*clients, faults.run(names))
        end = time.monotonic() + seconds
        while time.monotonic() < end and not everyone.done():
            await asyncio.sleep(seconds / 100)
            samples.append((load.open, usage()))
        load.is_over.set()
        await everyone
        end = time.monotonic() + IDLE_SECONDS
        while keeping(idle, usage()) and time.monotonic() < end:
            await asyncio.sleep(0.5)
        done["renewals"] = sum(fleet.log(name).count("renewed its") for name in fleet.single_nodes)
        return judge(load, done, samples) + judge_usage(samples, idle, usage(), seconds)
    finally:
        await fleet.close()


def judge(load: Load, done: Counter[str], samples: Samples) -> list[str]:
    faults = [f"{count} times, {fault}" for fault, count in load.faults.items()]
    faults += [f"it had no {what}; run it longer" for what, count in done.items() if not count]
    print(f"Open at once: {median(count for count, _ in samples):,.0f}")
    print(f"Finished: {load.finished:,}, with {load.checked_bytes / 2**20:,.0f} MiB checked")
    print(
        f"Lost to a killed upstream: {load.lost_to_a_kill:,}. Other faults: {load.faults.total()}"
    )
    if load.recoveries:
        print(f"Refused while clocks were wrong: {load.excused:,},", end=" ")
        print(f"the last {max(load.recoveries):.1f} s after a correction")
    print(", ".join(f"{what}: {count}" for what, count in done.items()))
    return faults


def judge_usage(samples: Samples, idle: Usage, last: Usage, seconds: int) -> list[str]:
    faults, size = [], len(samples) // 4
    quarters = [samples[index * size :][:size] for index in (1, 2, 3)]
    print("| Node | MiB in the second, third and last quarters | Descriptors before | After |")
    print("|---" * 4 + "|")
    for name in idle:
        before, between, after = (median(one[name][0] for _, one in part) for part in quarters)
        memory = f"{before:.0f}, {between:.0f}, {after:.0f}"
        print(f"| {name} | {memory} | {idle[name][1]} | {last[name][1]} |")
        if seconds >= SETTLED_SECONDS and after > before * MAX_GROWTH + SPARE_MIB:
            faults.append(f"{name}'s memory grew")
    return faults + [f"{name} kept descriptors" for name in keeping(idle, last)]


def keeping(idle: Usage, now: Usage) -> list[str]:
    return [name for name in idle if now[name][1] > idle[name][1] + SPARE_DESCRIPTORS]
