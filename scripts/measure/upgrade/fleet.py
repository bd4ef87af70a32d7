"""The programs. All run in this network namespace, but for two sidecars and their services."""

import json
import os
import shutil
import signal
import socket
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common import BenchmarkError, echo_server
from common.processes import LOOPBACK, Command, Process, output_of, started, wait_until

from .load import Address

SERVICE_PORT = 5432
# As the package sets it.
SHUTDOWN_TIMEOUT = "shutdown_timeout = '3s'\naccess_log = 'off'\n"
START_SECONDS = 120


@dataclass
class Program:
    arguments: list[str]
    routes: list[str] = field(default_factory=list)
    host: Command = ()
    # A socket that stays open across restarts, as systemd's would.
    listener: socket.socket | None = None
    process: Process | None = None
    running: ExitStack = field(default_factory=ExitStack)


class Fleet:
    revision_key = "plane-0/control/keys/revision.pub"

    def __init__(self, folder: Path, running: ExitStack, old: Path, database: str | None) -> None:
        self.folder, self.running, self.old = folder, running, old
        self.routes: dict[str, Address] = {}
        self.nodes: dict[str, Program] = {}
        self.planes: dict[str, Program] = {}
        for number in range(2 if database else 1):
            arguments = ["control", "serve", f"--listen=10.9.0.1:{7443 + number}"]
            arguments += [f"--database={database}"] if database else []
            self.planes[f"plane-{number}"] = Program(arguments)

    def open(self) -> None:
        output_of(["ip", "link", "add", "lan", "up", "type", "bridge"])
        self.running.callback(output_of, ["ip", "link", "delete", "lan"])
        output_of(["ip", "address", "add", "10.9.0.1/24", "dev", "lan"])
        for number, name in enumerate(self.planes):
            if number:
                shutil.copytree("plane-0/control/keys", f"{name}/control/keys")
            self.start(name, self.old)
        self._start_service("service", (), LOOPBACK)
        # Each kind of route is upgraded once from either end.
        routes = ["tls-1", "tls-2", "link-1", "link-2", "activated-1", "activated-2"]
        for number, route in enumerate([*routes, "wildcard"]):
            self._add_pair(route, 9000 + 2 * number)
        self._add_sidecars()

    def _add_pair(self, route: str, port: int) -> None:
        link = f"link = {json.dumps(route.startswith('link'))}\n"
        allow = "*" if route == "wildcard" else f"{route}-client"
        serve = f"[[serve]]\nlisten = {port + 1}\nto = {SERVICE_PORT}\nallow = '{allow}'\n"
        connect = f"[[connect]]\nlisten = {port}\nto = '{LOOPBACK}:{port + 1}'\n"
        connect += f"server_name = '{route}-server'\n"
        for role, settings, own in (("server", serve, port + 1), ("client", connect, port)):
            program = Program([], [route])
            if route.startswith("activated"):
                program.listener = self.running.enter_context(socket.create_server((LOOPBACK, own)))
            self.enrol(f"{route}-{role}", settings + link, program, self.old)
        self.routes[route] = (LOOPBACK, port)

    def _add_sidecars(self) -> None:
        """A file names the first route. The second is cleartext until its flow is approved."""
        first, second = "10.9.0.2", "10.9.0.3"
        self.routes |= {"sidecar-1": (first, SERVICE_PORT), "sidecar-2": (second, SERVICE_PORT)}
        orders, address = "[intercept]\norders = true\n", f"address = '{first}:{SERVICE_PORT}'\n"
        inbound = f"[[intercept.inbound]]\n{address}allow = 'sidecar-client'\n"
        for route, ip, settings in (("sidecar-1", first, inbound), ("sidecar-2", second, "")):
            host = self._add_host(route, ip)
            self._start_service(f"{route}-service", host, ip)
            self.enrol(f"{route}-server", orders + settings, Program([], [route], host), self.old)
        outbound = f"[[intercept.outbound]]\n{address}node = 'sidecar-1-server'\n"
        self.running.callback(output_of, ["nft", "flush", "ruleset"])
        client = Program([], ["sidecar-1", "sidecar-2"])
        self.enrol("sidecar-client", orders + outbound, client, self.old)

    def _add_host(self, name: str, ip: str) -> Command:
        pid = self._run(f"{name}-host", ["unshare", "--net", "sleep", "inf"]).popen.pid
        own = os.readlink("/proc/self/ns/net")
        wait_until(lambda: os.readlink(f"/proc/{pid}/ns/net") != own, "a namespace")
        host: Command = ["nsenter", "--net", "--target", pid]
        add = f"link add {name} master lan up type veth peer name eth0 netns {pid}"
        output_of(["ip", *add.split()])
        self.running.callback(output_of, ["ip", "link", "delete", name])
        for setup in (f"address add {ip}/24 dev eth0", "link set eth0 up", "link set lo up"):
            output_of([*host, "ip", *setup.split()])
        return host

    def _start_service(self, name: str, host: Command, ip: str) -> None:
        service = self._run(name, [*host, sys.executable, echo_server.__file__, ip, SERVICE_PORT])
        wait_for_log(service, "listening on")

    def _run(self, name: str, command: Command) -> Process:
        return self.running.enter_context(started(command, self.folder / f"{name}.log", core=None))

    def enrol(
        self, name: str, settings: str, node: Program, binary: Path, invite: str = ""
    ) -> None:
        Path(f"{name}.toml").write_text(SHUTDOWN_TIMEOUT + settings)
        labels = f"--label=tenant=acme,kind={name.split('-')[0]}"
        invite = invite or self.control(binary, "invite", f"--name={name}", labels)["token"]
        node.arguments = ["run", f"{name}.toml", f"--join={invite}"]
        self.nodes[name] = node
        self.start(name, binary)

    def start(self, name: str, binary: Path) -> None:
        program = (self.planes | self.nodes)[name]
        command = [*program.host, binary, "--home", name, *program.arguments]
        descriptors = [program.listener.fileno()] if program.listener else []
        for descriptor in descriptors:
            script = f'LISTEN_FDS=1 LISTEN_PID=$$ exec "$@" 3<&{descriptor}-'
            command = ["bash", "-c", script, "bash", *command]
        log = self.folder / f"{name}.{binary.name}.log"
        self.running.enter_context(program.running)
        program.process = program.running.enter_context(
            started(command, log, core=None, pass_fds=descriptors)
        )
        # A sidecar with no address yet has no listener.
        wait_for_log(program.process, "listening on", "intercepting")

    def stop(self, name: str) -> None:
        (self.planes | self.nodes)[name].running.close()

    def upgrade_in_place(self, name: str) -> None:
        process = self.nodes[name].process
        assert process
        process.popen.send_signal(signal.SIGUSR2)
        wait_for_log(process, "upgraded")

    def control(self, binary: Path, *arguments: str) -> Any:
        command: Command = [binary, "--home=plane-0", "control", *arguments, "--format=json"]
        return json.loads(output_of(command, timeout=600, quiet=True))

    def wait_until_online(self, binary: Path) -> None:
        def online() -> set[str]:
            return {one["name"] for one in self.control(binary, "nodes")["nodes"] if one["online"]}

        wait_until(lambda: online() >= set(self.nodes), "every node", START_SECONDS)


def wait_for_log(process: Process, *texts: str) -> None:
    def has_logged() -> bool:
        if process.popen.poll() is not None:
            raise BenchmarkError(process.describe())
        return any(text in process.log.read_text() for text in texts)

    wait_until(has_logged, f"{texts[0]!r} in {process.log.name}", START_SECONDS)
