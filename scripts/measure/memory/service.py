"""An HTTP/1.1 service: /small answers at once, /endless never ends, and no upload is read."""

import resource
import selectors
import socket
import sys
from contextlib import suppress

SMALL = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\nconnection: close\r\n\r\nok"
ENDLESS = b"HTTP/1.1 200 OK\r\ncontent-length: 9000000000\r\n\r\n"
CHUNK = bytes(128 << 10)


def answer(selector: selectors.BaseSelector, client: socket.socket, events: int) -> bool:
    """Says whether the connection goes on."""
    if events & selectors.EVENT_WRITE:
        with suppress(BlockingIOError):
            client.send(CHUNK)
        return True
    start = client.recv(5, socket.MSG_PEEK)
    if start.startswith(b"PUT"):
        return False
    if b"/endless" in client.recv(4096):
        client.send(ENDLESS)
        selector.modify(client, selectors.EVENT_WRITE)
        return True
    client.send(SMALL)
    raise ConnectionError


def serve(port: int) -> None:
    _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    listener = socket.create_server(("127.0.0.1", port), backlog=4096)
    # Small buffers keep thousands of these from using up the host's memory for TCP.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 64 << 10)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 << 10)
    selector, unread = selectors.DefaultSelector(), list[socket.socket]()
    selector.register(listener, selectors.EVENT_READ)
    while True:
        for key, events in selector.select():
            client = key.fileobj
            assert isinstance(client, socket.socket)
            if client is listener:
                client, _ = listener.accept()
                client.setblocking(False)
                selector.register(client, selectors.EVENT_READ)
                continue
            try:
                if not answer(selector, client, events):
                    selector.unregister(client)
                    unread.append(client)
            except OSError:
                selector.unregister(client)
                client.close()
        if len(unread) > files // 2:
            unread = [
                one for one in unread if not one.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            ]


if __name__ == "__main__":
    serve(int(sys.argv[1]))
