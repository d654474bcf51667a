"""Whatever the host can see to be wrong is refused by name, before anything is written."""

import dataclasses
import math
import pickle

import pytest
import torch

import latentia as lt

CONFIG = lt.Config(heads=4, softmax_scale=0.1, max_batch=2, max_tokens=3)


@pytest.fixture(scope="module")
def attention(device):
    return lt.Attention(CONFIG, device)


def good_arguments(attention, call):
    def values(*shape, dtype=torch.bfloat16):
        return torch.ones(shape, dtype=dtype, device=attention.device)

    def integers(items):
        return torch.tensor(items, dtype=torch.int32, device=attention.device)

    cache, lse = {"cache": values(2, 64, 576)}, {"lse": values(3, 4, dtype=torch.float32)}
    rows = {"latent": values(3, 512), "rope": values(3, 64)}
    append = cache | rows | {"slots": integers([0, 1, 2])}
    absorbed = {"q_latent": values(3, 4, 512), "q_rope": values(3, 4, 64), "out": values(3, 4, 512)}
    table = {"block_table": integers([[0, 1], [1, 0]])}
    q_indptr, kv_indptr = {"q_indptr": integers([0, 1, 3])}, {"kv_indptr": integers([0, 1, 3])}
    return {
        "locate": q_indptr
        | {"kv_lens": integers([5, 5]), "tree_mask": integers([1, 1, 3]).long()}
        | table
        | {name: integers([0, 0, 0]) for name in ("positions", "requests")}
        | {"slots": integers([0, 0, 0]).long()},
        "append": append,
        "fused_append": append
        | {
            "q_rope": values(3, 4, 64),
            "positions": integers([0, 1, 2]),
            "norm_weight": values(512),
            "inverse_frequencies": values(32, dtype=torch.float32),
        },
        "gather": cache | table | {"starts": integers([0, 0])} | kv_indptr | rows,
        "keep_accepted": cache
        | table
        | {"starts": integers([0, 0]), "accepted": integers([1, 2]).long()},
        "plan": q_indptr
        | {"kv_lens": integers([5, 5]), "tree_mask": integers([1, 1, 3]).long()}
        | table,
        "decode": absorbed | cache | lse,
        "sparse": absorbed | cache | lse | {"indices": integers([[0, 1]] * 3)},
        "prefill": {"q": values(3, 4, 192), "k_nope": values(3, 4, 128), "k_rope": values(3, 64)}
        | {"v": values(3, 4, 128), "out": values(3, 4, 128)}
        | q_indptr
        | kv_indptr
        | lse,
        "merge": {name: values(3, 4, 64) for name in ("out_a", "out_b", "out")}
        | {name: values(3, 4, dtype=torch.float32) for name in ("lse_a", "lse_b", "lse")},
    }[call]


def run(attention, call, **changes):
    if call == "decode":
        run(attention, "plan")
    function = lt.merge if call == "merge" else getattr(attention, call)
    return function(**good_arguments(attention, call) | changes)


CALLS = [
    "locate",
    "append",
    "fused_append",
    "gather",
    "keep_accepted",
    "plan",
    "decode",
    "sparse",
    "prefill",
    "merge",
]
DAMAGE = {
    "a list": lambda tensor: [0],
    "float64": lambda tensor: tensor.double(),
    "bytes": lambda tensor: tensor.to(torch.uint8),
    "float8": lambda tensor: tensor.to(torch.float8_e4m3fn),
    "an extra axis": lambda tensor: tensor[None],
    "a scalar": lambda tensor: tensor.flatten()[0],
    "meta": lambda tensor: tensor.to("meta"),
}


@pytest.mark.parametrize("call", CALLS)
def test_each_bad_tensor_is_named(attention, call):
    run(attention, call)
    for name, tensor in good_arguments(attention, call).items():
        for damage in DAMAGE.values():
            with pytest.raises(lt.Error, match=rf"^{name} "):
                run(attention, call, **{name: damage(tensor)})
    attention.check()


@pytest.mark.parametrize("call", CALLS)
def test_only_lse_may_have_gaps_on_its_last_axis(attention, call):
    for name, tensor in good_arguments(attention, call).items():
        gapped = torch.stack([tensor, tensor], -1)[..., 0]
        if name.startswith("lse"):
            run(attention, call, **{name: gapped})
        else:
            with pytest.raises(lt.Error, match=rf"^{name} .* dense"):
                run(attention, call, **{name: gapped})


