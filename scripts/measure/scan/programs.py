"""What `scan files` says of real programs, beside the group that each negotiates with OpenSSL."""

import json
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from common import BenchmarkError
from common.processes import LOOPBACK, free_ports, output_of, started
from common.setup import BUILD_SECONDS, build_qshield, install_peers, parser_with_binary

DEBIAN_LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")
PYTHON = "-c|import urllib.request as r; r.urlopen('{url}')"
NODE = "-e|fetch('{url}')"
GO_SOURCE = 'package main\nimport ("net/http"; "os")\nfunc main() { http.Get(os.Args[1]) }\n'
JAVA_SOURCE = "class Get { public static void main(String[] a) throws Exception { new java.net.URL(a[0]).openStream(); } }"


@dataclass(frozen=True)
class Case:
    language: str
    # A conda-forge package, or nothing for the system's.
    package: str
    # From the package's folder.
    program: str
    # With | between them.
    arguments: str
    # The file whose finding is the verdict, if that isn't the program.
    judged: str = ""
    # For a Go toolchain, which builds the program: the `go` line of go.mod.
    go_line: str = ""


CASES = [
    Case("Go", "", "bin/go", "{url}", go_line="1.19"),
    Case("Go", "go-nocgo=1.23", "bin/go", "{url}", go_line="1.23"),
    Case("Go", "go-nocgo=1.26", "bin/go", "{url}", go_line="1.26"),
    Case("Go", "go-nocgo=1.26", "bin/go", "{url}", go_line="1.22"),
    Case("Go", "kubernetes-client=1.34", "bin/kubectl", "--server={url}|--token=a|get|--raw=/"),
    Case("Go", "kubernetes-client=1.30", "bin/kubectl", "--server={url}|--token=a|get|--raw=/"),
    Case("Go", "kubernetes-helm=4", "bin/helm", "repo|add|a|{url}"),
    Case("Go", "rclone", "bin/rclone", "lsf|:http:|--http-url={url}|--low-level-retries=1"),
    Case(
        "Java",
        "",
        "lib/jvm/default-java/bin/java",
        "Get.java|{url}",
        "lib/jvm/default-java/release",
    ),
    Case("Java", "openjdk=25", "bin/java", "Get.java|{url}", "lib/jvm/release"),
    Case("Node", "", "bin/node", NODE),
    Case("Node", "nodejs=22", "bin/node", NODE),
    Case("Node", "nodejs=26", "bin/node", NODE),
    Case("Python", "", "bin/python3", PYTHON, "lib/python3.11/lib-dynload/_ssl.*"),
    Case("Python", "python=3.13", "bin/python", PYTHON, "lib/python3.13/lib-dynload/_ssl.*"),
    Case(
        "Python", "python=3.8 openssl=1.1", "bin/python", PYTHON, "lib/python3.8/lib-dynload/_ssl.*"
    ),
    Case("Rust", "xh", "bin/xh", "--ignore-stdin|{url}"),
    Case("Rust", "uv", "bin/uv", "publish|--publish-url={url}|--token=a|a-1.tar.gz"),
    Case("Rust", "uv=0.7", "bin/uv", "publish|--publish-url={url}|--token=a|a-1.tar.gz"),
    Case("C", "", "bin/curl", "{url}"),
    Case("C", "", "bin/wget", "--tries=1|{url}"),
    Case("C", "", "bin/redis-cli", "--tls|-p|{port}|ping"),
    Case("C", "curl", "bin/curl", "{url}"),
    Case("C", "wget", "bin/wget", "--tries=1|{url}"),
    Case("C", "openssl=3.6", "bin/openssl", "s_client|-connect|127.0.0.1:{port}"),
]


