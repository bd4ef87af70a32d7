"""The unchanged programs: `serve IP PORT` echoes, and `call IP PORT` makes as many connections as
each line of its input says."""

import socket
import sys

MESSAGE = b"x" * 128


def serve(address: tuple[str, int]) -> None:
    with socket.create_server(address) as listener:
        while True:
            with listener.accept()[0] as client:
                client.sendall(client.recv(len(MESSAGE), socket.MSG_WAITALL))
                client.recv(1)


def call(address: tuple[str, int]) -> None:
    for line in sys.stdin:
        for _ in range(int(line)):
            with socket.socket() as server:
                server.connect(address)
                server.sendall(MESSAGE)
                assert server.recv(len(MESSAGE), socket.MSG_WAITALL) == MESSAGE
                server.shutdown(socket.SHUT_WR)
                assert not server.recv(1)
        print("done", flush=True)


if __name__ == "__main__":
    role, host, port = sys.argv[1:]
    {"serve": serve, "call": call}[role]((host, int(port)))
