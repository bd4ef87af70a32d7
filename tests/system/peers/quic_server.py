"""Usage: quic_server.py HOST PORT ALPN CHAIN KEY [retry]. Serves QUIC until its input ends."""

import asyncio
import sys

from aioquic.asyncio import serve
from aioquic.quic.configuration import QuicConfiguration


async def main(host, port, protocol, chain, key, retry=None):
    configuration = QuicConfiguration(is_client=False, alpn_protocols=[protocol])
    configuration.load_cert_chain(chain, key)
    await serve(host, int(port), configuration=configuration, retry=bool(retry))
    print("listening", flush=True)
    await asyncio.to_thread(sys.stdin.read)


asyncio.run(main(*sys.argv[1:]))
