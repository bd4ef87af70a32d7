"""Mutations that are the same on every run, unlike libFuzzer's, which follow the program's coverage."""

import random
import re
from collections.abc import Iterator

TOKEN = re.compile(rb'"[^"\n]*"|\d+|[A-Za-z_]+')
EXTREMES = [b"", b'""', b"null", b"[]", b"{}", b"-1", b"0", b"65536", b"1e999", b"9" * 20]
EXTREMES += [b"4294967295", b"9223372036854775807", b"18446744073709551615", '"\u00e9"'.encode()]
BYTES = [b"\0", b"\x7f", b"\x80", b"\xff", b"\xff" * 4, b"\0" * 4, b"\n", "\u20ac".encode()]


def mutations(seed: bytes, count: int) -> Iterator[bytes]:
    """They depend on this seed alone, so a new seed changes no other's."""
    chance = random.Random(seed)
    for _ in range(count):
        mutated = seed
        for _ in range(chance.choice([1, 1, 2, 4])):
            mutated = mutate(mutated, chance)
        yield mutated


def mutate(data: bytes, chance: random.Random) -> bytes:
    tokens = list(TOKEN.finditer(data))
    if tokens and chance.random() < 0.5:
        start, end = chance.choice(tokens).span()
        new = chance.choice([chance.choice(EXTREMES), chance.choice(tokens)[0]])
        return data[:start] + new + data[end:]
    start = chance.randint(0, len(data))
    end = start + chance.choice([1, 2, 8, 64])
    extreme = chance.choice(BYTES)
    new, end = chance.choice(
        [
            (chance.randbytes(1), start + 1),
            (extreme, start + len(extreme)),
            (extreme, start),
            (data[start:end] * 2, end),
            (b"", end),
            (b"", len(data)),
        ]
    )
    return data[:start] + new + data[end:]
