"""No value of any argument of a public call may abort the process, or fail without a message."""

import dataclasses
import functools
import inspect
import math
import random
import warnings
from typing import NamedTuple

import numpy as np
import pytest
import torch

import latentia as lt
from latentia.integrations import flash_mla
from test_arguments import CALLS, CONFIG, good_arguments
from test_misuse import INDEXER, indexer_arguments
from test_runtime import GLM, LIMITS, MODEL, PAGE_BYTES, Network

# What Python's own protocols raise for a value of the wrong type, and lt.Error, a ValueError.
REFUSALS = (TypeError, ValueError, AttributeError)


int32 = functools.partial(torch.tensor, dtype=torch.int32)


class Hostile:
    """Every conversion of it raises."""

    def fail(self, *arguments):
        raise TypeError("no conversion")

    __index__ = __float__ = __bool__ = __len__ = __iter__ = __getitem__ = __str__ = fail

    def __repr__(self):
        return "\ud800"


def plain_values():
    numbers = [-(2**70), -(2**31), -1, 0, 1, 3, 2**31, 2**63, 0.5, math.nan, math.inf, 1j, True]
    texts = ["", "auto", "\ud800", "a\0b", b"\xff"]
    containers = [(), [None], [[0]], [-1], [2**40], [0.5], {"pages": 1}, {1}, [Hostile()]]
    others = [None, Hostile(), object, len, np.int64(1), np.zeros(2), torch.float16, CONFIG]
    return [*numbers, *texts, *containers, *others, lt.Request([0], 0, [1])]


