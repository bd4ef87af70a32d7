"""Timing large plans, from networks with room to spare to those that are full everywhere."""

import json
import math
import random
from dataclasses import astuple
from pathlib import Path

from common.timing import repeated

from .model import Qshield

ROUNDS = 3
NODES = 500
DEMANDS = 10_000


def print_table(qshield: Qshield, germany50: Path | None) -> None:
    print("| Network | Links | Demands | Short | Seconds | MiB | Limited paths | Target |")
    print("|---" * 8 + "|")
    if germany50:
        topology = f"file = '{germany50.resolve()}'\nsuite = 'post-quantum'\nscale = 5"
        for capacity in ("100Mbit/s", "20Mbit/s", "5Mbit/s"):
            print_row(qshield, "germany50", capacity, topology, most_seconds=2)
    write_random_network(qshield.folder)
    topology = "file = 'random.json'\n[[demand_file]]\nfile = 'demands.csv'"
    for capacity in ("10Gbit/s", "1Gbit/s", "100Mbit/s"):
        print_row(qshield, f"{NODES} nodes", capacity, topology, most_seconds=30)


def print_row(qshield: Qshield, name: str, capacity: str, topology: str, most_seconds: int) -> None:
    scenario, output = qshield.folder / "large.toml", qshield.folder / "plan.json"
    scenario.write_text(f"[defaults]\ncpus = 64\ncapacity = '{capacity}'\n[topology]\n{topology}")
    command = qshield.command("plan", scenario, "--format", "json")
    seconds, mib = astuple(repeated(command, output, ROUNDS))
    plan = json.loads(output.read_text())
    assert all(part["load"] <= 1 + 1e-6 for part in plan["hosts"] + plan["links"])
    short = sum(demand["qos"] < 1 for demand in plan["demands"])
    cells = [name, capacity, f"{len(plan['demands']):,}", f"{short:,}", f"{seconds:.2f}"]
    cells += [f"{mib:.0f}", "yes" if plan["limited_paths"] else "no"]
    cells += ["met" if seconds < most_seconds and mib < 2048 else "MISSED"]
    print(f"| {' | '.join(cells)} |", flush=True)


def write_random_network(folder: Path) -> None:
    """Places on a square, each joined to the two nearest of those before it."""
    seeded = random.Random(1)
    places = [(seeded.uniform(0, 3000), seeded.uniform(0, 3000)) for _ in range(NODES)]
    edges = [
        {"source": node, "target": other, "dist": kilometres}
        for node, place in enumerate(places)
        for kilometres, other in sorted((math.dist(place, places[o]), o) for o in range(node))[:2]
    ]
    nodes = [{"id": node, "name": f"n{node}"} for node in range(NODES)]
    (folder / "random.json").write_text(json.dumps({"nodes": nodes, "edges": edges}))
    rows = ["from,to,rate,suite"]
    for _ in range(DEMANDS):
        one, other = seeded.sample(range(NODES), 2)
        suite = seeded.choice(["classical", "hybrid", "post-quantum"])
        rows.append(f"n{one},n{other},{seeded.randint(1, 100)},{suite}")
    (folder / "demands.csv").write_text("\n".join(rows))
