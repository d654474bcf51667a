"""The library stands without the commands and their dependencies."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import latentia as lt

PACKAGE = Path(lt.__file__).parent


def imported_names(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parent.parts)
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_only_the_entry_point_imports_the_tools():
    users = {
        path.relative_to(PACKAGE).parts[0]
        for path in PACKAGE.rglob("*.py")
        if any(name.startswith("latentia._tools") for name in imported_names(path))
    }
    assert users == {"_tools", "__main__.py"}


def test_importing_the_package_loads_no_tool():
    program = "import sys, latentia; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "latentia._core" in loaded
    assert [name for name in loaded if name.startswith(("latentia._tools", "matplotlib"))] == []
