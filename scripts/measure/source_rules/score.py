"""Runs the scanner, and compares its (file, family) pairs with the labels."""

import json
from pathlib import Path
from typing import Any

from common import BenchmarkError
from common.processes import output_of

from .labels import Label

Finding = dict[str, Any]
# For each path, the first finding of each family.
Reported = dict[str, dict[str, Finding]]

PRECISION_TARGET = 0.95
DIRECT_RECALL_TARGET = 0.85
CURVES = ["EC", "ECDSA", "ECDH", "X25519", "X448", "Ed25519", "Ed448", "EdDSA", "SM2"]
FAMILY_OF = {"RSA": "RSA", "DSA": "DSA", "DH": "DH", "ElGamal": "DH", "SHA-1": "SHA-1"}
FAMILY_OF |= dict.fromkeys(["MD2", "MD4", "MD5"], "MD5") | dict.fromkeys(CURVES, "EC")


def scan(binary: Path, folder: Path, labels: list[Label]) -> Reported:
    reported: Reported = {label.path: {} for label in labels}
    command = [str(binary), "scan", "files", "--no-ignore", "--format", "json", *reported]
    for finding in json.loads(output_of(command, cwd=folder))["findings"]:
        if finding["kind"] == "code":
            reported[finding["path"]].setdefault(family_of(finding), finding)
    return reported


def family_of(finding: Finding) -> str:
    if finding["status"] == "quantum-safe":
        return "post-quantum"
    if finding.get("use") == "cipher":
        return "weak-cipher"
    if finding["algorithm"] not in FAMILY_OF:
        raise BenchmarkError(
            f"{finding['path']}:{finding['line']} has the algorithm {finding['algorithm']}, "
            "which is in no family. Add it to FAMILY_OF in scripts/measure/source_rules/score.py."
        )
    return FAMILY_OF[finding["algorithm"]]


def print_table(labels: list[Label], reported: Reported) -> None:
    print("| Language | Files | Precision | Recall, direct | Recall, direct and indirect |")
    print("|---" * 5 + "|")
    for language in dict.fromkeys(label.language for label in labels):
        print_row(language, [label for label in labels if label.language == language], reported)
    precision, recall = print_row("all", labels, reported)
    for name, share, target in (
        ("\nPrecision", precision, PRECISION_TARGET),
        ("Direct recall", recall, DIRECT_RECALL_TARGET),
    ):
        print(
            f"{name}: {share:.1%}, against {target:.0%}: {'met' if share >= target else 'MISSED'}"
        )


def print_row(name: str, labels: list[Label], reported: Reported) -> tuple[float, float]:
    """Returns the precision and the direct recall."""
    found = {(label.path, family) for label in labels for family in reported[label.path]}
    direct = {(label.path, family) for label in labels for family in label.direct}
    true = direct | {(label.path, family) for label in labels for family in label.indirect}
    counts = [(len(found & true), len(found)), (len(found & direct), len(direct))]
    counts += [(len(found & true), len(true))]
    shares = [part / whole if whole else 0 for part, whole in counts]
    cells = [f"{part / whole:.1%} ({part}/{whole})" if whole else "-" for part, whole in counts]
    print(f"| {name} | {len(labels)} | {' | '.join(cells)} |")
    return shares[0], shares[1]


def print_disagreements(labels: list[Label], reported: Reported) -> None:
    for label in labels:
        found = reported[label.path]
        for family, finding in found.items():
            if family not in label.direct | label.indirect:
                print(f"false hit: {family} {label.path}:{finding['line']} {finding['evidence']}")
        for grade, lines in (("direct", label.direct), ("indirect", label.indirect)):
            for family, line in lines.items():
                if family not in found:
                    print(f"{grade} miss: {family} {label.path}:{line}")