def odd_tensors(like):
    """Tensors that resemble `like`, but for one thing."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        nested = torch.nested.nested_tensor([torch.zeros(1), torch.zeros(2)])
    like = like.view(torch.uint8) if like.dtype == torch.float8_e4m3fn else like
    dtypes = [torch.bool, torch.int8, torch.int32, torch.int64, torch.float32, torch.complex64]
    return [
        *(like.to(dtype) for dtype in dtypes),
        *(like[:0], like[1:], like[..., 1:], like[None], like[None, None, None], like.flatten()[0]),
        *(torch.cat([like, like]), torch.cat([like, like], -1), like.transpose(0, -1)),
        *(like[:1].expand_as(like), like.flatten()[:1].expand(2**40), like.to("meta")),
        *(like.to_sparse(), nested, torch.nn.Parameter(like, requires_grad=False)),
        *(torch.full_like(like, value) for value in (0, 127)),
        -like.float().to(like.dtype) if like.dtype != torch.uint8 else like.flip(0),
    ]


def overlapping_view(like, other, draw):
    """A tensor of the shape and dtype of `like` in the memory of `other`, if it fits."""
    elements = other.untyped_storage().nbytes() // like.itemsize
    if elements < like.numel():
        return other
    offset = draw.randrange(elements - like.numel() + 1)
    return like.new_empty(0).set_(other.untyped_storage(), offset, like.shape)


class Call(NamedTuple):
    function: object
    arguments: dict


def attention_call(name):
    attention = lt.Attention(CONFIG, "cpu")
    attention.plan(**good_arguments(attention, "plan"))
    function = lt.merge if name == "merge" else getattr(attention, name)
    arguments = good_arguments(attention, name)
    if name == "sparse":
        arguments |= {"lengths": int32([2, 1, 0]), "sinks": torch.zeros(CONFIG.heads)}
    return Call(function, arguments)


def second_cache_call():
    sparse, good = attention_call("sparse")
    extra = {name: good[name].clone() for name in ("cache", "indices", "lengths")}
    return Call(lambda **extra: sparse(**good, extra=tuple(extra.values())), extra)


def compressor_call(name):
    positions, frequencies = {"positions": int32([0, 1, 2])}, {"inverse_frequencies": torch.ones(4)}
    norm = frequencies | {"norm_epsilon": 1e-6, "norm_weight": torch.ones(16)}
    lists = {"requests": int32([0, 0, 0]), "table": int32([[0, 1]]), "page_size": 2}
    lists |= positions | {"slots": int32([[0, -1], [1, 0], [2, 1]]), "lengths": int32([0, 0, 0])}
    new_slots = {"new_slots": int32([-1, 0, -1])}
    if name != "compress":
        good = {
            "rotate": {"rows": torch.ones(3, 2, 16)} | positions | norm,
            "list_window": lists,
            "list_compressed": lists | new_slots | {"ratio": 2},
        }
        return Call(getattr(lt, name), good[name])
    config = dataclasses.replace(CONFIG, latent_dim=8, rope_dim=8, dtype=torch.float32)
    good = {"cache": torch.ones(2, 1, 16), "state": torch.ones(2, 2, 32), "window": lists["slots"]}
    good |= {"values": torch.ones(3, 16), "gates": torch.ones(3, 16)}
    good |= {"position_bias": torch.ones(2, 16)} | positions | new_slots | norm
    return Call(lt.Compressor(config, "cpu").compress, good)


def flash_mla_call(name):
    q, keys = torch.ones(2, 1, 2, 24).bfloat16(), torch.ones(2, 4, 1, 24).bfloat16()
    if name == "flash_mla_sparse_fwd":
        good = {"q": q[:, 0], "kv": keys[0], "indices": int32([[[0, 1]]] * 2)}
        return Call(flash_mla.flash_mla_sparse_fwd, good | {"sm_scale": 1.0, "d_v": 16})
    good = {"block_table": int32([[0], [1]]), "cache_seqlens": int32([3, 4]), "head_dim_v": 16}
    step = flash_mla.get_mla_metadata()
    if name.endswith("fp8"):
        q, keys = q.to(torch.float8_e4m3fn), keys.to(torch.float8_e4m3fn)
        step = flash_mla.get_mla_metadata_dense_fp8(good["cache_seqlens"], 2, 1)
    good |= {"q": q, "k_cache": keys, "tile_scheduler_metadata": step[0], "num_splits": step[1]}
    return Call(getattr(flash_mla, name), good)


def sparse_layer_call(name):
    model = dataclasses.replace(GLM, latent_dim=8, nope_dim=8, value_dim=8, indexer_top_k=2)
    config = model.config(max_batch=2, max_tokens=4, max_context=16)
    indexer = lt.Indexer(model.indexer_config(config), "cpu")
    layer = lt.Layer(model, lt.Step(lt.Attention(config, "cpu"), indexer=indexer))
    layer.step.plan([3], [3], int32([[0]]))
    caches = {"cache": layer.step.attention.new_cache(1), "indexer_cache": indexer.new_cache(1)}
    hidden = torch.ones(3, model.hidden_size, dtype=config.dtype)
    good = caches | {"hidden": hidden} if name == "forward" else {"requests": 1}
    return Call(getattr(layer, name), good)


def indexer_call(name):
    indexer = lt.Indexer(INDEXER, "cpu")
    indexer.plan(**indexer_arguments(indexer, "plan"))
    return Call(getattr(indexer, name), indexer_arguments(indexer, name))


def step_call(name):
    step = lt.Step(lt.Attention(MODEL.config(**LIMITS), "cpu"))
    layer, cache = lt.Layer(MODEL, step), step.attention.new_cache(2)
    hidden = torch.ones(3, MODEL.hidden_size, dtype=step.attention.config.dtype)
    both = {"block_table": int32([[0], [1]]), "positions": int32([0, 0, 1])}
    both["slots"] = int32([0, 16, 17])
    on_host = both | {"q_lens": [1, 2], "kv_lens": [1, 2]}
    on_device = both | {"q_indptr": int32([0, 1, 3]), "kv_lens": int32([1, 2]), "tokens": 3}
    step.plan(**on_host)
    if name == "forward":
        return Call(layer.forward, {"hidden": hidden, "cache": cache})

    @functools.wraps(getattr(step, name))
    def plan_and_run(**arguments):
        getattr(step, name)(**arguments)
        layer(hidden, cache)

    if name == "plan":
        return Call(plan_and_run, on_host)
    return Call(plan_and_run, on_device | {"tree_mask": torch.tensor([1, 1, 3])})


def runtime_call(name):
    network = Network("cpu", max_batch=2, max_tokens=4, max_context=16)
    runtime, budget = network.runtime, lt.Budget(cache_bytes=2 * PAGE_BYTES)

    @functools.wraps(runtime.start)
    def start(**arguments):
        runtime.close()
        runtime.start(**arguments | {"budget": arguments["budget"] or budget})

    if name == "start":
        return Call(start, {"forward": network, "budget": budget})
    runtime.start(network, budget, max_output_rows=2)
    fields = {"pages": [0], "cached": 0, "token_ids": [1, 2]}
    if name == "run":
        return Call(runtime.run, {"requests": [lt.Request(**fields)]})
    network.embedding = network.embedding[:1].expand(2**32, -1)  # Any id is the network's own.
    return Call(lambda **fields: runtime.run([lt.Request(**fields)]), fields)


def pool_call(name, **arguments):
    @functools.wraps(getattr(lt.PagePool(0), name))
    def call(**arguments):
        pool = lt.PagePool(8)
        pool.allocate(2)
        getattr(pool, name)(**arguments)

    return Call(call, arguments)


def sized(record, **good):
    """Builds a config, a model or a budget, and sizes a cache by it."""

    def call(**fields):
        given = {"model": MODEL, "config": CONFIG, "budget": lt.Budget(cache_bytes=2**30)}
        given[record] = dataclasses.replace(given[record], **fields)
        given["model"].config()
        lt.size_cache(device="cpu", **given)

    return Call(call, good)


def plain(function, **arguments):
    return lambda: Call(function, arguments)


ON_CPU = {"config": CONFIG, "device": "cpu"}
TINY = dataclasses.replace(MODEL, latent_dim=8, nope_dim=8, value_dim=8, hidden_size=8, heads=1)
SMALL = TINY.config(max_batch=2, max_tokens=4, max_context=16)
PUBLIC_CALLS = {
    **{f"Attention.{name}": functools.partial(attention_call, name) for name in CALLS},
    "Attention": lambda: Call(
        lt.Attention, ON_CPU | {"workspace": lt.Attention(**ON_CPU).workspace}
    ),
    "Attention.new_cache": lambda: Call(lt.Attention(**ON_CPU).new_cache, {"pages": 1}),
    "Attention.sparse with a second cache": second_cache_call,
    "Budget": lambda: sized("budget", **vars(lt.Budget(cache_bytes=2**30))),
    "Compressor": plain(lt.Compressor, **ON_CPU),
    "Compressor.compress": functools.partial(compressor_call, "compress"),
    "Config": lambda: sized("config", **vars(CONFIG)),
    "Indexer": plain(lt.Indexer, config=INDEXER, device="cpu"),
    **{
        f"Indexer.{name}": functools.partial(indexer_call, name)
        for name in ("append", "new_cache", "plan", "select")
    },
    "IndexerConfig": plain(
        lambda **fields: lt.workspace_bytes(lt.IndexerConfig(**fields), "cpu"), **vars(INDEXER)
    ),
    "Layer": lambda: Call(lt.Layer, {"model": TINY, "step": lt.Step(lt.Attention(SMALL, "cpu"))}),
    "Layer.forward": functools.partial(step_call, "forward"),
    "Layer.forward with an indexer": functools.partial(sparse_layer_call, "forward"),
    "Layer.new_indexer_state": functools.partial(sparse_layer_call, "new_indexer_state"),
    "Model": lambda: sized("model", **vars(MODEL)),
    "Model.cache_bytes_per_token": plain(MODEL.cache_bytes_per_token),
    "Model.config": plain(MODEL.config),
    "Model.indexer_config": plain(GLM.indexer_config),
    "Model.from_config": plain(lt.Model.from_config, source="deepseek-v3"),
    "PagePool": plain(lambda pages: lt.PagePool(pages), pages=1),
    "PagePool.allocate": lambda: pool_call("allocate", count=1, prefix=[1]),
    "PagePool.publish": lambda: pool_call("publish", page=0, key=1),
    "PagePool.release": lambda: pool_call("release", pages=[0]),
    "PagePool.retain": lambda: pool_call("retain", pages=[0]),
    "PhaseTimer": plain(lt.PhaseTimer, device="cpu"),
    "Request": functools.partial(runtime_call, "request"),
    "Runtime": plain(lt.Runtime, model=TINY, config=SMALL, device="cpu", self_check=False),
    "Runtime.run": functools.partial(runtime_call, "run"),
    "Runtime.start": functools.partial(runtime_call, "start"),
    "Step": lambda: Call(lt.Step, {"attention": lt.Attention(SMALL, "cpu")}),
    "Step.plan": functools.partial(step_call, "plan"),
    "Step.plan_decode": functools.partial(step_call, "plan_decode"),
    "explain": plain(lt.explain, **ON_CPU),
    **{
        name: functools.partial(flash_mla_call, name)
        for name in flash_mla.__all__
        if name.startswith("flash_mla")
    },
    **{
        name: functools.partial(compressor_call, name)
        for name in ("list_compressed", "list_window", "rotate")
    },
    "prefix_keys": plain(lt.prefix_keys, token_ids=[1, 2], page_size=1),
    "size_cache": plain(lt.size_cache, model=MODEL, **ON_CPU),
    "step_workspace_bytes": plain(lt.step_workspace_bytes, config=CONFIG),
    "workspace_bytes": plain(lt.workspace_bytes, **ON_CPU),
}
PUBLIC_CALLS["merge"] = PUBLIC_CALLS.pop("Attention.merge")


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # The extension's functions have no signature.
        return []
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return [one.name for one in found if one.kind not in variadic and one.name != "self"]


@pytest.mark.filterwarnings("ignore::latentia.SkippedWarmUp")
@pytest.mark.parametrize("name", PUBLIC_CALLS)
def test_any_value_is_served_or_refused(name):
    draw = random.Random(name)
    function, good = PUBLIC_CALLS[name]()
    function(**good)
    tensors = [value for value in good.values() if torch.is_tensor(value)]
    changes = []
    for argument in sorted({*good, *parameters(function)}):
        like = good.get(argument)
        values = plain_values()
        if torch.is_tensor(like):
            values += odd_tensors(like) + [overlapping_view(like, one, draw) for one in tensors]
        else:
            values += draw.sample(odd_tensors(torch.ones(2)), 4)
        changes += [{argument: value} for value in values]
    changes += [draw.choice(changes) | draw.choice(changes) for _ in range(100)]

    surprises = {}
    for change in changes:
        try:
            function(**good | change)
        except REFUSALS:
            pass
        except Exception as error:
            # PyTorch itself refuses to take an odd tensor's truth, shape or values.
            if isinstance(error, RuntimeError) and any(map(torch.is_tensor, change.values())):
                continue
            surprises.setdefault((*change, type(error).__name__), str(error)[:100])
    assert not surprises
