"""Encrypting and decrypting 10 GB, beside Go's age."""

import os
import subprocess
from pathlib import Path
from statistics import median

from common.timing import Command, measure, typical, verdict

ROUNDS = 3
SMALL, LARGE = 10**8, 10**10


def compare_streams(qshield: Path, age: Path, folder: Path) -> None:
    key, plain, encrypted = (folder / name for name in ["key", "plain", "encrypted"])
    measure([qshield, "key", "generate", "--algorithm", "age"], key)
    recipient = subprocess.check_output([qshield, "key", "public", key], text=True).strip()
    jobs: dict[str, list[Command]] = {
        "encrypt": [[qshield, "encrypt", "-r", recipient, plain], [age, "-r", recipient, plain]],
        "decrypt": [[qshield, "decrypt", "-i", key, encrypted], [age, "-d", "-i", key, encrypted]],
    }
    small_peak = {}
    for size in [SMALL, LARGE]:
        with plain.open("wb") as file:
            file.truncate(size)
        measure(jobs["encrypt"][0], encrypted)
        os.sync()
        for command in jobs["decrypt"]:
            check_gives(command, plain)
        for job, commands in jobs.items():
            runs = [[measure(one, Path(os.devnull)) for one in commands] for _ in range(ROUNDS)]
            ratio = median(our.seconds / their.seconds for our, their in runs)
            ours, theirs = (typical(column) for column in zip(*runs, strict=True))
            if size == SMALL:
                small_peak[job] = ours.peak_mib
                continue
            print(
                f"{job} 10 GB: {ours.seconds:.1f} s, and {theirs.seconds:.1f} for age: {ratio:.2f}"
            )
            print(f"  peak memory {ours.peak_mib:.1f} MiB, and {small_peak[job]:.1f} for 100 MB")
            verdict("no slower than age", ratio <= 1)
            verdict("constant memory", ours.peak_mib <= small_peak[job] + 1)


def check_gives(command: Command, expected: Path) -> None:
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        subprocess.run(["cmp", "-", expected], stdin=child.stdout, check=True)
    assert child.returncode == 0
