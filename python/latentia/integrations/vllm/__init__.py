"""A vLLM plug-in: Latentia as the `CUSTOM` MLA decode and prefill back ends."""

import importlib.metadata
import logging

__all__ = ["register"]

# The back ends extend classes that vLLM changes between minor releases.
_RELEASE = "0.26"


def register() -> None:
    """The `vllm.general_plugins` entry point. It selects nothing, and loads no back end."""
    # vLLM calls this whenever both packages are installed, so another release must not raise.
    installed = importlib.metadata.version("vllm")
    if not installed.startswith(f"{_RELEASE}."):
        logging.getLogger(__name__).warning(
            "Latentia's back ends are not registered: they need vLLM %s, and this is %s",
            _RELEASE,
            installed,
        )
        return

    from vllm.v1.attention.backends import registry as decode
    from vllm.v1.attention.backends.mla.prefill import registry as prefill

    decode.register_backend(
        decode.AttentionBackendEnum.CUSTOM, f"{__name__}._decode.LatentiaBackend"
    )
    prefill.register_mla_prefill_backend(
        prefill.MLAPrefillBackendEnum.CUSTOM, f"{__name__}._prefill.LatentiaPrefillBackend"
    )
