"""Uses each command that needs no Linux, as a user would. It runs on every system, by itself.

    python checks.py QSHIELD FOLDER [OTHER]

It works in FOLDER, which is new or empty. OTHER is such a folder from another system: its keys and files must
open here, and its scans and plan must say the same. The Python package is checked if it is installed.
"""

import csv
import importlib.util
import io
import json
import os
import re
import shlex
import shutil
import socket
import ssl
import subprocess
import sys
import tarfile
import threading
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[3]
QSHIELD, FOLDER, *OTHERS = (Path(argument).absolute() for argument in sys.argv[1:])
# Line endings and Ctrl-Z, which Windows changes in a stream of text.
DATA = b"a\r\nb\nc\x1a\xff\x00" * 20_000
USES_RSA = b"from cryptography.hazmat.primitives.asymmetric import rsa\nrsa.generate_private_key(3, 2048)\n"
LOG_LINE = '10.0.0.1 - - [01/Jan/2026:00:00:00 +0000] "GET / HTTP/1.1" 200 5 "-" "a" TLSv1.3 TLS_AES_128_GCM_SHA256 X25519\r\n'
NEED_LINUX = "bench,ca acme,connect,control,intercept,kubernetes,qkd,run,scan kubernetes,scan live,serve,token fetch,token rotate"
PARTIES = "--issuer https://login.example --audience billing"


