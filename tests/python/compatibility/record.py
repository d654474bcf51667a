"""Writes the folder against which later releases are tested. Run it once, under the release:

PYTHONPATH=RELEASE/python:tests/python python -m compatibility.record
"""

import json
import pickle
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

import latentia as lt
from compatibility import surface


def _find_main():
    """The module of the commands is private, so it is found as `python -m latentia` finds it."""
    with mock.patch("sys.exit"), mock.patch.object(sys, "argv", ["latentia", "explain"]):
        from latentia.__main__ import main
    return main


def _write_json(path, document):
    """With an entry on each line, so that a change is easy to read."""
    sections = []
    for name, section in document.items():
        if isinstance(section, dict):
            lines = (f"{json.dumps(key)}: {json.dumps(item)}" for key, item in section.items())
            sections.append(f'"{name}": {{\n' + ",\n".join(lines) + "\n}")
        else:
            sections.append(f'"{name}": {json.dumps(section, indent=0)}')
    path.write_text("{" + ",\n".join(sections) + "}\n")


def _caches():
    torch.manual_seed(0)
    rows, query = torch.randn(3, 576).bfloat16(), torch.randn(1, 1, 576).bfloat16()
    stored = {"rows": rows, "query": query}
    for name in ("native", "fp8", "fp8_block"):
        cache = surface.write_cache(name, rows)
        stored[name] = cache, *surface.read_cache(name, cache, query)
    return stored


def record(folder, scratch):
    main = _find_main()
    described = {
        "python": surface.python_names(),
        "attributes": surface.attributes(),
        "flags": surface.flags(main),
        "json": surface.json_fields(main, scratch),
    }
    _write_json(folder / "surface.json", described)
    (folder / "values.pickle").write_bytes(pickle.dumps(surface.values()))
    torch.save(_caches(), folder / "caches.pt")
    quick = ["--device=cpu", "--repeats=1"]
    tune = ["tune", f"--model={scratch}", "--dtype=float32", "--rows=2"]
    assert main([*tune, *quick, f"--output={folder / 'tuning.json'}"]) == 0
    shapes = ["kv_len=64", "operation=prefill,kv_len=64", "operation=sparse,kv_len=64,top_k=8"]
    bench = ["bench", "--shape", *shapes, "--suite=overheads", "--all-kernels"]
    assert main([*bench, *quick, f"--output={folder / 'bench.json'}"]) == 0


if __name__ == "__main__":
    target = Path(__file__).parent / lt.__version__
    target.mkdir()
    with tempfile.TemporaryDirectory() as temporary:
        record(target, Path(temporary))
