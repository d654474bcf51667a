"""A vLLM plug-in: Latentia as the `CUSTOM` MLA back ends, for dense and sparse models."""

import importlib.metadata
import logging
from typing import Any

from latentia._core import Error
from latentia.integrations.vllm._release import FIXED_BACKENDS, SPARSE_MODULE, V4_MODULE, serves_v4

__all__ = ["register"]

# Each architecture's class, which has the same name in vLLM and here.
_MODELS = {
    "DeepseekV32ForCausalLM": "DeepseekV32ForCausalLM",
    "GlmMoeDsaForCausalLM": "GlmMoeDsaForCausalLM",
    "DeepseekV32MTPModel": "DeepseekV32MTP",
    "DeepseekV4ForCausalLM": "DeepseekV4ForCausalLM",
    "DeepSeekV4MTPModel": "DeepSeekV4MTP",
}


def register() -> None:
    """The `vllm.general_plugins` entry point. It selects nothing, and loads no back end."""
    # vLLM calls this whenever both packages are installed, so no release may make it raise.
    try:
        from vllm.v1.attention.backends import registry as decode
        from vllm.v1.attention.backends.mla.prefill import registry as prefill

        decode.register_backend(
            decode.AttentionBackendEnum.CUSTOM, f"{__name__}._backends.LatentiaBackend"
        )
        prefill.register_mla_prefill_backend(
            prefill.MLAPrefillBackendEnum.CUSTOM, f"{__name__}._backends.LatentiaPrefillBackend"
        )
        _register_refusals(_register_models())
    except (ImportError, AttributeError, TypeError) as error:
        logging.getLogger(__name__).warning(
            "Latentia's back ends are not registered: vLLM %s has another interface (%s)",
            importlib.metadata.version("vllm"),
            error,
        )


def _register_models() -> set[str]:
    """Returns the architectures that now have a class of ours."""
    from vllm import ModelRegistry

    ours = {SPARSE_MODULE: f"{__name__}._models"}
    if serves_v4():
        ours[V4_MODULE] = f"{__name__}._v4_models"
    served = set()
    for architecture, name in _MODELS.items():
        model = ModelRegistry.models.get(architecture)
        module = getattr(model, "module_name", None)
        # Ours extend vLLM's own classes, so another plug-in's model stays.
        if module in ours and model.class_name == name:
            module = ours[module]
            ModelRegistry.register_model(architecture, f"{module}:{name}")
        if module in ours.values():
            served.add(architecture)
    return served


def _register_refusals(served: set[str]) -> None:
    """Some of vLLM's models would ignore the selection, and run their own kernels in silence."""
    from vllm import ModelRegistry
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig

    for architecture in ModelRegistry.models:
        if architecture.startswith(FIXED_BACKENDS) and architecture not in served:
            checks = MODELS_CONFIG_MAP.get(architecture, VerifyAndUpdateConfig)
            MODELS_CONFIG_MAP[architecture] = _refusing(checks, architecture)


def _refusing(checks: Any, architecture: str) -> type:
    class Refusing(checks):
        @staticmethod
        def verify_and_update_config(vllm_config: Any) -> None:
            from latentia.integrations.vllm._config import selects_latentia

            if selects_latentia(vllm_config):
                raise Error(f"Latentia's back end does not support {architecture} in vLLM")
            checks.verify_and_update_config(vllm_config)

    return Refusing
