"""Generate, encapsulate and decapsulate from Python: on one thread, and on two."""

import threading
import time
from collections.abc import Callable
from statistics import median

from quantum_safe import HybridKEM

import qshield
from common.timing import verdict

ROUNDS = 9
CYCLES = 2000
THREAD_ROUNDS = 3
SECONDS = 3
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


def rate(cycle: Callable[[], None], threads: int) -> float:
    """Cycles a second, once every thread has made one, and before any stops."""
    gate, stop, counts = threading.Event(), threading.Event(), [0] * threads

    def work(index: int) -> None:
        gate.wait()
        while not stop.is_set():
            cycle()
            counts[index] += 1

    workers = [threading.Thread(target=work, args=[index]) for index in range(threads)]
    for worker in workers:
        worker.start()
    gate.set()
    while not all(counts):
        time.sleep(0.1)
    before, start = sum(counts), time.perf_counter()
    time.sleep(SECONDS)
    done, elapsed = sum(counts) - before, time.perf_counter() - start
    stop.set()
    for worker in workers:
        worker.join()
    return done / elapsed


def main() -> None:
    ours()
    theirs()
    costs = [(cpu_microseconds(ours), cpu_microseconds(theirs)) for _ in range(ROUNDS)]
    share = median(our / their for our, their in costs)
    our, their = (median(column) for column in zip(*costs, strict=True))
    print(f"CPU for a cycle: {our:.0f} µs, and {their:.0f} for quantum-safe-py: {share:.2f} times")
    verdict("a third of its time", share <= 1 / 3)

    rates = [[rate(ours, threads) for threads in (1, 2)] for _ in range(THREAD_ROUNDS)]
    pair = median(two / one for one, two in rates)
    one, two = (median(column) for column in zip(*rates, strict=True))
    print(f"Cycles a second: {one:.0f} on one thread, {two:.0f} on two ({pair:.2f} times)")
    verdict("two threads 1.7 times one", pair >= 1.7)


if __name__ == "__main__":
    main()
