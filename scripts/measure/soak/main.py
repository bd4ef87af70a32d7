"""The run, the disturbances, and the verdict."""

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
from common.setup import build_qshield, parser_with_binary

from .fleet import PAIRS, Fleet
from .load import Load

POLICIES = ["cnsa2", "hqc", "hybrid", "post-quantum"]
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
    arguments = parser.parse_args()
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit < arguments.connections + 1000:
        raise BenchmarkError("raise the limit on open files, or lower --connections.")
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    binary: Path = arguments.binary or build_qshield()
    with tempfile.TemporaryDirectory() as folder:
        fleet = Fleet(binary, Path(folder), max(20, arguments.seconds // 4))
        faults = asyncio.run(soak(fleet, arguments.connections, arguments.seconds))
    if faults:
        sys.exit("\n".join(["soak: FAILED", *faults]))


async def soak(fleet: Fleet, connections: int, seconds: int) -> list[str]:
    load, done, samples = Load(longest_life=seconds / 3), Counter[str](), Samples()

    def usage() -> Usage:
        return {name: fleet.usage(name) for name in fleet.nodes}

    try:
        await fleet.open()
        idle = usage()
        ports = itertools.cycle(PAIRS.values())
        clients = [
            # One in ten goes by the upstream that is killed.
            load.keep_a_connection(seed, next(ports) + (seed % 20 < 2), seed % 20 < 2)
            for seed in range(connections)
        ]
        everyone = asyncio.gather(*clients, disturb(fleet, load, seconds, done))
        end = time.monotonic() + seconds
        while time.monotonic() < end and not everyone.done():
            await asyncio.sleep(seconds / 100)
            samples.append((load.open, usage()))
        load.is_over.set()
        await everyone
        end = time.monotonic() + IDLE_SECONDS
        while keeping(idle, usage()) and time.monotonic() < end:
            await asyncio.sleep(0.5)
        done["renewals"] = sum(fleet.log(name).count("renewed its") for name in fleet.nodes)
        return judge(load, done, samples) + judge_usage(samples, idle, usage(), seconds)
    finally:
        await fleet.close()


async def disturb(fleet: Fleet, load: Load, seconds: int, done: Counter[str]) -> None:
    for policy in itertools.cycle(POLICIES):
        # With a drain that outlasts any connection, none may fail for a policy's sake.
        file = fleet.folder / f"soak-{policy}.toml"
        file.write_text(f"extends = '{policy}'\ndrain = '{seconds}s'\n")
        await fleet.control("apply", str(file), "--timeout=2m")
        done["rollouts"] += 1
        for name in ("doomed", "plane"):
            await asyncio.sleep(seconds / 30)
            if load.is_over.is_set():
                return
            if name == "doomed":
                load.killed.add(fleet.running[name].pid)
                load.last_kill = time.monotonic()
            await fleet.kill(name)
            await asyncio.sleep(seconds / 100)
            await fleet.start(name)
            done["kills of the control plane" if name == "plane" else "kills of an upstream"] += 1


def judge(load: Load, done: Counter[str], samples: Samples) -> list[str]:
    faults = [f"{count} times, {fault}" for fault, count in load.faults.items()]
    faults += [f"it had no {what}; run it longer" for what, count in done.items() if not count]
    print(f"Open at once: {median(count for count, _ in samples):,.0f}")
    print(f"Finished: {load.finished:,}, with {load.checked_bytes / 2**20:,.0f} MiB checked")
    print(
        f"Lost to a killed upstream: {load.lost_to_a_kill:,}. Other faults: {load.faults.total()}"
    )
    print(", ".join(f"{count} {what}" for what, count in done.items()))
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
