"""`make lint-layers` finds each kind of dependency that it is there to forbid."""

import runpy
from pathlib import Path

import pytest

check = runpy.run_path(str(Path(__file__).parents[2] / ".ci" / "check_layers.py"))["main"]

TREE = {
    "include/latentia/error.hpp": "#include <string>",
    "src/base/message.hpp": '#include "latentia/error.hpp"',
    "src/backends/cuda/ptx/a.cuh": '#include "base/message.hpp"',
    "src/backends/cuda/plan/b.cuh": '#include "backends/cuda/ptx/a.cuh"',
    "src/backends/cuda/ops.cuh": '#include "backends/cuda/plan/b.cuh"',
    "src/api/workspace.hpp": "",
    "python/bindings/convert.cpp": 'nb::module_::import_("torch");',
}


@pytest.mark.parametrize(
    ("path", "text", "message"),
    [
        ("src/tools/fine.cpp", '#include "api/workspace.hpp"', None),
        ("src/dispatch/a.cpp", '#include "api/workspace.hpp"', "in a higher layer"),
        ("src/dispatch/a.cpp", '#include "../api/workspace.hpp"', "in a higher layer"),
        ("include/latentia/a.h", "#include <base/message.hpp>", "in a higher layer"),
        ("src/backends/cuda/ptx/c.cu", '#include "backends/cuda/ops.cuh"', "include each other"),
        ("src/extra/a.cpp", "", "is in no layer"),
        ("python/bindings/a.cpp", 'nb::module_::import_("latentia._ops");', "imports"),
        ("python/bindings/a.cpp", "PyImport_ImportModule(name);", "imports name"),
    ],
)
def test_each_forbidden_dependency_is_named(tmp_path, capsys, path, text, message):
    for name, content in (TREE | {path: text}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert check(tmp_path) == (message is not None)
    out = capsys.readouterr().out
    assert (
        out == "The layers are in order.\n" if message is None else message in out and path in out
    )