def call(arguments: str, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    command = [str(QSHIELD), *shlex.split(arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, timeout=300, check=False)


def ok(arguments: str, stdin: bytes = b"") -> bytes:
    done = call(arguments, stdin)
    assert done.returncode == 0, (arguments, done.stderr)
    return done.stdout


def fails(arguments: str, message: str, code: int = 1) -> None:
    done = call(arguments)
    assert done.returncode == code and message in done.stderr.decode(), done


def described(arguments: str) -> Any:
    return json.loads(ok(f"{arguments} --format json"))


def findings(arguments: str, *fields: str) -> list[list[Any]]:
    return [[one[field] for field in fields] for one in described(arguments)["findings"]]


def write(name: str, content: bytes) -> None:
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)


def assert_private(name: str) -> None:
    if sys.platform != "win32":
        assert Path(name).stat().st_mode & 0o077 == 0, name
        return
    import ctypes

    descriptor, text, dacl = ctypes.create_string_buffer(4096), ctypes.c_wchar_p(), 4
    api = ctypes.windll.advapi32
    assert api.GetFileSecurityW(name, dacl, descriptor, 4096, ctypes.byref(ctypes.c_ulong()))
    api.ConvertSecurityDescriptorToStringSecurityDescriptorW(
        descriptor, 1, dacl, ctypes.byref(text), None
    )
    # Wine keeps only a file's mode, and adds the system's account when it reads that back.
    readers = set(re.findall(r";([^;]*)\)", text.value or "")) - {"SY"}
    assert len(readers) == 1 and not readers & {"WD", "BU", "AU"}, (name, text.value)


def check_keys() -> None:
    write("phrase", "sécret\r\n".encode())
    ok("key generate --algorithm age --out clé.key")
    ok("key generate --algorithm ML-DSA-65 --passphrase-file phrase --out sign.key")
    ok("key rotate ring --algorithm ML-DSA-44")
    ok("key rotate ring")
    assert len(described("key list ring")["keys"]) == 2
    write("age.pub", ok("key public clé.key"))
    write("sign.pub", ok("key public sign.key --passphrase-file phrase"))
    before = Path("clé.key").read_bytes()
    fails("key generate --out clé.key", "clé.key")
    fails("encrypt -r age.pub --out clé.key phrase", "private key")
    assert Path("clé.key").read_bytes() == before
    for name in ("clé.key", "sign.key", "ring"):
        assert_private(name)


def check_files() -> None:
    write("data", DATA)
    write("data.age", b"to be replaced")
    ok("encrypt -r age.pub --out data.age data")
    assert ok("decrypt -i clé.key", ok("encrypt -r age.pub --armor", DATA)) == DATA
    ok("decrypt -i clé.key --out plain data.age")
    assert_private("plain")
    write("cut.age", Path("data.age").read_bytes()[:-1])
    before = set(os.listdir())
    fails("decrypt -i clé.key --out plain cut.age", "cut.age")
    assert Path("plain").read_bytes() == DATA and set(os.listdir()) == before

    ok("key generate --algorithm age --out new.key")
    write("new.pub", ok("key public new.key"))
    write("backups/old/data.age", Path("data.age").read_bytes())
    ok("rewrap -i clé.key -i new.key -r new.pub backups")
    assert os.listdir("backups/old") == ["data.age"]
    assert ok("decrypt -i new.key backups/old/data.age") == DATA

    write("data.sig", ok("sign -k sign.key --passphrase-file phrase", DATA))
    ok("verify -k sign.pub -s data.sig data")
    fails("verify -k sign.pub -s data.sig phrase", "signature")
    write("token", ok(f"token sign -k ring {PARTIES} --valid 1d"))
    ok(f"token verify -k ring {PARTIES} token")


def check_certificates() -> None:
    ok("ca init --dir ca --root-algorithm ML-DSA-65")
    for name in ("api", "gone"):
        ok(f"ca issue --dir ca --name {name}.example --usage server --out {name}")
    ok("ca renew --dir ca api.crt")
    ok("ca revoke --dir ca --cert gone.crt")
    ok("ca list --dir ca")
    ok("cert verify api.crt --ca ca/root.crt --crl ca/crl.pem")
    assert b"revoked" in call("cert verify gone.crt --ca ca/root.crt --crl ca/crl.pem").stdout
    assert described("inspect api.key")["items"][0]["kind"] == "private key"
    assert b"X25519MLKEM768" in ok("policy show hybrid")
    for name in ("ca/root.key", "api.key"):
        assert_private(name)


def check_scan_files() -> object:
    for name in ("src/é/a.py", "src/skipped/b.py", "built/c.py"):
        write(f"tree/{name}", USES_RSA)
    write("tree/.gitignore", b"/built\n")
    with zipfile.ZipFile("tree/src/app.zip", "w") as zipped:
        zipped.writestr("lib/d.py", USES_RSA)
    with tarfile.open("tree/app.tar.gz", "w:gz") as archive:
        archive.add("tree/src/app.zip", "srv/app.zip")
        # Windows would take this name for a drive and a folder.
        entry = tarfile.TarInfo("c:e\\f.py")
        entry.size = len(USES_RSA)
        archive.addfile(entry, io.BytesIO(USES_RSA))
    scan = "scan files tree --exclude src/skipped/*.py"
    found = findings(scan, "path", "status", "fingerprint")
    assert {path.removeprefix("tree/") for path, *_ in found} == {
        "app.tar.gz/c:e\\f.py",
        "app.tar.gz/srv/app.zip/lib/d.py",
        "src/app.zip/lib/d.py",
        "src/é/a.py",
    }, found
    ok(f"{scan} --out files.json")
    assert call(f"{scan} --fail-on low").returncode != 0
    ok(f"{scan} --fail-on low --baseline files.json")
    results = json.loads(ok(f"{scan} --format sarif"))["runs"][0]["results"]
    return [found, [one["locations"][0]["physicalLocation"] for one in results]]


def check_scan_hosts() -> object:
    ok("ca init --dir old --root-algorithm ECDSA-P256 --algorithm ECDSA-P256")
    ok("ca issue --dir old --name localhost --usage server --algorithm ECDSA-P256 --out old")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("old.crt", "old.key")
    context.set_ecdh_curve("prime256v1")
    server = socket.create_server(("127.0.0.1", 0))

    def serve() -> None:
        while True:
            with suppress(OSError), server.accept()[0] as client:
                context.wrap_socket(client, server_side=True).close()

    threading.Thread(target=serve, daemon=True).start()
    scan = f"scan hosts 127.0.0.1:{server.getsockname()[1]} --timeout 30s"
    found = findings(scan, "status", "version", "key_exchange")
    assert found[0][0] == "classical", found
    return found


def check_scan_capture_and_logs() -> object:
    write("access.log", LOG_LINE.encode())
    captures = shutil.copytree(REPOSITORY / "tests/operator/scan/captures", "captures")
    names = " ".join(sorted(file.as_posix() for file in Path(captures).glob("*.pcap")))
    fields = ("server", "status", "key_exchange", "first_seen")
    ok(f"scan capture {names} --out capture.json")
    return [findings(f"scan capture {names}", *fields), findings("scan logs access.log", *fields)]


def check_report_and_plan() -> object:
    for form in ("table", "json", "cbom", "csv", "sarif", "html"):
        ok(f"report files.json capture.json --format {form} --out report.{form}")
    shutil.copytree(REPOSITORY / "examples/plan", "plan")
    plan = described("plan plan/offices.toml --html plan.html")
    rows = list(csv.reader(Path("report.csv").read_text("utf-8").splitlines()))
    return [len(rows), [round(demand["served"], 3) for demand in plan["demands"]]]


def check_commands_that_need_linux() -> None:
    for command in NEED_LINUX.split(","):
        if sys.platform == "linux":
            ok(f"{command} --help")
        else:
            fails(f"{command} --some flag", f"`qshield {command}` needs Linux", code=2)
    if sys.platform != "linux":
        fails("report files.json --send", "--send needs Linux")


def check_python_package() -> None:
    qshield = importlib.import_module("qshield")
    key = qshield.KemKey.load(Path("clé.key").read_bytes())
    qshield.decrypt_stream("data.age", "python.plain", key)
    assert Path("python.plain").read_bytes() == DATA
    assert ok("decrypt -i clé.key", qshield.encrypt(DATA, key.public_key)) == DATA
    qshield.Keyring.create("python.ring", key).rotate("ML-KEM-1024")
    assert len(described("key list python.ring")["keys"]) == 2
    assert_private("python.ring")


def check_files_from(other: Path, results: object) -> None:
    shutil.copytree(other, "other")
    assert json.loads(Path("other/results.json").read_bytes()) == results, results
    assert ok("decrypt -i other/clé.key other/data.age") == DATA
    assert ok("key public other/sign.key --passphrase-file phrase").startswith(b"-----BEGIN")
    ok("verify -k other/sign.pub -s other/data.sig data")
    ok(f"token verify -k other/ring {PARTIES} other/token")
    ok("ca issue --dir other/ca --name more.example --usage server --out more")
    ok("cert verify more.crt --ca other/ca/root.crt --crl other/ca/crl.pem")
    ok("scan files tree --exclude src/skipped --fail-on low --baseline other/files.json")
    ok("report other/capture.json capture.json")


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    os.chdir(FOLDER)
    checks = [
        check_keys,
        check_files,
        check_certificates,
        check_scan_files,
        check_scan_hosts,
        check_scan_capture_and_logs,
        check_report_and_plan,
        check_commands_that_need_linux,
    ]
    results = {}
    for check in checks:
        results[check.__name__] = check()
        print(f"{sys.platform}: {check.__name__}: passed", flush=True)
    write("results.json", json.dumps(results).encode())
    if importlib.util.find_spec("qshield"):
        check_python_package()
        print(f"{sys.platform}: check_python_package: passed", flush=True)
    for other in OTHERS:
        check_files_from(other, results)
        print(f"{sys.platform}: the files from {other.name}: passed", flush=True)


main()
