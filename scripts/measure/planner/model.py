"""Asking qshield for a calibration, a prediction or a measurement."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.timing import Command

Json = dict[str, Any]


@dataclass(frozen=True)
class Suite:
    group: str
    # From the leaf's key to the root's.
    chain: str
    is_mutual: bool = False

    def __str__(self) -> str:
        return f"{self.group}+{self.chain}{', mutual' * self.is_mutual}"

    def bench_flags(self) -> Command:
        return ["--group", self.group, "--chain", self.chain, *["--mutual"] * self.is_mutual]


@dataclass(frozen=True)
class Qshield:
    binary: Path
    folder: Path

    def command(self, *arguments: str | Path) -> Command:
        return [self.binary, "--home", self.folder, *arguments]

    def ask(self, *arguments: str | Path, inside: Command = ()) -> Json:
        command = [*inside, *self.command(*arguments, "--format", "json")]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        answer: Json = json.loads(done.stdout)
        return answer

    def calibrate(self, suite: Suite) -> None:
        algorithms = ",".join([suite.group, *suite.chain.split("/")])
        self.ask("bench", "calibrate", "--duration", "1s", "--algorithm", algorithms)

    def predict(self, suite: Suite, network: str, data: int, server: str = "server") -> Json:
        """For a demand from `client` that nothing could serve, by the latest calibration."""
        leaf, *issuers = suite.chain.split("/")
        (self.folder / "plan.toml").write_text(f"""{network}
            [[suite]]
            name = "it"
            key_exchange = "{suite.group}"
            signature = "{leaf}"
            issuers = {issuers}
            client_auth = {json.dumps(suite.is_mutual)}
            request = {data}
            response = {data}
            [[demand]]
            from = "client"
            to = "{server}"
            suite = "it"
            rate = 1e6
        """)
        plan = self.ask("plan", "plan.toml", "--calibration", "calibration.toml")
        demand: Json = plan["demands"][0]
        return demand
