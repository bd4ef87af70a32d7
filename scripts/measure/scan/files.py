"""The measurements of `scan files`, on real packages."""

import json
import os
import shutil
import tempfile
from pathlib import Path

from common.setup import build_qshield, install_peers, parser_with_binary
from common.timing import Command, Cost, repeated, verdict
from source_rules import corpus

ROUNDS = 3
GROWTH = 10
LANGUAGES = ["python", "go", "java", "javascript", "typescript", "rust", "c"]
NAMES = "(?i)^(rsa|dsa|dh|ecdsa|ecdh|ed25519|x25519|md5|sha1|des|rc4)$"


def main() -> None:
    parser = parser_with_binary("Time `qshield scan files` beside ast-grep.")
    binary: Path = parser.parse_args().binary or build_qshield()
    ast_grep = install_peers("ast-grep") / "ast-grep/bin/ast-grep"
    packages = corpus.fetch("tuning")
    # Beside the packages, since a hard link can't leave its file system.
    with tempfile.TemporaryDirectory(dir=corpus.CACHE) as name:
        folder = Path(name)
        for copy in range(GROWTH):
            shutil.copytree(packages, folder / f"tree/{copy}", copy_function=os.link)
        small, lines, findings = scan(binary, folder / "tree/0", folder / "out", ROUNDS)
        peer = search(ast_grep, folder / "tree/0", folder / "out")
        large, more_lines, more_findings = scan(binary, folder / "tree", folder / "out", 1)
    assert (more_lines, more_findings) == (GROWTH * lines, GROWTH * findings)
    rate, growth = lines / small.seconds, large.seconds / small.seconds
    print(f"  ast-grep on the smaller: {peer.seconds:.1f} s, {peer.peak_mib:.0f} MiB")
    print(f"  qshield is {peer.seconds / small.seconds:.2f} times as fast")
    verdict(f"{rate:,.0f} lines a second, against 100,000", rate >= 100_000)
    verdict("under 300 MiB", max(small.peak_mib, large.peak_mib) < 300)
    verdict(f"ten times the tree takes {growth:.1f} times as long, against 12", growth <= 12)


def scan(binary: Path, tree: Path, output: Path, rounds: int) -> tuple[Cost, int, int]:
    """Also gives the lines of source, and the findings, with those past the limit."""
    cost = repeated(
        [binary, "scan", "files", tree, "--no-ignore", "--format", "json"], output, rounds
    )
    result = json.loads(output.read_text())
    files = result["files"]
    findings = sum(one.get("count", 1) for one in result["findings"]) + result["left_out"]
    print(
        f"  {files['read']:,} files, {files['source_lines']:,} lines of source, "
        f"{findings:,} findings: {cost.seconds:.1f} s, {cost.peak_mib:.0f} MiB",
        flush=True,
    )
    return cost, files["source_lines"], findings


def search(ast_grep: Path, tree: Path, output: Path) -> Cost:
    """One rule for each language, which is enough to make it parse and walk every file."""
    rule = {"kind": "identifier", "regex": NAMES}
    rules = "\n---\n".join(
        json.dumps({"id": language, "language": language, "rule": rule}) for language in LANGUAGES
    )
    unignored = [f"--no-ignore={what}" for what in ("hidden", "dot", "vcs", "parent")]
    command: Command = [ast_grep, "scan", "--inline-rules", rules, "--json=stream", *unignored]
    cost = repeated([*command, tree], output, ROUNDS)
    assert output.stat().st_size, "ast-grep found nothing"
    return cost
