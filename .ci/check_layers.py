"""Checks that the C++ sources depend on each other in one direction only."""

import graphlib
import itertools
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

# A file may include only from its own layer and from those listed before it.
LAYERS = (
    "include/latentia",
    "src/base",
    "src/formats",
    "src/backends/interface",
    "src/backends/reference",
    "src/backends/cpu",
    "src/backends/cuda",
    "src/backends/portable",
    "src/backends/hopper",
    "src/dispatch",
    "src/api",
    "src/c_api",
    "src/model",
    "src/runtime",
    "src/tools",
    "python/bindings",
)
_SUFFIXES = {".h", ".hpp", ".cuh", ".c", ".cpp", ".cu"}
_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
_IMPORT = re.compile(r"\b(?:import_|PyImport_\w+)\(\s*([^,)]*)")


def _sources(root: Path, *folders: str) -> list[Path]:
    paths = (path for folder in folders for path in (root / folder).rglob("*"))
    return sorted(path.relative_to(root) for path in paths if path.suffix in _SUFFIXES)


def _included(root: Path, source: Path) -> Iterator[Path]:
    """The project's own headers. System headers and generated ones are not in the tree."""
    for name in _INCLUDE.findall((root / source).read_text(encoding="utf-8")):
        places = (
            Path(os.path.normpath(Path(folder, name)))
            for folder in (source.parent, "src", "include")
        )
        if header := next((place for place in places if (root / place).is_file()), None):
            yield header


def _layer(path: Path) -> int | None:
    return next((rank for rank, layer in enumerate(LAYERS) if path.is_relative_to(layer)), None)


def include_problems(root: Path) -> Iterator[str]:
    uses: dict[Path, dict[Path, str]] = defaultdict(dict)
    for source in _sources(root, "include", "src", "python/bindings"):
        if (rank := _layer(source)) is None:
            yield f"{source} is in no layer; add its folder to LAYERS in .ci/check_layers.py"
            continue
        for header in _included(root, source):
            edge = f"{source} includes {header}"
            if (_layer(header) or 0) > rank:
                yield f"{edge}, which is in a higher layer"
            if header.parent != source.parent:
                uses[source.parent].setdefault(header.parent, edge)
    # The folders within a layer have no fixed order, but they must have some order.
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        edges = (uses[user][used] for used, user in itertools.pairwise(cycle))
        yield "folders include each other: " + "; ".join(edges)


def import_problems(root: Path) -> Iterator[str]:
    for source in _sources(root, "python/bindings"):
        for module in _IMPORT.findall((root / source).read_text(encoding="utf-8")):
            if not re.fullmatch(r'"(?!latentia\b)\w[\w.]*"', module):
                yield f"{source} imports {module}; it may import only other packages, by name"


def main(root: Path) -> int:
    problems = [*include_problems(root), *import_problems(root)]
    print(*problems or ["The layers are in order."], sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main(Path(__file__).parents[1]))
