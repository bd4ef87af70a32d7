"""The programs: a control plane, a pair of nodes on TLS and a pair on a link, and two upstreams."""

import asyncio
import os
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from contextlib import suppress
from pathlib import Path

from common import BenchmarkError

# An address of this run's own, and ports below the kernel's, so that a restart finds its port free.
HOST = "127.{}.{}.{}".format(*(os.getpid() | 1 << 23).to_bytes(3))
PLANE, STEADY, DOOMED = 20000, 20001, 20002
# Each pair's first port. Its second listeners go to the upstream that is killed, and fail over.
PAIRS = {"tls": 20010, "link": 20020}
START_SECONDS = 60


class Fleet:
    def __init__(self, binary: Path, folder: Path, certificate_seconds: int) -> None:
        self.folder = folder
        self.qshield = [str(binary), "--home"]
        self.running: dict[str, Process] = {}
        lifetime = f"--certificate-lifetime={certificate_seconds}s"
        backend = [sys.executable, str(Path(__file__).with_name("backend.py")), HOST]
        self.commands = {
            "plane": [*self.qshield, "plane", "control", "serve", f"--listen={HOST}:{PLANE}", lifetime],
            "steady": [*backend, str(STEADY)],
            "doomed": [*backend, str(DOOMED)],
        }  # fmt: skip
        self.nodes: list[str] = []

    async def open(self) -> None:
        for name in list(self.commands):
            await self.start(name)
        for pair, port in PAIRS.items():
            link = f"link = {str(pair == 'link').lower()}"
            upstreams = [f"'{HOST}:{STEADY}'", f"['{HOST}:{DOOMED}', '{HOST}:{STEADY}']"]
            serve = connect = "access_log = 'off'\n"
            for index, to in enumerate(upstreams):
                front, middle = f"'{HOST}:{port + index}'", f"'{HOST}:{port + index + 2}'"
                serve += f"[[serve]]\nlisten = {middle}\nto = {to}\nallow = '*'\n{link}\n"
                connect += f"[[connect]]\nlisten = {front}\nto = {middle}\n{link}\n"
                connect += f"server_name = '{pair}-server'\n"
            await self.enrol(f"{pair}-server", serve)
            await self.enrol(f"{pair}-client", connect)

    async def enrol(self, name: str, settings: str) -> None:
        (self.folder / f"{name}.toml").write_text(settings)
        token = await self.control("invite", "--name", name)
        self.commands[name] = [*self.qshield, name, "run", f"{name}.toml", "--join", token.strip()]
        await self.start(name)
        self.nodes.append(name)

    async def start(self, name: str) -> None:
        log = self.folder / f"{name}.log"
        with log.open("wb") as file:
            self.running[name] = process = await asyncio.create_subprocess_exec(
                *self.commands[name], cwd=self.folder, stdin=DEVNULL, stdout=file, stderr=file
            )
        async with asyncio.timeout(START_SECONDS):
            while "listening on" not in self.log(name):
                if process.returncode is not None:
                    raise BenchmarkError(f"{name} didn't start:\n{self.log(name)}")
                await asyncio.sleep(0.02)

    async def kill(self, name: str) -> None:
        process = self.running.pop(name)
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()

    async def close(self) -> None:
        for name in list(self.running):
            await self.kill(name)

    async def control(self, *arguments: str) -> str:
        command = [*self.qshield, "plane", "control", *arguments]
        process = await asyncio.create_subprocess_exec(
            *command, cwd=self.folder, stdout=PIPE, stderr=PIPE
        )
        output, errors = await process.communicate()
        if process.returncode:
            raise BenchmarkError(f"`control {arguments[0]}` failed:\n{errors.decode()}")
        return output.decode()

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def usage(self, name: str) -> tuple[float, int]:
        """Resident MiB, and open descriptors."""
        if self.running[name].returncode is not None:
            raise BenchmarkError(f"{name} ended:\n{self.log(name)}")
        folder = Path(f"/proc/{self.running[name].pid}")
        pages = int((folder / "statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGESIZE") / 2**20, len(os.listdir(folder / "fd"))
