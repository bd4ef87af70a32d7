"""Checks OpenQASM 2.0 circuits and queues them for each tenant. Nothing runs them.

It knows no TLS and no roles. The gateway decides who gets in, and names the caller in headers.
"""

import argparse
import ast
import itertools
import json
import re
import socketserver
import threading
from collections import Counter
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path

MAX_CIRCUIT_BYTES = 64 * 1024
MAX_STATEMENT_CHARACTERS = 200
MAX_BITS = 1024
MAX_JOBS_PER_TENANT = 100
MAX_JOBS = 10_000

# The gates by how many angles and how many qubits they take.
GATES = {
    gate: shape
    for shape, gates in {
        (0, 1): "id x y z h s sdg t tdg",
        (1, 1): "rx ry rz u1",
        (2, 1): "u2",
        (3, 1): "u3 U",
        (0, 2): "cx cy cz ch CX",
        (1, 2): "crz cu1",
        (3, 2): "cu3",
        (0, 3): "ccx",
    }.items()
    for gate in gates.split()
}

Json = dict[str, object]


class Refusal(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class Circuit:
    """A circuit's registers and counts. Each method raises ValueError for what it can't take."""

    def __init__(self, text: str) -> None:
        self.registers: dict[str, dict[str, int]] = {"qreg": {}, "creg": {}}
        self.gates: Counter[str] = Counter()
        self.measurements = 0

        *statements, rest = (" ".join(part.split()) for part in re.sub("//.*", "", text).split(";"))
        if statements[:1] != ["OPENQASM 2.0"]:
            raise ValueError("start the circuit with 'OPENQASM 2.0;'")
        if rest:
            raise ValueError("end the last statement with ';'")
        for number, statement in enumerate(statements[1:], start=2):
            try:
                self.add(statement)
            except ValueError as error:
                raise ValueError(f"statement {number}: {error}") from None
        if not self.registers["qreg"]:
            raise ValueError("declare some qubits, as in 'qreg q[2];'")

    def summary(self) -> Json:
        qubits = sum(self.registers["qreg"].values())
        return {"qubits": qubits, "gates": dict(self.gates), "measurements": self.measurements}

    def add(self, statement: str) -> None:
        if len(statement) > MAX_STATEMENT_CHARACTERS:
            raise ValueError(f"shorten it to {MAX_STATEMENT_CHARACTERS} characters")
        if statement == 'include "qelib1.inc"':
            return
        if match := re.fullmatch(r"([qc]reg) ([a-z]\w*) ?\[ ?([0-9]+) ?\]", statement):
            self.declare(match[1], match[2], int(match[3]))
        elif match := re.fullmatch(r"measure (.+)->(.+)", statement):
            qubits, bits = self.bits("qreg", match[1]), self.bits("creg", match[2])
            if len(qubits) != len(bits):
                raise ValueError("measure into as many bits as there are qubits")
            self.measurements += len(qubits)
        elif match := re.fullmatch(r"(?:barrier|reset) (.+)", statement):
            for operand in match[1].split(","):
                self.bits("qreg", operand)
        elif (match := re.fullmatch(r"(\w+) ?(?:\((.*)\))?(.*)", statement)) and match[1] in GATES:
            self.apply(match[1], count_angles(match[2] or ""), match[3].split(","))
        else:
            known = ", ".join(["qreg", "creg", "measure", "barrier", "reset", *GATES])
            raise ValueError(f"'{statement}' isn't supported; use {known}")

    def declare(self, kind: str, name: str, size: int) -> None:
        if any(name in declared for declared in self.registers.values()):
            raise ValueError(f"{name} is declared already; choose another name")
        if not 0 < size <= MAX_BITS - sum(self.registers[kind].values()):
            raise ValueError(f"give each {kind} at least 1 bit, and all at most {MAX_BITS}")
        self.registers[kind][name] = size

    def apply(self, gate: str, angles: int, operands: list[str]) -> None:
        if (angles, len(operands)) != GATES[gate]:
            raise ValueError("give {} {} angles and {} qubits".format(gate, *GATES[gate]))
        qubits = [self.bits("qreg", operand) for operand in operands]
        if any(left & right for left, right in itertools.combinations(qubits, 2)):
            raise ValueError(f"give {gate} different qubits")
        # A whole register stands for one gate on each of its qubits.
        sizes = {len(bits) for bits, text in zip(qubits, operands, strict=True) if "[" not in text}
        if len(sizes) > 1:
            raise ValueError(f"give {gate} registers of one size")
        self.gates[gate] += max(sizes, default=1)

    def bits(self, kind: str, operand: str) -> set[tuple[str, int]]:
        match = re.fullmatch(r"(\w+) ?(?:\[ ?([0-9]+) ?\])?", operand.strip())
        if not match or match[1] not in self.registers[kind]:
            raise ValueError(f"'{operand.strip()}' is in no {kind}; declare it first")
        name, size = match[1], self.registers[kind][match[1]]
        if match[2] is None:
            return {(name, index) for index in range(size)}
        if int(match[2]) >= size:
            raise ValueError(f"{match[0]} is out of range; use {name}[0] to {name}[{size - 1}]")
        return {(name, int(match[2]))}


def count_angles(text: str) -> int:
    """OpenQASM's arithmetic parses as Python's. It is never evaluated."""
    if not text.strip():
        return 0
    try:
        angles = ast.parse(f"{text.strip()},", mode="eval").body
    except SyntaxError:
        angles = None
    if not isinstance(angles, ast.Tuple) or not all(map(is_angle, angles.elts)):
        raise ValueError(f"write '{text}' with numbers, pi and + - * / ^")
    return len(angles.elts)


def is_angle(node: ast.expr) -> bool:
    match node:
        case ast.Constant(value):
            return type(value) in (int, float)
        case ast.UnaryOp(ast.USub(), operand):
            return is_angle(operand)
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() | ast.BitXor(), right):
            return is_angle(left) and is_angle(right)
    return isinstance(node, ast.Name) and node.id == "pi"


