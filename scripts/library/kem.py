"""Generate, encapsulate and decapsulate from Python: one caller, two, and thousands."""

import threading
import time
from collections.abc import Callable
from statistics import median

from quantum_safe import HybridKEM

import qshield
from scanners.main import verdict

ROUNDS = 9
CYCLES = 2000
CALLERS = 5000
SHARED_CYCLES = 8 * CALLERS
PEER = HybridKEM(backend="liboqs")


def ours() -> None:
    key = qshield.KemKey.generate()
    ciphertext, secret = key.public_key.encapsulate()
    assert key.decapsulate(ciphertext) == secret


def theirs() -> None:
    pair = PEER.generate_keypair()
    ciphertext, secret = PEER.encapsulate(pair.public)
    assert PEER.decapsulate(pair.secret, ciphertext) == secret


def cpu_microseconds(cycle: Callable[[], None]) -> float:
    start = time.process_time()
    for _ in range(CYCLES):
        cycle()
    return (time.process_time() - start) / CYCLES * 1e6


def rate(cycle: Callable[[], None], threads: int, cycles: int) -> float:
    """Cycles a second, from when every thread exists and is let go until the last is done."""
    gate, ends = threading.Event(), []

    def work() -> None:
        gate.wait()
        for _ in range(cycles // threads):
            cycle()
        ends.append(time.perf_counter())

    workers = [threading.Thread(target=work) for _ in range(threads)]
    for worker in workers:
        worker.start()
    start = time.perf_counter()
    gate.set()
    for worker in workers:
        worker.join()
    assert len(ends) == threads
    return cycles / (max(ends) - start)


def main() -> None:
    ours()
    theirs()
    costs = [(cpu_microseconds(ours), cpu_microseconds(theirs)) for _ in range(ROUNDS)]
    share = median(our / their for our, their in costs)
    our, their = (median(column) for column in zip(*costs, strict=True))
    print(f"CPU for a cycle: {our:.0f} µs, and {their:.0f} for quantum-safe-py: {share:.2f} times")
    verdict("a third of its time", share <= 1 / 3)

    for name, cycle, rounds in [("qshield", ours, 5), ("quantum-safe-py", theirs, 1)]:
        rates = [[rate(cycle, n, SHARED_CYCLES) for n in (1, 2, CALLERS)] for _ in range(rounds)]
        pair = median(two / one for one, two, _ in rates)
        crowd = median(many / two for _, two, many in rates)
        one, two, many = (median(column) for column in zip(*rates, strict=True))
        print(f"{name}, cycles a second: {one:.0f} on one thread, {two:.0f} on two ({pair:.2f}),")
        print(f"  and {many:.0f} on {CALLERS} ({crowd:.2f} times two)", flush=True)
        if cycle is ours:
            verdict("two threads 1.7 times one", pair >= 1.7)
            verdict(f"within 5% with {CALLERS} callers", crowd >= 0.95)


if __name__ == "__main__":
    main()
