"""Installs Latentia as users do, outside the checkout. `make test-packaging` builds dist/ first."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OLDEST_TORCH, NEWEST_TORCH = "torch==2.8.0", "torch"


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    options = {"cwd": cwd, "env": environment, "stdout": subprocess.PIPE, "text": True}
    return subprocess.run([*map(str, command)], check=True, **options).stdout


class Environment:
    def __init__(self, folder):
        self.folder = folder
        run(sys.executable, "-m", "venv", folder, cwd=folder)

    def run(self, program, *arguments):
        return run(self.folder / "bin" / program, *arguments, cwd=self.folder)

    def install(self, *arguments):
        self.run("pip", "install", "--quiet", "--no-compile", *arguments)

    def assert_replay_runs(self):
        report = json.loads(self.run("latentia", "replay", "--requests=4", "--json"))
        assert (report["requests"]["served"], report["check"]["passed"]) == (4, True)
        location = self.run("python", "-c", "import latentia; print(latentia.__file__)")
        assert Path(location).is_relative_to(self.folder)


@pytest.fixture(scope="module")
def wheel():
    (path,) = (ROOT / "dist").glob("*.whl")
    return path


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("environment"))


def test_the_wheel_has_its_stubs_and_nothing_stray(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {"latentia/py.typed", "latentia/_core.pyi", "latentia/_tools/bench/cases.csv"} <= names
    assert sum(name.endswith(".so") for name in names) == 1
    assert all(name.startswith("latentia") for name in names)


@pytest.mark.parametrize("torch", [OLDEST_TORCH, NEWEST_TORCH])
def test_one_wheel_runs_under_each_torch(environment, wheel, torch):
    environment.install("--upgrade", torch, wheel)
    print(environment.run("python", "-c", "import torch; print('torch', torch.__version__)"))
    environment.assert_replay_runs()
    assert environment.run("latentia", "--version").split() == wheel.name.split("-")[:2]


def test_installing_from_a_git_url(environment):
    environment.run("pip", "uninstall", "--yes", "latentia")
    environment.install(f"git+{ROOT.as_uri()}", "--config-settings=cmake.define.LATENTIA_CUDA=OFF")
    environment.assert_replay_runs()


def test_a_cpp_project_builds_against_the_installed_package(tmp_path):
    def build(source, folder, *options):
        run("cmake", "-G", "Ninja", "-S", source, "-B", folder, *options, cwd=tmp_path)
        run("cmake", "--build", folder, cwd=tmp_path)

    json_headers = next(path for path in sys.path if path.endswith("site-packages"))
    build(
        ROOT, "library", f"-DCMAKE_PREFIX_PATH={json_headers}", "-DLATENTIA_CUDA_ARCHITECTURES=80"
    )
    run("cmake", "--install", "library", "--prefix", tmp_path / "prefix", cwd=tmp_path)
    build(ROOT / "examples", "example", f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}")
    assert "means: 2, 5.5" in run(tmp_path / "example" / "decode_step", cwd=tmp_path)
    assert "mean is 25" in run(tmp_path / "example" / "sparse_step", cwd=tmp_path)
