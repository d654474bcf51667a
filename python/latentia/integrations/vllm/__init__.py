"""A vLLM plug-in: Latentia as the `CUSTOM` MLA decode and prefill back ends."""

import importlib.metadata
import logging

__all__ = ["register"]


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
    except (ImportError, AttributeError, TypeError) as error:
        logging.getLogger(__name__).warning(
            "Latentia's back ends are not registered: vLLM %s has another interface (%s)",
            importlib.metadata.version("vllm"),
            error,
        )
