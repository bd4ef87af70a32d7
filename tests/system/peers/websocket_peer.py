"""A WebSocket service that greets and then echoes, and a client that reports what it saw."""

import argparse
import json
import random
import ssl

from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

LARGEST = 4 << 20


def greet_and_echo(socket):
    socket.send(socket.request.headers.get("X-Qshield-Identity", "anonymous"))
    for message in socket:
        socket.send(message)


def run_service():
    with serve(greet_and_echo, "127.0.0.1", 0, subprotocols=["jobs"], max_size=LARGEST) as server:
        print(f"127.0.0.1:{server.socket.getsockname()[1]} is open")
        server.serve_forever()


def converse(socket):
    seen = {"greeting": socket.recv(), "subprotocol": socket.subprotocol}
    large = random.Random(0).randbytes(LARGEST // 2)
    for kind, sent, whole in [
        ("text", "|ψ⟩", "|ψ⟩"),
        ("large", large, large),
        ("fragments", ["in ", "three ", "parts"], "in three parts"),
    ]:
        socket.send(sent)
        seen[kind] = socket.recv() == whole
    seen["pong"] = socket.ping().wait(20)
    socket.close(4000)
    return {**seen, "close_code": socket.close_code}


def run_client(options):
    tls = ssl.create_default_context(cafile=options.ca) if options.ca else None
    if options.cert:
        tls.load_cert_chain(options.cert, options.key)
    headers = {"Authorization": f"Bearer {options.token}"} if options.token else {}
    try:
        with connect(
            options.url,
            ssl=tls,
            additional_headers=headers,
            subprotocols=["jobs"],
            max_size=LARGEST,
        ) as socket:
            return converse(socket)
    except InvalidStatus as refusal:
        return {"refused": refusal.response.status_code}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url", help="or `serve`")
for flag in ("--ca", "--cert", "--key", "--token"):
    parser.add_argument(flag)
options = parser.parse_args()
if options.url == "serve":
    run_service()
else:
    print(json.dumps(run_client(options)))
