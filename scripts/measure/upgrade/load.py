"""The clients. They check every byte, and count how each connection ended."""

import random
import socket
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from threading import Event, Lock, Thread

Address = tuple[str, int]
# By route and by outcome: `ok`, `refused` before the first byte, `reset` after it, or `corrupt`.
Outcomes = Counter[tuple[str, str]]

SHORT_CLIENTS, LONG_CLIENTS = 4, 2
PAUSE_SECONDS = 0.05
TIMEOUT_SECONDS = 20


class Load:
    def __init__(self) -> None:
        self._is_over, self._lock = Event(), Lock()
        self._outcomes = Outcomes()
        self._working: set[tuple[str, int]] = set()
        self._clients: set[tuple[str, int]] = set()

    @contextmanager
    def running(self, routes: Mapping[str, Address]) -> Iterator[None]:
        """A short client makes one exchange a connection. A long one never closes its own."""
        self._clients = {(one, n) for one in routes for n in range(SHORT_CLIENTS + LONG_CLIENTS)}
        threads = [
            Thread(target=self._keep_calling, args=(route, number, routes[route]))
            for route, number in self._clients
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._is_over.set()
            for thread in threads:
                thread.join()

    def wait_for_every_client(self) -> None:
        self._working.clear()
        deadline = time.monotonic() + TIMEOUT_SECONDS * 2
        while self._working != self._clients and time.monotonic() < deadline:
            time.sleep(PAUSE_SECONDS)

    def take(self) -> Outcomes:
        """The outcomes since the last call, once every client has had a new answer."""
        self.wait_for_every_client()
        with self._lock:
            outcomes, self._outcomes = self._outcomes, Outcomes()
        return outcomes + Counter((route, "stuck") for route, _ in self._clients - self._working)

    def _keep_calling(self, route: str, number: int, address: Address) -> None:
        chance = random.Random(number)
        while not self._is_over.wait(PAUSE_SECONDS):
            outcome = self._call(route, number, address, chance)
            with self._lock:
                self._outcomes[route, outcome] += 1

    def _call(self, route: str, number: int, address: Address, chance: random.Random) -> str:
        failure = "refused"
        try:
            with (
                socket.create_connection(address, TIMEOUT_SECONDS) as server,
                server.makefile("rb") as answers,
            ):
                if not answers.readline():
                    return failure
                failure = "reset"
                while True:
                    server.sendall(sent := chance.randbytes(chance.randint(1, 20_000)))
                    if (echoed := answers.read(len(sent))) != sent:
                        return failure if sent.startswith(echoed) else "corrupt"
                    self._working.add((route, number))
                    if number < SHORT_CLIENTS or self._is_over.wait(PAUSE_SECONDS):
                        return "ok"
        except OSError:
            return failure
