"""A relay between the two proxies of a pair, which notes what each connection carried."""

import select
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from socketserver import BaseRequestHandler, ThreadingTCPServer

from common.processes import LOOPBACK

PRE_SHARED_KEY = 41


@dataclass(frozen=True)
class Carried:
    size: int
    is_resumed: bool


class Relay(ThreadingTCPServer):
    request_queue_size = 128


@contextmanager
def tapped(port: int) -> Iterator[tuple[int, list[Carried]]]:
    """Gives a port that leads to `port`, and a list that is whole once the block ends."""
    carried: list[Carried] = []

    class Handler(BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection((LOOPBACK, port)) as server:
                up, down = _relay(self.request, server)
            if down:
                carried.append(Carried(len(up) + len(down), _is_resumed(down)))

    with Relay((LOOPBACK, 0), Handler) as relay:
        threading.Thread(target=relay.serve_forever, args=[0.01]).start()
        try:
            yield relay.server_address[1], carried
        finally:
            relay.shutdown()


def _relay(client: socket.socket, server: socket.socket) -> tuple[bytes, bytes]:
    others, sent = {client: server, server: client}, {client: b"", server: b""}
    with suppress(OSError):
        while others:
            for source in select.select(list(others), [], [])[0]:
                if chunk := source.recv(1 << 16):
                    sent[source] += chunk
                    others[source].sendall(chunk)
                else:
                    others.pop(source).shutdown(socket.SHUT_WR)
    return sent[client], sent[server]


def _is_resumed(from_server: bytes) -> bool:
    """Whether the ServerHello takes a pre-shared key."""
    hello = from_server[5 : 5 + int.from_bytes(from_server[3:5])]
    session_id = 4 + 2 + 32
    at = session_id + 1 + hello[session_id] + 2 + 1 + 2
    while at < len(hello):
        if int.from_bytes(hello[at : at + 2]) == PRE_SHARED_KEY:
            return True
        at += 4 + int.from_bytes(hello[at + 2 : at + 4])
    return False
