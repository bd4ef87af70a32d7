"""The services, the DNS server and the clients. They share one event loop."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

from common.processes import LOOPBACK

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
END_OF_HEAD = b"\r\n\r\n"
SLOW_SECONDS = 0.5


async def start_service(port: int, behaviour: str) -> None:
    """`behaviour` is an HTTP status, `hang` or `close`."""

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, asyncio.CancelledError):
            if behaviour == "hang":
                await asyncio.sleep(math.inf)
            while behaviour != "close":
                await reader.readuntil(END_OF_HEAD)
                writer.write(f"HTTP/1.1 {behaviour} X\r\nContent-Length: 0\r\n\r\n".encode())

    await asyncio.start_server(serve, LOOPBACK, port)


class Dns(asyncio.DatagramProtocol):
    """Gives every name the loopback address, or answers SERVFAIL."""

    is_failing = False

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def datagram_received(self, data: bytes, addr: Any) -> None:
        answer = bytearray(data)
        answer[2:4] = (0x81, 0x82 if self.is_failing else 0x80)
        if data.endswith(b"\0\1\0\1") and not self.is_failing:
            answer[7] = 1
            answer.extend((0xC0, 12, 0, 1, 0, 1, 0, 0, 0, 5, 0, 4, 127, 0, 0, 1))
        self.transport.sendto(answer, addr)


@dataclass(frozen=True)
class Request:
    began: float
    has_failed: bool
    is_slow: bool


@dataclass
class Load:
    """POSTs at a fixed rate, whatever becomes of the earlier ones."""

    port: int
    rate: int
    patience: float
    keeps_connections: bool = False
    _idle: list[Streams] = field(default_factory=list)

    async def run(self, seconds: int, events: Mapping[int, Callable[[], None]]) -> list[Request]:
        start, requests = time.monotonic(), []
        for second, event in events.items():
            asyncio.get_running_loop().call_later(second, event)
        for index in range(self.rate * seconds):
            await asyncio.sleep(start + index / self.rate - time.monotonic())
            requests.append(asyncio.create_task(self._time(index / self.rate)))
        return await asyncio.gather(*requests)

    async def _time(self, began: float) -> Request:
        start, is_ok = time.monotonic(), False
        with suppress(OSError, EOFError):
            is_ok = await asyncio.wait_for(self._ask(), self.patience)
        return Request(began, not is_ok, is_ok and time.monotonic() - start > SLOW_SECONDS)

    async def _ask(self) -> bool:
        streams = self._idle.pop() if self._idle else None
        reader, writer = streams or await asyncio.open_connection(LOOPBACK, self.port)
        is_ok = False
        try:
            writer.write(b"POST / HTTP/1.1\r\nHost: db" + END_OF_HEAD)
            is_ok = (await reader.readuntil(END_OF_HEAD)).startswith(b"HTTP/1.1 200")
        finally:
            if is_ok and self.keeps_connections:
                self._idle.append((reader, writer))
            else:
                writer.close()
        return is_ok
