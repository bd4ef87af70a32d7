"""Writing captures, from handshakes that really took place."""

import random
import socket
import struct
from collections.abc import Iterable, Iterator
from itertools import islice, zip_longest
from pathlib import Path

from common.timing import Command, gateway

# Whether the client sent it, and its bytes.
Turn = tuple[bool, bytes]
SEGMENT_BYTES = 1448
SERVERS = 2000
OPEN_AT_ONCE = 200
SYN, ACK, FIN = 0x02, 0x10, 0x01


def record_handshake(qshield: Command, folder: Path, group: str) -> list[Turn]:
    """The client's hello and the server's flight, between `connect` and `serve`."""
    policy = folder / f"{group}.toml"
    policy.write_text(f"extends = 'compatible'\nkey_exchange = '{group}'\n")
    shared = ["--listen", "0", "--policy", str(policy)]
    with socket.create_server(("127.0.0.1", 0)) as tap:
        to = ["--to", f"localhost:{tap.getsockname()[1]}"]
        with (
            gateway([*qshield, "serve", *shared]) as [server],
            gateway([*qshield, "connect", *shared, *to]) as [client],
            dial(client),
            tap.accept()[0] as near,
            dial(server) as far,
        ):
            hello = near.recv(1 << 16)
            far.sendall(hello)
            far.shutdown(socket.SHUT_WR)
            return [(True, hello), (False, far.recv(1 << 16))]


def dial(address: str) -> socket.socket:
    host, port = address.split(":")
    return socket.create_connection((host, int(port)))


def encrypted_body(size: int) -> list[Turn]:
    noise = random.Random(1)
    sizes = [(True, 500), *[(False, 8000)] * (size // 8000)]
    return [(way, b"\x17\x03\x03" + n.to_bytes(2) + noise.randbytes(n)) for way, n in sizes]


def web_page(size: int) -> list[Turn]:
    line = b'<li><a href="/items/20261225?page=14">An ordinary item, 12.50 each</a></li>\n'
    body = (line * size)[:size]
    head = f"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nContent-Length: {size}\r\n\r\n"
    return [(True, b"GET / HTTP/1.1\r\nHost: shop.example\r\n\r\n"), (False, head.encode() + body)]


def frames(number: int, turns: list[Turn], closes: bool) -> Iterator[bytes]:
    """One connection over Ethernet, with each segment acknowledged as a receiver would."""
    port = 80 if turns[0][1].startswith(b"GET") else 443
    server = ((10 << 24) + number % SERVERS, port)
    client = ((11 << 24) + number // 50_000, 10_000 + number % 50_000)
    sequences = {True: 1000, False: 5000}

    def frame(way: bool, flags: int, payload: bytes = b"") -> bytes:
        (source, from_port), (target, to_port) = (client, server) if way else (server, client)
        ip = struct.pack("!BxHxxxxBBxxII", 0x45, 40 + len(payload), 64, 6, source, target)
        numbers = (sequences[way], sequences[not way] if flags & ACK else 0)
        tcp = struct.pack("!HHIIBBHxxxx", from_port, to_port, *numbers, 0x50, flags, 65535)
        sequences[way] += len(payload) + bool(flags & (SYN | FIN))
        return b"\x02" * 12 + b"\x08\x00" + ip + tcp + payload

    yield from (frame(True, SYN), frame(False, SYN | ACK), frame(True, ACK))
    for way, data in turns:
        for index, start in enumerate(range(0, len(data), SEGMENT_BYTES)):
            yield frame(way, ACK, data[start : start + SEGMENT_BYTES])
            if index % 2:
                yield frame(not way, ACK)
    if closes:
        yield from (frame(True, FIN | ACK), frame(False, FIN | ACK), frame(True, ACK))


def write_capture(path: Path, connections: Iterable[list[Turn]], closes: bool) -> None:
    """At 100,000 packets a second."""
    pending = (frames(number, turns, closes) for number, turns in enumerate(connections))
    with path.open("wb") as file:
        file.write(struct.pack("<IHHIIII", 0xA1B2C3D4, 2, 4, 0, 0, 1 << 16, 1))
        time = 1_800_000_000 * 10**6
        while batch := list(islice(pending, OPEN_AT_ONCE)):
            for frame in filter(None, (one for row in zip_longest(*batch) for one in row)):
                time += 10
                file.write(struct.pack("<IIII", *divmod(time, 10**6), len(frame), len(frame)))
                file.write(frame)