@pytest.mark.parametrize(
    ("call", "name", "shape", "message"),
    [
        ("decode", "q_latent", (4, 4, 512), "has 4 tokens; max_tokens is 3"),
        ("decode", "q_latent", (3, 5, 512), r"\[3, 5, 512\]; .* = \[\*, 4, 512\]"),
        ("decode", "q_rope", (2, 4, 64), r"\[2, 4, 64\]; .* = \[3, 4, 64\]"),
        ("decode", "cache", (2, 32, 576), r"page_size.* = \[\*, 64, 576\]"),
        ("decode", "out", (3, 4, 576), r"= \[3, 4, 512\]"),
        ("decode", "lse", (4, 3), r"= \[3, 4\]"),
        ("sparse", "indices", (2, 2), r"top_k\] = \[3, \*\]"),
        ("keep_accepted", "accepted", (3,), r"= \[2\]"),
        ("plan", "q_indptr", (4,), "has 3 requests; max_batch is 2"),
        ("plan", "q_indptr", (0,), "is empty"),
        ("plan", "kv_lens", (3,), r"= \[2\]"),
        ("plan", "block_table", (1, 2), r"= \[2, \*\]"),
        ("prefill", "q", (4, 4, 192), "max_tokens is 3"),
        ("prefill", "v", (4, 4, 128), r"= \[3, 4, 128\]"),
        ("prefill", "kv_indptr", (2,), r"= \[3\]"),
        ("append", "slots", (2,), r"= \[3\]"),
        ("gather", "starts", (1,), r"= \[2\]"),
        ("merge", "out_b", (3, 4, 32), r"= \[3, 4, 64\]"),
    ],
)
def test_shapes_and_limits(attention, call, name, shape, message):
    wrong = good_arguments(attention, call)[name].new_zeros(shape)
    with pytest.raises(lt.Error, match=rf"^{name} .*{message}"):
        run(attention, call, **{name: wrong})


@pytest.mark.parametrize(
    ("call", "name"),
    [
        ("decode", "out"),
        ("decode", "lse"),
        ("prefill", "out"),
        ("merge", "out"),
        ("append", "cache"),
        ("gather", "latent"),
        ("fused_append", "q_rope"),
    ],
)
def test_an_output_may_not_overlap_itself(attention, call, name):
    tensor = good_arguments(attention, call)[name]
    with pytest.raises(lt.Error, match=rf"^{name} .* overlap"):
        run(attention, call, **{name: tensor[:1].expand_as(tensor)})


def test_a_refused_call_writes_nothing_and_keeps_the_plan(attention):
    arguments = good_arguments(attention, "decode")
    run(attention, "plan")
    with pytest.raises(lt.Error, match="out shares its memory with q_latent"):
        attention.decode(**arguments | {"out": arguments["q_latent"]})
    with pytest.raises(lt.Error, match="max_q_len is -1"):
        run(attention, "plan", max_q_len=-1)
    assert (arguments["lse"] == 1).all()
    _, lse = attention.decode(**arguments)
    assert lse[0, 0].item() == pytest.approx(57.6 + math.log(5), abs=0.01)


def test_decode_needs_a_plan(device):
    fresh = lt.Attention(CONFIG, device)
    with pytest.raises(lt.Error, match="call plan first"):
        fresh.decode(**good_arguments(fresh, "decode"))


@pytest.mark.parametrize("call", ["append", "decode"])
def test_a_native_cache_takes_no_scale(attention, call):
    with pytest.raises(lt.Error, match=r"^scale .* only 'fp8' takes one"):
        run(attention, call, scale=torch.ones(1))


def test_the_workspace_must_be_whole(device):
    size = lt.workspace_bytes(CONFIG, device)
    workspace = torch.empty(size, dtype=torch.uint8, device=device)
    assert lt.Attention(CONFIG, device, workspace).workspace is workspace
    with pytest.raises(lt.Error, match=f"workspace has {size - 1} bytes; this config needs {size}"):
        lt.Attention(CONFIG, device, workspace[1:])
    with pytest.raises(lt.Error, match="workspace has dtype float32; it must be uint8"):
        lt.Attention(CONFIG, device, torch.empty(size, device=device))


