"""The entry point, the back ends' parts outside an engine, and the examples of docs/vllm.md."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch
import transformers

import latentia as lt
from engine import ENGINE, OLDEST_RELEASE, in_new_process

PAGE = (Path(__file__).parents[2] / "docs" / "vllm.md").read_text()


def run_example(folder):
    options = {name: value for name, value in ENGINE.items() if name != "attention_config"}
    names = {"folder": folder, "options": options}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    return len(names["result"].outputs[0].token_ids)


def test_python_example(folder):
    assert in_new_process(run_example, folder) == 4


def parse_command(folder):
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    flags = shlex.split(re.search(r"vllm serve MODEL (.*)", PAGE)[1])
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    arguments = EngineArgs.from_cli_args(parser.parse_args(["--model", folder, *flags]))
    config = arguments.create_engine_config().attention_config
    return [each.get_class().__name__ for each in (config.backend, config.mla_prefill_backend)]


def test_command_selects_both_back_ends(folder):
    assert in_new_process(parse_command, folder) == ["LatentiaBackend", "LatentiaPrefillBackend"]


def start(folder, options):
    from vllm import LLM

    try:
        LLM(folder, **ENGINE | options)
    except ValueError as error:  # pydantic's errors cannot cross between processes.
        raise ValueError(str(error)) from None


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype not supported"),
        ({"kv_cache_dtype": "fp8_ds_mla", "dtype": "float16"}, "needs a bfloat16 model"),
    ],
)
def test_refuses_other_cache_types(folder, options, reason):
    with pytest.raises(ValueError, match=reason):
        in_new_process(start, folder, options)


def test_refuses_a_model_that_would_ignore_the_back_end(tmp_path):
    name = "DeepseekV4ForCausalLM" if OLDEST_RELEASE else "DeepseekV4ForConditionalGeneration"
    config = transformers.AutoConfig.for_model("deepseek_v4", architectures=[name]).to_dict()
    # vLLM 0.26 reads only the publisher's spelling of these.
    for field in ("layer_types", "mlp_layer_types", "rope_parameters"):
        del config[field]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=f"does not support {name}"):
        in_new_process(start, str(tmp_path), {})


def reasons_to_refuse(features):
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.selector import AttentionSelectorConfig

    from latentia.integrations.vllm._decode import LatentiaBackend

    plain = AttentionSelectorConfig(576, torch.bfloat16, "auto", 48, use_mla=True)._asdict()
    plain["device_capability"] = DeviceCapability(8, 0)
    changes = [{}, *({feature: True} for feature in features)]
    return [len(LatentiaBackend.validate_configuration(**plain | each)) for each in changes]


def test_declares_what_it_lacks():
    features = [
        "use_sparse",
        "use_pcp",
        "use_batch_invariant",
        "use_non_causal",
        "has_sliding_window",
    ]
    assert in_new_process(reasons_to_refuse, features) == [0] + [1] * len(features)


def prefill_whole_keys(folder, q, k, v, indptr):
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers.attention.mla_attention import MLACommonPrefillMetadata

    config = EngineArgs(folder, **ENGINE).create_engine_config()
    backend_class = config.attention_config.mla_prefill_backend.get_class()
    backend = backend_class(q.shape[1], 0.1, 512, 128, 64, 128, config).clone()
    device, dtype = backend.attention.device, backend.attention.config.dtype
    backend.prepare_metadata(MLACommonPrefillMetadata(None, indptr.to(device), len(q)))
    inputs = [each.to(device, dtype) for each in (q, k, v)]
    with pytest.raises(lt.Error, match="output_scale"):
        backend.run_prefill_new_tokens(*inputs, False, output_scale=torch.ones(1))
    out, lse = backend.run_prefill_new_tokens(*inputs, return_softmax_lse=True)
    return out.is_contiguous() and lse.is_contiguous(), lse.tolist()


def test_prefill_takes_the_keys_of_other_decode_back_ends(folder):
    """They repeat the rotary part for each head, and vLLM's merge needs a dense [H, T] LSE."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(9, 4, width).bfloat16().float() for width in (192, 192, 128))
    k[:, 1:, 128:] = k[:, :1, 128:]
    dense, lse = in_new_process(prefill_whole_keys, folder, q, k, v, torch.tensor([0, 9]).int())
    scores = 0.1 * torch.einsum("thd,shd->hts", q, k) + torch.full((9, 9), -torch.inf).triu(1)
    assert dense
    torch.testing.assert_close(torch.tensor(lse), scores.logsumexp(2), atol=1e-3, rtol=0)
