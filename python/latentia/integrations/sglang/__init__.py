"""An SGLang plug-in: Latentia as the attention back end `latentia`."""

from typing import Any

from latentia._core import Error
from latentia._ops.config import Config

__all__ = ["register"]

_NAME = "latentia"
_TESTED = ("1.0",)


def register() -> None:
    """The `sglang.srt.plugins` entry point. It selects nothing, and loads no back end."""
    from sglang.srt.arg_groups import choices
    from sglang.srt.arg_groups.model_override_base import register_model_override_predicate
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    register_attention_backend(_NAME)(_create_backend)
    register_model_override_predicate(lambda architecture: True)(_adjust_arguments)
    choices.add_attention_backend_choices([_NAME])
    choices.add_draft_attention_backend_choices([_NAME])
    choices.add_chunked_prefix_cache_attention_backend(_NAME)


def _adjust_arguments(arguments: Any, model_config: Any) -> dict[str, int]:
    decode_backend = arguments.decode_attention_backend or arguments.attention_backend
    selected = _NAME in (
        arguments.attention_backend,
        decode_backend,
        arguments.prefill_attention_backend,
    )
    if selected and model_config.model_type.startswith("deepseek_v4"):
        # SGLang would put its own back end in our place.
        raise Error("Latentia's back end does not support DeepSeek-V4 in SGLang")
    # SGLang's default of 1 would give the page table an entry for each key.
    unset = decode_backend == _NAME and arguments.page_size is None
    return {"page_size": Config.page_size} if unset else {}


def _create_backend(runner: Any) -> Any:
    from latentia.integrations._engine_release import check_release

    check_release("sglang", _TESTED, _load)
    from latentia.integrations.sglang._backend import LatentiaBackend
    from latentia.integrations.sglang._drafts import register_draft_backends
    from latentia.integrations.sglang._forms import register_forms

    backend = LatentiaBackend(runner)
    register_forms(_NAME, runner)
    register_draft_backends(_NAME)
    return backend


def _load() -> list[type]:
    from latentia.integrations.sglang import _backend, _drafts, _forms  # noqa: F401

    return [_backend.LatentiaBackend]