def test_new_cache(attention):
    cache = attention.new_cache(3)
    assert (cache.shape, cache.dtype, cache.device) == (
        (3, 64, 576),
        CONFIG.dtype,
        attention.device,
    )
    for pages in (-1, 2**26, 1.5):
        with pytest.raises(lt.Error, match=f"pages is {pages}"):
            attention.new_cache(pages)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("heads", 0),
        ("heads", 257),
        ("heads", 16.0),
        ("heads", True),
        ("softmax_scale", 0),
        ("softmax_scale", math.nan),
        ("softmax_scale", math.inf),
        ("softmax_scale", None),
        ("rope_dim", -2),
        ("page_size", 0),
        ("max_context", 2**40),
        ("dtype", torch.float64),
        ("dtype", "bfloat16"),
        ("cache_format", "int4"),
        ("batch_invariant", "no"),
        ("force_splits", -1),
    ],
)
def test_a_bad_config_field_is_named(field, value):
    with pytest.raises(lt.Error, match=rf"^{field} is .*; it must be"):
        dataclasses.replace(CONFIG, **{field: value})


@pytest.mark.parametrize("call", ["append", "fused_append", "gather", "decode", "sparse"])
@pytest.mark.parametrize(("cache_format", "row_bytes"), [("fp8", 576), ("fp8_block", 656)])
def test_an_fp8_cache_and_its_scale(device, call, cache_format, row_bytes):
    attention = lt.Attention(dataclasses.replace(CONFIG, cache_format=cache_format), device)
    cache, one = attention.new_cache(2), torch.ones(1, 1, device=attention.device)
    assert (cache.shape, cache.dtype) == ((2, 64, row_bytes), torch.uint8)
    good = {"cache": cache, "scale": one if cache_format == "fp8" else None}
    run(attention, call, **good)
    bad_scales = [None, 1.0, one.double(), one.expand(1, 2)] if cache_format == "fp8" else [one]
    bad_caches = [cache.bfloat16(), cache.view(torch.float8_e5m2), cache[..., :-16]]
    for name, values in (("scale", bad_scales), ("cache", bad_caches)):
        for value in values:
            with pytest.raises(lt.Error, match=f"^{name} "):
                run(attention, call, **good | {name: value})


def test_a_tree_needs_a_causal_mask_and_a_word_for_each_token(attention):
    with pytest.raises(lt.Error, match=r"^tree_mask .* causal"):
        run(attention, "plan", causal=False)
    run(attention, "plan", tree_mask=torch.ones(2, dtype=torch.int64, device=attention.device))
    with pytest.raises(lt.Error, match="3 tokens, but the plan's tree_mask has 2"):
        attention.decode(**good_arguments(attention, "decode"))


@pytest.mark.parametrize("name", ["tpu", "meta", "cuda:99", None])
def test_a_bad_device(name):
    with pytest.raises(lt.Error, match=r"^device is"):
        lt.Attention(CONFIG, name)


def test_errors_and_configs_cross_processes():
    error = pickle.loads(pickle.dumps(lt.Error("why")))
    assert isinstance(error, ValueError)
    assert (type(error), str(error)) == (lt.Error, "why")
    assert pickle.loads(pickle.dumps(CONFIG)) == CONFIG


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"latent_dim": 500}, r"latent_dim.*500.*512"),
        ({"dtype": torch.float32}, r"dtype.*bfloat16"),
    ],
)
def test_a_gpu_refuses_other_sizes_when_building(fields, message):
    with pytest.raises(lt.Error, match=message):
        lt.Attention(dataclasses.replace(CONFIG, **fields), "cuda")


@pytest.mark.gpu
def test_a_gpu_refuses_host_tensors_and_unaligned_rows():
    attention = lt.Attention(CONFIG, "cuda")
    with pytest.raises(lt.Error, match="kv_lens is on cpu; it must be on cuda:0"):
        run(attention, "plan", kv_lens=torch.ones(2, dtype=torch.int32))
    wide = torch.ones(3, 4, 68, dtype=torch.bfloat16, device="cuda")
    for q_rope in (wide[..., 4:], wide[..., :64]):
        with pytest.raises(lt.Error, match=r"^q_rope .* aligned to 16 bytes"):
            run(attention, "decode", q_rope=q_rope)
