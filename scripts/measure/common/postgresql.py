"""PostgreSQL with a streaming standby, and relays in front of them that can go silent."""

import asyncio
import os
import shutil
from asyncio import StreamReader, StreamWriter
from asyncio.subprocess import PIPE, STDOUT
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Thread

from common import BenchmarkError

SERVER_PORTS, RELAY_PORTS = (20003, 20004), (20005, 20006)
# PostgreSQL refuses to run as root.
OWNER = "postgres" if os.geteuid() == 0 else None


class Database:
    def __init__(self, host: str, folder: Path) -> None:
        self.host, self.folder = host, folder
        self.programs = max(Path("/usr/lib/postgresql").glob("*/bin/initdb")).parent
        self.primary, self.standby = SERVER_PORTS
        self.is_silent = False
        # The clients' own loop is so busy that it would add seconds to every query.
        self.relay_loop = asyncio.new_event_loop()
        # Nothing else refers to the task of a silenced connection.
        self.tasks: list[object] = []

    def url(self, ports: tuple[int, int]) -> str:
        hosts = ",".join(f"{self.host}:{port}" for port in ports)
        return f"postgres://qshield@{hosts}/postgres?target_session_attrs=read-write"

    async def open(self) -> None:
        self.folder.mkdir()
        if OWNER:
            self.folder.parent.chmod(0o711)
            shutil.chown(self.folder, OWNER)
        await self.run("initdb", "-D", str(self.primary), "-U", "qshield", "--no-sync")
        rules = (f"host {name} all 127.0.0.0/8 trust\n" for name in ("all", "replication"))
        (self.folder / f"{self.primary}/pg_hba.conf").write_text("".join(rules))
        await self.start(self.primary)
        await self.start_standby()
        Thread(target=self.relay_loop.run_forever, daemon=True).start()
        for near, far in zip(RELAY_PORTS, SERVER_PORTS, strict=True):
            listen = asyncio.start_server(partial(self.relay, far), self.host, near)
            self.tasks.append(asyncio.run_coroutine_threadsafe(listen, self.relay_loop).result())

    async def fail_over(self) -> None:
        await self.stop(self.primary)
        await self.run("pg_ctl", "promote", "-D", str(self.standby))
        self.primary, self.standby = self.standby, self.primary
        shutil.rmtree(self.folder / str(self.standby))
        await self.start_standby()

    async def close(self) -> None:
        for port in SERVER_PORTS:
            with suppress(BenchmarkError, OSError):
                await self.stop(port)

    async def start_standby(self) -> None:
        source = ["-h", self.host, "-p", str(self.primary), "-U", "qshield"]
        copy = ["-D", str(self.standby), "--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        await self.run("pg_basebackup", *source, *copy)
        await self.start(self.standby)

    async def start(self, port: int) -> None:
        options = f"-h {self.host} -p {port} --unix_socket_directories= --fsync=off"
        await self.run("pg_ctl", "start", "-D", str(port), "-l", f"{port}.log", "-o", options)

    async def stop(self, port: int) -> None:
        await self.run("pg_ctl", "stop", "-D", str(port), "--mode=immediate")

    async def run(self, name: str, *arguments: str) -> None:
        process = await asyncio.create_subprocess_exec(
            self.programs / name,
            *arguments,
            cwd=self.folder,
            user=OWNER,
            stdout=PIPE,
            stderr=STDOUT,
        )
        output, _ = await process.communicate()
        if process.returncode:
            raise BenchmarkError(f"{name} failed:\n{output.decode()}")

    async def relay(self, port: int, reader: StreamReader, writer: StreamWriter) -> None:
        async def carry(source: StreamReader, sink: StreamWriter) -> None:
            with suppress(OSError):
                while data := await source.read(1 << 16):
                    if not self.is_silent:
                        sink.write(data)
            if not self.is_silent:
                sink.close()

        self.tasks.append(asyncio.current_task())
        with suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection(self.host, port)
            await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))
        writer.close()
