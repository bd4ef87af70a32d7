"""Fails if the top-level modules of any crate import each other in a cycle."""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
# Tests may reach upward, and comments may link anywhere.
IGNORED = re.compile(r"//[^\n]*|#\[cfg\(test\)\]\nmod tests \{.*", re.DOTALL)


def code_of(file: Path) -> str:
    return "" if file.name == "tests.rs" else IGNORED.sub("", file.read_text())


def first_names(code: str, root: str) -> Iterator[str]:
    """The name that follows `root::` in each path, also inside braces."""
    for path in re.finditer(rf"(?<![\w:]){root}::(\w+|\{{[^;]*)", code):
        names = path[1].removeprefix("{")
        while (flat := re.sub(r"\{[^{}]*\}", "", names)) != names:
            names = flat
        yield from (match[1] for match in re.finditer(r"(?:^|,)\s*(\w+)", names))


def imports_of(source: Path) -> dict[str, set[str]]:
    roots = [source / "lib.rs", source / "main.rs"]
    files = [file for file in source.rglob("*.rs") if file not in roots]
    graph: dict[str, set[str]] = {
        file.relative_to(source).parts[0].removesuffix(".rs"): set() for file in files
    }
    homes = {module: module for module in graph}
    root_code = "".join(code_of(root) for root in roots if root.exists())
    for module, names in re.findall(r"use (?:crate::)?(\w+)::([^;]*);", root_code):
        if module in graph:
            homes |= {name: module for name in re.findall(r"\w+", names) if name not in graph}
    for file in files:
        parts = file.relative_to(source).parts
        module, depth = parts[0].removesuffix(".rs"), len(parts) - (file.name == "mod.rs")
        code = code_of(file)
        names = [*first_names(code, "crate"), *first_names(code, "::".join(["super"] * depth))]
        graph[module] |= {homes[name] for name in names if name in homes} - {module}
    return graph


def main() -> int:
    failed = False
    for source in sorted([REPOSITORY / "src", *REPOSITORY.glob("crates/*/src")]):
        try:
            TopologicalSorter(imports_of(source)).prepare()
        except CycleError as error:
            cycle = " -> ".join(reversed(error.args[1]))
            print(f"{source.relative_to(REPOSITORY)}: import cycle: {cycle}", file=sys.stderr)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
