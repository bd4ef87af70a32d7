"""The programs: two control planes, four services with their clients, and two upstreams."""

import asyncio
import os
import shutil
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from contextlib import suppress
from pathlib import Path

from common import BenchmarkError, echo_server
from common.postgresql import RELAY_PORTS, SERVER_PORTS, Database

# An address of this run's own, and ports below the kernel's, so that a restart finds its port free.
HOST = "127.{}.{}.{}".format(*(os.getpid() | 1 << 23).to_bytes(3))
# The first reaches the database through the relays.
PLANES = {"plane": 20000, "other-plane": 20007}
STEADY, DOOMED = 20001, 20002
# Each service's first port. Its second listeners go to the upstream that is killed, and fail over.
SERVICES = {"tls": 20010, "link": 20020, "tls-replicas": 20030, "link-replicas": 20040}
START_SECONDS = 60


class Fleet:
    def __init__(self, binary: Path, folder: Path, seconds: int) -> None:
        self.folder, self.seconds = folder, seconds
        self.qshield = [str(binary), "--home"]
        self.database = Database(HOST, folder / "database")
        self.running: dict[str, Process] = {}
        self.started: list[Process] = []
        backend = [sys.executable, echo_server.__file__, HOST]
        self.commands = {"steady": [*backend, str(STEADY)], "doomed": [*backend, str(DOOMED)]}
        for (name, port), ports in zip(PLANES.items(), (RELAY_PORTS, SERVER_PORTS), strict=True):
            self.commands[name] = [
                *self.qshield, name, "control", "serve", f"--listen={HOST}:{port}",
                f"--database={self.database.url(ports)}",
                f"--certificate-lifetime={max(30, seconds // 4)}s",
            ]  # fmt: skip
        self.environment = os.environ | {
            "LD_PRELOAD": "/usr/$LIB/faketime/libfaketimeMT.so.1",
            "FAKETIME_TIMESTAMP_FILE": str(folder / "clock"),
            "FAKETIME_CACHE_DURATION": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_DISABLE_SHM": "1",
        }
        # These are never restarted or upgraded, so that a leak would show.
        self.single_nodes: list[str] = []
        self.replicas: list[str] = []

    async def open(self) -> None:
        self.set_clock("+0")
        await self.database.open()
        for name in list(self.commands):
            if name == "other-plane":
                shutil.copytree(
                    self.folder / "plane/control/keys", self.folder / name / "control/keys"
                )
            await self.start(name)
        for service, port in SERVICES.items():
            await self.open_service(service, port)

    async def open_service(self, service: str, port: int) -> None:
        has_replicas = service.endswith("replicas")
        link = f"link = {str(service.startswith('link')).lower()}"
        common = f"access_log = 'off'\nshutdown_timeout = '{self.seconds}s'\n"
        upstreams = [f"'{HOST}:{STEADY}'", f"['{HOST}:{DOOMED}', '{HOST}:{STEADY}']"]
        servers = [port + 2, port + 4] if has_replicas else [port + 2]
        serve, connect = dict.fromkeys(servers, common), common
        for index, to in enumerate(upstreams):
            for first in servers:
                serve[first] += (
                    f"[[serve]]\nlisten = '{HOST}:{first + index}'\nto = {to}\nallow = '*'\n{link}\n"
                )
            middle = [f"{HOST}:{first + index}" for first in servers]
            connect += f"[[connect]]\nlisten = '{HOST}:{port + index}'\nto = {middle}\n{link}\n"
            connect += f"server_name = '{service}-server'\nbalance = 'round-robin'\n"
        for role, files in (("server", list(serve.values())), ("client", [connect])):
            invite = ["invite", "--name", f"{service}-{role}", *["--replicas"] * has_replicas]
            token = (await self.control(*invite)).strip()
            for number, settings in enumerate(files):
                name = f"{service}-{role}" + f"-{number}" * has_replicas
                (self.folder / f"{name}.toml").write_text(settings)
                self.commands[name] = [*self.qshield, name, "run", f"{name}.toml", "--join", token]
                await self.start(name)
                (self.replicas if has_replicas else self.single_nodes).append(name)

    async def start(self, name: str) -> None:
        # A process that is still stopping keeps the old file.
        (log := self.folder / f"{name}.log").unlink(missing_ok=True)
        with log.open("ab") as file:
            self.running[name] = process = await asyncio.create_subprocess_exec(
                *self.commands[name], cwd=self.folder, env=self.environment,
                stdin=DEVNULL, stdout=file, stderr=file, start_new_session=True,
            )  # fmt: skip
        self.started.append(process)
        await self.wait_for(name, "listening on")

    async def wait_for(self, name: str, text: str, times: int = 1) -> None:
        for _ in range(START_SECONDS * 50):
            if self.log(name).count(text) >= times:
                return
            if self.running[name].returncode is not None:
                break
            await asyncio.sleep(0.02)
        raise BenchmarkError(f"{name} didn't log {text!r}:\n{self.log(name)[-3000:]}")

    async def kill(self, name: str) -> None:
        await kill(self.running.pop(name))

    async def close(self) -> None:
        for process in self.started:
            await kill(process)
        await self.database.close()

    def set_clock(self, offset: str) -> None:
        (self.folder / "clock.new").write_text(offset)
        (self.folder / "clock.new").replace(self.folder / "clock")

    async def control(self, *arguments: str) -> str:
        command = [*self.qshield, "other-plane", "control", *arguments]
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


async def kill(process: Process) -> None:
    """With the processes that its upgrades started. It outlives those, so its ID is still its own."""
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    await process.wait()