class Queue:
    """Every tenant's jobs, in memory."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.jobs: dict[tuple[str, int], Json] = {}
        self.numbers = itertools.count(1)

    def add(self, tenant: str, details: Json) -> Json:
        with self.lock:
            queued = sum(owner == tenant for owner, _ in self.jobs)
            if queued >= MAX_JOBS_PER_TENANT or len(self.jobs) >= MAX_JOBS:
                raise Refusal(HTTPStatus.CONFLICT, "the queue is full; cancel a job first")
            number = next(self.numbers)
            job = self.jobs[tenant, number] = {"id": number, "state": "queued", **details}
            return job

    def numbers_of(self, tenant: str) -> list[int]:
        with self.lock:
            return [number for owner, number in self.jobs if owner == tenant]

    def find(self, tenant: str, number: int, *, remove: bool = False) -> Json:
        with self.lock:
            job = (self.jobs.pop if remove else self.jobs.get)((tenant, number), None)
        if job is None:
            raise Refusal(HTTPStatus.NOT_FOUND, f"no job {number}; see /v1/{tenant}/jobs")
        return job


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    timeout = 120
    queue = Queue()

    def respond(self) -> None:
        try:
            status, answer = self.route(self.read_body())
        except Refusal as refusal:
            status, answer = refusal.status, {"message": str(refusal)}
        body = json.dumps(answer).encode() + b"\n"
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_DELETE = respond

    def read_body(self) -> bytes:
        length = self.headers.get("Content-Length", "0")
        if "Transfer-Encoding" in self.headers or not re.fullmatch("[0-9]{1,19}", length):
            refusal = Refusal(HTTPStatus.LENGTH_REQUIRED, "send a Content-Length")
        elif int(length) > MAX_CIRCUIT_BYTES:
            advice = f"send at most {MAX_CIRCUIT_BYTES} bytes"
            refusal = Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, advice)
        elif len(body := self.rfile.read(int(length))) < int(length):
            refusal = Refusal(HTTPStatus.BAD_REQUEST, "the body was cut short; send it again")
        else:
            return body
        # What is left of the body must not be read as the next request.
        self.close_connection = True
        raise refusal

    def route(self, body: bytes) -> tuple[HTTPStatus, Json]:
        fields = ("identity", "tenant", "roles", "authentication")
        caller = {field: self.headers.get(f"X-Qshield-{field}") for field in fields}
        if not caller["identity"]:
            raise Refusal(HTTPStatus.UNAUTHORIZED, "no caller is named; go through the gateway")
        path = self.path.partition("?")[0]
        method = "GET" if self.command == "HEAD" else self.command
        if (method, path) == ("GET", "/v1/whoami"):
            return HTTPStatus.OK, {**caller}

        match = re.fullmatch(r"/v1/([^/]+)/jobs(?:/([0-9]{1,18}))?", path)
        if not match or match[1] != caller["tenant"]:
            raise Refusal(HTTPStatus.NOT_FOUND, "no such path; use /v1/YOUR-TENANT/jobs")
        tenant, number = match.groups()
        match method, number:
            case "GET", None:
                return HTTPStatus.OK, {"jobs": self.queue.numbers_of(tenant)}
            case "POST", None:
                try:
                    summary = Circuit(body.decode("ascii", "replace")).summary()
                except ValueError as error:
                    raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, str(error)) from None
                details = {"owner": caller["identity"], **summary}
                return HTTPStatus.CREATED, self.queue.add(tenant, details)
            case "GET", str():
                return HTTPStatus.OK, self.queue.find(tenant, int(number))
            case "DELETE", str():
                job = self.queue.find(tenant, int(number), remove=True)
                return HTTPStatus.OK, {"id": job["id"], "state": "cancelled"}
        raise Refusal(HTTPStatus.NOT_FOUND, "POST to the list of jobs, and DELETE one job")

    def log_message(self, format: str, *args: object) -> None:
        """The gateway keeps the access log."""


class Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("socket", type=Path, help="the Unix socket to listen on")
    socket: Path = parser.parse_args().socket
    try:
        server = Server(str(socket), Handler)
    except OSError as error:
        parser.error(f"can't listen on {socket}: {error}; remove it, or name another path")
    print(f"listening on {socket}", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()