def main() -> None:
    binary: Path = parser_with_binary(__doc__).parse_args().binary or build_qshield()
    peers = install_peers("openssl", "debian-clients", "redis")
    outcomes = []
    with tempfile.TemporaryDirectory() as name:
        os.chdir(name)
        write_inputs(peers)
        print(
            "| Language | From | Program | Evidence | Verdict | Negotiates | |\n|---|---|---|---|---|---|---|"
        )
        for case in CASES:
            prefix = installed(case.package, peers)
            program = built(prefix / case.program, case.go_line)
            judged = next(prefix.glob(case.judged)) if case.judged else program
            libraries = prefix / "lib" if case.package else DEBIAN_LIBRARIES
            status, evidence = scanned(binary, judged, linked(judged, libraries))
            group = negotiated(peers, program, case.arguments)
            truth = "quantum-safe" if "MLKEM" in group else "classical"
            outcomes.append(
                "agrees"
                if status == truth
                else "FALSE SAFE"
                if status == "quantum-safe"
                else "miss"
            )
            cells = [
                case.language,
                case.package or "the system",
                program.name,
                evidence,
                status,
                group,
            ]
            print("|", " | ".join([*cells, outcomes[-1]]), "|", flush=True)
    print({outcome: outcomes.count(outcome) for outcome in ("agrees", "miss", "FALSE SAFE")})


def write_inputs(peers: Path) -> None:
    Path("main.go").write_text(GO_SOURCE)
    Path("Get.java").write_text(JAVA_SOURCE)
    Path("a-1").mkdir()
    Path("a-1/PKG-INFO").write_text("Metadata-Version: 2.3\nName: a\nVersion: 1\n")
    output_of(["tar", "czf", "a-1.tar.gz", "a-1/PKG-INFO"])
    request = "req -x509 -newkey ec -pkeyopt group:P-256 -noenc -subj /CN=a -keyout key -out crt"
    output_of([peers / "bin/openssl", *request.split()], quiet=True)


def installed(package: str, peers: Path) -> Path:
    if not package:
        return Path("/usr")
    prefix = peers / "programs" / re.sub(r"\W", "-", package)
    if not prefix.exists():
        create = "micromamba create -q -y --override-channels -c conda-forge -p"
        output_of([*create.split(), prefix, *package.split()], timeout=BUILD_SECONDS)
    return prefix


def built(program: Path, go_line: str) -> Path:
    if not go_line:
        return program
    Path("go.mod").write_text(f"module get\ngo {go_line}\n")
    output = Path(f"get-{go_line}").resolve()
    settings = ["CGO_ENABLED=0", "GOTOOLCHAIN=local", "GOFLAGS=-buildvcs=false"]
    output_of(
        ["env", "-u", "GOROOT", *settings, program, "build", "-o", output], timeout=BUILD_SECONDS
    )
    return output


def linked(program: Path, libraries: Path) -> list[Path]:
    """The libraries that an image of it would have. Scanning a whole /usr/lib would only be slower."""
    listed = subprocess.run(["ldd", program], capture_output=True, text=True, check=False).stdout
    names = re.findall(r"(\S+) => /", listed)
    return [libraries / name for name in names if (libraries / name).exists()]


def scanned(binary: Path, file: Path, libraries: list[Path]) -> tuple[str, str]:
    scan = json.loads(
        output_of([binary, "scan", "files", file, *libraries, "--format=json"], timeout=600)
    )
    for finding in scan["findings"]:
        if Path(finding["path"]).resolve() == file.resolve():
            return finding["status"], finding["evidence"]
    raise BenchmarkError(f"{file} has no finding.")


def negotiated(peers: Path, program: Path, arguments: str) -> str:
    """The group in the last ServerHello. The program then refuses the certificate."""
    [port] = free_ports(1)
    flags = f"s_server -accept {LOOPBACK}:{port} -cert crt -key key -www -trace"
    command = ["stdbuf", "-oL", str(peers / "bin/openssl"), *flags.split()]
    with started(command, Path("server.log"), core=None) as server:
        server.wait_until_listening(port)
        words = arguments.format(url=f"https://{LOOPBACK}:{port}/", port=port).split("|")
        home = {"HOME": str(Path.cwd()), "PATH": "/usr/bin"}
        subprocess.run(
            [program, *words], input=b"", capture_output=True, timeout=120, env=home, check=False
        )
    groups = re.findall(
        r"ServerHello.*?NamedGroup: (\S+)", Path("server.log").read_text(), re.DOTALL
    )
    if not groups:
        raise BenchmarkError(f"{program} made no TLS 1.3 handshake.")
    return str(groups[-1])
