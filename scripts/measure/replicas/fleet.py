"""A control plane and its replicas, each a real process."""

import asyncio
import json
import time
from asyncio.subprocess import DEVNULL, PIPE, Process
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import BenchmarkError

START_SECONDS = 60


@dataclass
class Program:
    process: Process
    address: str
    # It reads the rest of the log, so that the pipe never fills.
    log: asyncio.Task[bytes]

    def cpu_seconds(self) -> float:
        # Linux's encoding of clock_getcpuclockid(3), which Python lacks.
        return time.clock_gettime_ns(~self.process.pid << 3 | 2) / 1e9


class Fleet:
    def __init__(self, binary: Path, home: Path) -> None:
        self.qshield = [str(binary), "--home", str(home)]
        self.running: set[Process] = set()

    async def start(self, *arguments: str) -> Program:
        """Returns once it listens."""
        process = await asyncio.create_subprocess_exec(
            *self.qshield, *arguments, stdin=DEVNULL, stdout=DEVNULL, stderr=PIPE
        )
        self.running.add(process)
        assert process.stderr
        said = ""
        async with asyncio.timeout(START_SECONDS):
            while line := (await process.stderr.readline()).decode():
                if "listening on " in line:
                    address = line.split("listening on ")[1].split()[0]
                    return Program(process, address, asyncio.create_task(process.stderr.read()))
                said += line
        raise BenchmarkError(f"`{arguments[0]}` didn't start:\n{said}")

    async def stop(self, program: Program, *, kill: bool = False) -> str:
        """Gives the rest of its log."""
        (program.process.kill if kill else program.process.terminate)()
        await program.process.wait()
        self.running.remove(program.process)
        return (await program.log).decode()

    async def close(self) -> None:
        for process in self.running:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def control(self, *arguments: str) -> Any:
        process = await asyncio.create_subprocess_exec(
            *self.qshield, "control", *arguments, "--format=json", stdout=PIPE, stderr=PIPE
        )
        output, errors = await process.communicate()
        if process.returncode:
            raise BenchmarkError(f"`control {arguments[0]}` failed:\n{errors.decode()}")
        return json.loads(output)

    async def wait_for_nodes(self, count: int, seconds: int) -> None:
        """Until exactly this many are listed, and all are online and current."""
        async with asyncio.timeout(seconds):
            while True:
                nodes = (await self.control("nodes"))["nodes"]
                if len(nodes) == count and all(one["online"] and one["current"] for one in nodes):
                    return
                await asyncio.sleep(0.5)
