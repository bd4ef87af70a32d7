"""The clients. Each holds a connection for a while, checks every byte of it, and opens another."""

import asyncio
import hashlib
import random
import time
from collections import Counter
from dataclasses import dataclass, field

from .fleet import HOST

PAYLOAD = random.Random(1).randbytes(1 << 20)
SIZES = {100: 70, 16_000: 28, 300_000: 2}
EXCHANGES_IN_A_LIFE = 8
PATIENCE = 60


@dataclass
class Load:
    longest_life: float
    is_over: asyncio.Event = field(default_factory=asyncio.Event)
    killed: set[int] = field(default_factory=set)
    last_kill: float = 0
    # While clocks are wrong, a new connection may fail. One that is open may not.
    excused_until: float = 0
    last_excused: float = 0
    excused: int = 0
    recoveries: list[float] = field(default_factory=list)
    open: int = 0
    finished: int = 0
    checked_bytes: int = 0
    lost_to_a_kill: int = 0
    faults: Counter[str] = field(default_factory=Counter)

    async def keep_a_connection(self, seed: int, port: int, may_be_killed: bool) -> None:
        chance = random.Random(seed)
        await asyncio.sleep(chance.uniform(0, self.longest_life / 4))
        while not self.is_over.is_set():
            began, upstream = time.monotonic(), list[int]()
            try:
                await self.live(chance, port, upstream)
                self.finished += 1
            except (OSError, EOFError, TimeoutError) as error:
                # One with no greeting yet may have been in the killed upstream's backlog.
                was_near = may_be_killed and not upstream and began < self.last_kill + 1
                if was_near or self.killed.intersection(upstream):
                    self.lost_to_a_kill += 1
                elif not upstream and time.monotonic() < self.excused_until:
                    self.excused, self.last_excused = self.excused + 1, time.monotonic()
                    await asyncio.sleep(1)
                else:
                    self.faults[f"port {port}: {error!r:.100}"] += 1
                    await asyncio.sleep(1)

    async def live(self, chance: random.Random, port: int, upstream: list[int]) -> None:
        reader, writer = await asyncio.open_connection(HOST, port)
        self.open += 1
        try:
            async with asyncio.timeout(PATIENCE):
                upstream.append(int(await reader.readuntil()))
            for _ in range(chance.randint(1, EXCHANGES_IN_A_LIFE)):
                size = chance.randint(1, chance.choices(list(SIZES), list(SIZES.values()))[0])
                start = chance.randrange(len(PAYLOAD) - size)
                writer.write(sent := PAYLOAD[start : start + size])
                async with asyncio.timeout(PATIENCE):
                    echoed = await reader.readexactly(size)
                if hashlib.sha256(echoed).digest() != hashlib.sha256(sent).digest():
                    self.faults[f"port {port}: bytes were altered"] += 1
                self.checked_bytes += size
                await asyncio.sleep(chance.uniform(0, self.longest_life / EXCHANGES_IN_A_LIFE))
                if self.is_over.is_set():
                    break
            writer.write_eof()
            async with asyncio.timeout(PATIENCE):
                if await reader.read():
                    self.faults[f"port {port}: bytes were added"] += 1
        finally:
            self.open -= 1
            writer.close()
