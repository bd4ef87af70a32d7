"""What tshark reads in the node's capture of its pods."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from common.processes import output_of

FIELDS = [
    "tcp.stream",
    "frame.cap_len",
    "tcp.flags",
    "tls.handshake.type",
    "tls.handshake.extensions_key_share_group",
    "tcp.payload",
]
FILE_HEADER_BYTES, PACKET_HEADER_BYTES = 24, 16
SYN = 0x002
SERVER_HELLO = "2"
GROUPS = {"4588": "X25519MLKEM768", "65104": "X25519HQC3"}
# What the example's client and server say.
CLEARTEXT = [b"GET / HTTP", b" from web-"]


@dataclass
class Connection:
    # Where it starts in the file. The guest's clock falls behind, so its times are of no use.
    offset: int = 0
    # One that kube-proxy translated shows as two, and only the client's half has a SYN.
    has_syn: bool = False
    groups: set[str] = field(default_factory=set)
    has_data: bool = False
    has_cleartext: bool = False

    def kind(self) -> str:
        if self.has_cleartext:
            return "cleartext"
        return "+".join(sorted(self.groups)) or ("not TLS" if self.has_data else "no data")


def connections(capture: Path) -> list[Connection]:
    """`groups` are those of the ServerHellos, by name or else by code point."""
    options = ["-n", "-d", "tcp.port==1-65535,tls", "-T", "fields", *(f"-e{one}" for one in FIELDS)]
    streams: defaultdict[str, Connection] = defaultdict(Connection)
    offset = FILE_HEADER_BYTES
    for line in output_of(["tshark", "-r", capture, *options], timeout=600, quiet=True).split("\n"):
        stream, length, flags, types, group, payload = (line.split("\t") + [""] * 3)[:6]
        one = streams[stream]
        one.offset = one.offset or offset
        offset += PACKET_HEADER_BYTES + int(length)
        one.has_syn |= int(flags, 16) == SYN
        if SERVER_HELLO in types.split(",") and group:
            one.groups.add(GROUPS.get(group, hex(int(group))))
        one.has_data |= bool(payload)
        one.has_cleartext |= any(words in bytes.fromhex(payload) for words in CLEARTEXT)
    return list(streams.values())
