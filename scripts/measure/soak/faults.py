"""What goes wrong during a run. Each fault is followed by a rollout that every node must confirm."""

import asyncio
import itertools
import json
import math
import random
import signal
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress

from common import BenchmarkError

from .fleet import HOST, PLANES, SERVICES, Fleet
from .load import PAYLOAD, Load

POLICIES = ["cnsa2", "hqc", "hybrid", "post-quantum"]
CLOCK_JUMPS = ["+3h", "+4d", "+2y", "-3h", "-4d", "-2y"]
JUMP_SECONDS = 6
# After a clock is corrected, new connections must work again within this time.
RECOVERY_SECONDS = 30
STALLED_CLIENTS = 100


class Faults:
    def __init__(self, fleet: Fleet, load: Load, seed: int) -> None:
        self.fleet, self.load, self.chance = fleet, load, random.Random(seed)
        self.policies = itertools.cycle(POLICIES)
        self.done = Counter[str]()

    async def run(self, names: list[str]) -> None:
        """Goes through all of them, each time in another order."""
        self.done.update(dict.fromkeys(names, 0))
        while True:
            for name in self.chance.sample(names, len(names)):
                await asyncio.sleep(self.fleet.seconds / 100)
                if self.load.is_over.is_set():
                    return
                await FAULTS[name](self)
                await self.roll_out()
                self.done[name] += 1

    async def roll_out(self) -> None:
        # With a drain that outlasts any connection, none may fail for a policy's sake.
        file = self.fleet.folder / f"soak-{(policy := next(self.policies))}.toml"
        file.write_text(f"extends = '{policy}'\ndrain = '{self.fleet.seconds}s'\n")
        applied = json.loads(
            await self.fleet.control("apply", str(file), "--timeout=1m", "--format=json")
        )
        # One that was stopped may have exited while it had no control plane to tell.
        for node in applied["waiting"]:
            if any(node["name"] in self.fleet.log(name) for name in self.fleet.replicas):
                raise BenchmarkError(f"a rollout went on without {node['name']}, which is running.")
        self.done["rollouts"] += 1

    async def restart(self, name: str) -> None:
        await self.fleet.kill(name)
        await asyncio.sleep(self.fleet.seconds / 100)
        await self.fleet.start(name)

    async def kill_upstream(self) -> None:
        self.load.killed.add(self.fleet.running["doomed"].pid)
        self.load.last_kill = time.monotonic()
        await self.restart("doomed")

    async def kill_control_plane(self) -> None:
        await self.restart(self.chance.choice(list(PLANES)))

    async def upgrade(self) -> None:
        name = self.chance.choice(self.fleet.replicas)
        before = self.fleet.log(name).count("upgraded")
        self.fleet.running[name].send_signal(signal.SIGUSR2)
        await self.fleet.wait_for(name, "upgraded", before + 1)

    async def replace_replica(self) -> None:
        name = self.chance.choice([one for one in self.fleet.replicas if "server" in one])
        self.fleet.running[name].terminate()
        await self.fleet.wait_for(name, "stopping")
        await asyncio.sleep(self.fleet.seconds / 100)
        await self.fleet.start(name)

    async def jump_clocks(self) -> None:
        self.load.excused_until = math.inf
        self.fleet.set_clock(self.chance.choice(CLOCK_JUMPS))
        await asyncio.sleep(JUMP_SECONDS)
        self.fleet.set_clock("+0")
        corrected = time.monotonic()
        self.load.excused_until = corrected + RECOVERY_SECONDS
        await asyncio.sleep(RECOVERY_SECONDS)
        self.load.recoveries.append(max(0, self.load.last_excused - corrected))

    async def silence_database(self) -> None:
        self.fleet.database.is_silent = True
        before = self.fleet.log("plane").count("taking nodes")
        await self.roll_out()
        await self.fleet.wait_for("plane", "sending nodes", before + 1)
        self.fleet.database.is_silent = False
        await self.fleet.wait_for("plane", "taking nodes", before + 1)

    async def fail_database_over(self) -> None:
        await self.fleet.database.fail_over()

    async def stall_clients(self) -> None:
        """They send all that they can, and read nothing."""

        async def stall(port: int) -> None:
            with suppress(OSError, TimeoutError):
                _, writer = await asyncio.open_connection(HOST, port)
                try:
                    async with asyncio.timeout(self.fleet.seconds / 30):
                        while True:
                            writer.write(PAYLOAD[: 1 << 16])
                            await writer.drain()
                finally:
                    writer.transport.abort()

        ports = self.chance.choices(list(SERVICES.values()), k=STALLED_CLIENTS)
        await asyncio.gather(*map(stall, ports))


FAULTS: dict[str, Callable[[Faults], Awaitable[None]]] = {
    "upstream-kill": Faults.kill_upstream,
    "control-plane-kill": Faults.kill_control_plane,
    "upgrade": Faults.upgrade,
    "replica-change": Faults.replace_replica,
    "clock-jump": Faults.jump_clocks,
    "database-silence": Faults.silence_database,
    "database-failover": Faults.fail_database_over,
    "stalled-clients": Faults.stall_clients,
}
