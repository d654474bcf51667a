"""A program written against a release keeps working."""

import json

import pytest

import latentia as lt
from latentia._tools.cli import main

from . import surface

BY_PLACE = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")


@pytest.fixture
def released(release):
    return json.loads((release / "surface.json").read_text())


def broken_calls(old, new):
    """Why a call that fitted the old parameters would not mean the same with the new ones."""
    current = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in current:
            yield f"{name} is gone"
            continue
        new_place, new_kind, new_default = current.pop(name)
        if kind in BY_PLACE and (new_place != place or new_kind not in BY_PLACE):
            yield f"{name} has moved"
        if new_kind == "POSITIONAL_ONLY" != kind:
            yield f"{name} is no longer a keyword"
        if default is not None and new_default != default:
            yield f"{name} defaults to {new_default}, not {default}"
    for name, (_, kind, default) in current.items():
        if default is None and not kind.startswith("VAR_"):
            yield f"{name} is new and has no default"


@pytest.mark.parametrize(
    ("function", "problems"),
    [
        (lambda a, b=1, c=2, d=3: None, []),
        (lambda a, b=1: None, ["c is gone"]),
        (lambda a, *, b=1, c=2: None, ["b has moved"]),
        (lambda a, /, b=1, *, c=2: None, ["a is no longer a keyword"]),
        (lambda a, b=5, *, c=2: None, ["b defaults to 5, not 1"]),
        (lambda a, b=1, *, c=2, d: None, ["d is new and has no default"]),
    ],
)
def test_a_changed_signature_is_noticed(function, problems):
    old = surface.parameters(lambda a, b=1, *, c=2: None)
    assert list(broken_calls(old, surface.parameters(function))) == problems


def test_python_names_and_signatures(released):
    names = surface.python_names()
    assert set(released["python"]) - set(names) == set()
    problems = [
        f"{name}: {problem}"
        for name, old in released["python"].items()
        if old is not None
        for problem in broken_calls(old, names[name] or [])
    ]
    assert problems == []


def test_the_page_pools_keywords():
    """The extension's classes have no signatures to compare."""
    pool = lt.PagePool(pages=2)
    pages, _ = pool.allocate(count=1)
    pool.publish(page=pages[0], key=9)
    pool.retain(pages=pages)
    pool.release(pages=pages)
    assert pool.allocate(count=1, prefix=[9]) == (pages, 1)


def test_attributes_weights_and_presets(released):
    current = surface.attributes()
    for owner, names in released["attributes"].items():
        assert set(names) - set(current[owner]) == set(), owner


def test_flags(released):
    current = surface.flags(main)
    for name, old in released["flags"].items():
        new = current[name]
        assert new["count"] == old["count"] or (old["count"], new["count"]) == (None, "?"), name
        assert not new["choices"] or set(new["choices"]) >= set(old["choices"]) != set(), name
    required = {name for name, flag in current.items() if flag["required"]}
    assert required <= {name for name, flag in released["flags"].items() if flag["required"]}


def test_json_fields(released, tmp_path):
    assert set(released["json"]) - set(surface.json_fields(main, tmp_path)) == set()


@pytest.mark.parametrize(
    ("variable", "forced"),
    [
        ("LATENTIA_BACKEND", (True, True)),
        ("LATENTIA_DECODE_BACKEND", (True, False)),
        ("LATENTIA_PREFILL_BACKEND", (False, True)),
    ],
)
def test_variables_force_a_back_end(monkeypatch, variable, forced):
    monkeypatch.setenv(variable, "reference")
    attention, _ = surface.cache_attention("native")
    kernels = attention.decode_kernel, attention.prefill_kernel
    assert tuple(name.startswith("reference") for name in kernels) == forced
