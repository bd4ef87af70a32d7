"""One proxy in front of one backend, and the load that is put through them."""

import select
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from common import BenchmarkError
from common.processes import Command, Process, free_ports, started
from gateway.handshakes import Handshake
from gateway.options import Options
from gateway.proxies import Proxy, Service
from gateway.toolkit import Toolkit

SMALL_BYTES = 128
WARM_UP_CONNECTIONS = 100
LOAD_SECONDS = 900
# Lets the proxy finish closing, so that the work is charged to the sample that caused it.
CLOSING_SECONDS = 0.02


@dataclass(frozen=True)
class Load:
    connections: int
    concurrency: int
    upload: int = SMALL_BYTES
    download: int = SMALL_BYTES


@dataclass(frozen=True)
class Client:
    process: Process

    def wait_until_idle(self) -> None:
        output = self.process.popen.stdout
        assert output is not None
        readable, _, _ = select.select([output], [], [], LOAD_SECONDS)
        if not readable or output.readline() != b"idle\n":
            raise BenchmarkError(f"the load did not finish.\n{self.process.describe()}")

    def resume(self) -> None:
        assert self.process.popen.stdin is not None
        self.process.popen.stdin.write(b"\n")

    def wait_until_done(self) -> None:
        # Unlike wait(), this sleeps until the output closes and does not poll.
        with suppress(subprocess.TimeoutExpired):
            self.process.popen.communicate(timeout=LOAD_SECONDS)
        if self.process.popen.returncode != 0:
            raise BenchmarkError(f"the load did not finish.\n{self.process.describe()}")


@dataclass(frozen=True)
class Rig:
    toolkit: Toolkit
    service: Service
    suite: str
    proxy: Process

    def cpu_seconds_for(self, load: Load) -> float:
        before = self.proxy.cpu_seconds()
        self.run(load)
        return self.proxy.cpu_seconds() - before

    def run(self, load: Load) -> None:
        with self.client(load):
            pass
        time.sleep(CLOSING_SECONDS)

    @contextmanager
    def client(self, load: Load, *flags: str) -> Iterator[Client]:
        """Starts the load, and at the end of the block waits for it to succeed."""
        handshake = self.service.handshake
        command: Command = (
            self.toolkit.client,
            f"--port={self.service.port}",
            f"--ca={handshake.certificate.root(self.toolkit.scratch)}",
            f"--group={handshake.group}",
            f"--signature={handshake.certificate.signature_scheme}",
            f"--suite={self.suite}",
            f"--connections={load.connections}",
            f"--concurrency={load.concurrency}",
            f"--upload={load.upload}",
            f"--download={load.download}",
            *flags,
        )
        log = self.service.folder / "client.log"
        with started(command, log, core=self.toolkit.load_core, interactive=True) as process:
            client = Client(process)
            yield client
            client.wait_until_done()


def max_connections(options: Options) -> int:
    """The proxies' connection limit, with room for those that are still closing."""
    return max(options.idle_connections, options.concurrency, options.streams) + 200


@contextmanager
def warmed_up_rig(
    toolkit: Toolkit, options: Options, proxy: Proxy, handshake: Handshake
) -> Iterator[Rig]:
    with fresh_rig(toolkit, options, proxy, handshake, [toolkit.backend]) as rig:
        rig.run(Load(WARM_UP_CONNECTIONS, options.concurrency))
        yield rig


@contextmanager
def fresh_rig(
    toolkit: Toolkit,
    options: Options,
    proxy: Proxy,
    handshake: Handshake,
    backend_command: Command,
    backends: int = 1,
) -> Iterator[Rig]:
    """Fresh processes on fresh ports, so that no sample meets another's heap or TIME_WAIT."""
    folder = toolkit.scratch / proxy.name
    folder.mkdir(exist_ok=True)
    port, backend_port, *other_ports = free_ports(1 + backends)
    service = Service(
        folder=folder,
        port=port,
        backend_port=backend_port,
        handshake=handshake,
        leaf=handshake.certificate.leaf(toolkit.scratch),
        key=handshake.certificate.key(toolkit.scratch),
        max_connections=max_connections(options),
        other_backend_ports=tuple(other_ports),
    )
    with (
        started(
            [*backend_command, backend_port], folder / "backend.log", core=toolkit.load_core
        ) as backend,
        started(
            proxy.configure(toolkit, service),
            folder / f"{proxy.name}.log",
            core=toolkit.proxy_core,
            environment=proxy.environment(toolkit),
        ) as process,
        ExitStack() as others,
    ):
        try:
            for other in other_ports:
                command, log = [*backend_command, other], folder / f"backend-{other}.log"
                copy = others.enter_context(started(command, log, core=toolkit.load_core))
                copy.wait_until_listening(other)
            backend.wait_until_listening(backend_port)
            process.wait_until_listening(port)
            yield Rig(toolkit, service, options.suite, process)
        except BenchmarkError as error:
            raise BenchmarkError(
                f"{proxy} with {handshake}: {error}\n{process.describe()}\n{backend.describe()}\n"
                "To see the settings and whole logs, run again with --keep DIR."
            ) from error
