"""Tells SGLang's MLA layers which form a step takes on our back end."""

from typing import Any

from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import (
    is_in_breakable_cuda_graph,
)
from sglang.srt.models.deepseek_common.attention_backend_handler import (
    AttentionBackendRegistry,
    handle_attention_fa3,
)
from sglang.srt.models.deepseek_common.attention_forward_methods import AttnForwardMethod
from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS


def register_forms(name: str, runner: Any) -> None:
    AttentionBackendRegistry.register(name, _choose_form)
    # Back ends in this list get a query's two parts without a copy that joins them. But SGLang
    # scales Mistral's queries by position only when it makes that copy.
    listed = FORWARD_ABSORB_CORE_ATTENTION_BACKENDS
    if getattr(runner.model_config.hf_text_config, "llama_4_scaling", None):
        listed[:] = [other for other in listed if other != name]
    elif name not in listed and not runner.is_draft_worker:
        listed.append(name)


def _choose_form(layer: Any, batch: Any) -> Any:
    if not getattr(layer, "use_dsa", False):
        return handle_attention_fa3(layer, batch)  # It has the same forms at similar costs.
    if (
        batch.forward_mode.is_extend_without_speculative()
        and not is_in_breakable_cuda_graph()
        and not any(batch.extend_prefix_lens_cpu)
    ):
        # New prompts of up to top_k tokens see all their keys.
        indexer = getattr(get_attn_backend().resolve(batch.forward_mode), "indexer", None)
        if indexer is not None and max(batch.extend_seq_lens_cpu) <= indexer.config.top_k:
            return AttnForwardMethod.MHA_ONE_SHOT
    return AttnForwardMethod.MLA
