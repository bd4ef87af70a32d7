"""An upstream: `echo_server.py IP PORT` greets each client with its process ID, then echoes."""

import asyncio
import os
import sys
from contextlib import suppress


async def echo(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(ConnectionError):
        writer.write(f"{os.getpid()}\n".encode())
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    writer.close()


async def serve(host: str, port: int) -> None:
    async with await asyncio.start_server(echo, host, port, backlog=4096) as server:
        print(f"listening on {host}:{port}", file=sys.stderr, flush=True)
        await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], int(sys.argv[2])))
