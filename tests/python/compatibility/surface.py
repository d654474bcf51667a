"""Describes the public surface of whichever release is imported, as plain data."""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import sys

import torch

import latentia as lt

MODULES = (
    "latentia",
    "latentia.integrations.distributed",
    "latentia.integrations.flash_mla",
    "latentia.integrations.sglang",
    "latentia.integrations.transformers",
    "latentia.integrations.vllm",
)
TINY_MODEL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "q_lora_rank": 8,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 8,
    "max_position_embeddings": 64,
}


def parameters(function):
    """Each parameter's name, kind and default. None where there is no signature to read."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [
        [one.name, one.kind.name, None if one.default is one.empty else repr(one.default)]
        for one in found
    ]


def _members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("latentia")]
    names = {name for base in ours for name in vars(base)}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    return sorted(name for name in names if not name.startswith("_"))


def python_names():
    """Every public name, with its parameters if it can be called."""
    names = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            names[path] = parameters(value)
            for member in _members(value) if inspect.isclass(value) else ():
                found = getattr(value, member, None)
                names[f"{path}.{member}"] = parameters(found) if inspect.isroutine(found) else None
    return names


def attributes():
    """The names that instances have, and the names of a layer's weights."""
    model = lt.Model.from_config(TINY_MODEL)
    runtime = lt.Runtime(model, model.config(max_batch=1, max_tokens=4), "cpu", self_check=False)
    layer = lt.Layer(model, runtime.step)
    inherited = set(dir(torch.nn.Module()))
    found = {
        type(one).__name__: sorted(n for n in set(dir(one)) - inherited if not n.startswith("_"))
        for one in (runtime, runtime.attention, runtime.step, layer, lt.PhaseTimer("cpu"))
    }
    return found | {"weights": sorted(layer.state_dict()), "presets": lt.Model.presets()}


def flags(main):
    """For each command, what each flag takes. A positional argument is named by its place."""
    (commands,) = (
        action
        for action in sys.modules[main.__module__]._parser()._actions
        if isinstance(action, argparse._SubParsersAction)
    )
    found = {}
    for command, parser in commands.choices.items():
        positional = [action for action in parser._actions if not action.option_strings]
        for action in parser._actions:
            for name in action.option_strings or [f"#{positional.index(action)}"]:
                found[f"{command} {name}"] = {
                    "count": action.nargs,
                    "required": action.required,
                    "choices": list(action.choices or ()),
                }
    return found


def run_json(main, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(out.getvalue())


def _fields(value, path):
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _fields(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _fields(item, f"{path}[]")
    if value is not None:
        yield f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"


def json_fields(main, folder):
    """The path and the type of every field that the commands print."""
    (folder / "config.json").write_text(json.dumps(TINY_MODEL))
    (folder / "trace.csv").write_text("input_length,output_length\n9,3\n900,1\n")
    runs = (
        ["explain", "--model", folder],
        ["check", "--model", folder],
        ["size", "deepseek-v3.2", "--budget=8GiB"],
        ["replay", folder / "trace.csv", "--model", folder],
    )
    reports = {run[0]: run_json(main, *run, "--device=cpu") for run in runs}
    return sorted({field for name, report in reports.items() for field in _fields(report, name)})


def values():
    """An instance of each public class that can be pickled."""
    model = lt.Model.from_config("deepseek-v2-lite")
    config = model.config(4, dtype=torch.float16, cache_format="fp8", page_size=16)
    pool = lt.PoolSize("latent", 2, 576, 3, 55296)
    sizes = ("budget_bytes", "workspace_bytes", "activation_bytes", "unused_bytes", "requests")
    sizes += ("bytes_per_token", "pages", "tokens", "request_length")
    return [
        model,
        config,
        lt.Budget(cache_bytes=2**20, pool_ratios=[3, 1]),
        lt.CacheSize(pools=(pool,), **dict.fromkeys(sizes, 7)),
        lt.KernelReport("cpu_decode", "cpu", "decode", "slower", "measured", 1.5),
        lt.KernelCheck("cpu_decode", "decode", 0.001, ""),
        lt.Request(pages=[1, 2], cached=3, token_ids=[4]),
        lt.Error("cause"),
        lt.PoolFull("cause"),
        lt.SkippedWarmUp("cause"),
        lt.PhaseTimer("cpu"),
    ]


def cache_attention(cache_format, device="cpu"):
    limits = {"page_size": 2, "max_batch": 1, "max_tokens": 4, "max_context": 4}
    config = lt.Config(heads=1, softmax_scale=0.1, cache_format=cache_format, **limits)
    scale = torch.tensor([0.02], device=device) if cache_format == "fp8" else None
    return lt.Attention(config, device), scale


def write_cache(cache_format, rows):
    """Three tokens, in the second page and then the first."""
    attention, scale = cache_attention(cache_format)
    cache = attention.new_cache(2)
    attention.append(cache, rows[:, :512], rows[:, 512:], torch.tensor([2, 3, 0]), scale)
    return cache


def read_cache(cache_format, cache, query):
    """Decode's output and LSE over those three tokens."""
    attention, scale = cache_attention(cache_format, cache.device)
    metadata = [0, 1], [3], [[1, 0]]
    attention.plan(*(torch.tensor(one, dtype=torch.int32, device=cache.device) for one in metadata))
    return attention.decode(query[..., :512], query[..., 512:], cache, scale)
