"""vLLM imports this when it selects a back end of ours, so only then is its release checked."""

from latentia.integrations._engine_release import check_release
from latentia.integrations.vllm._release import TESTED


def _load() -> list[type]:
    from latentia.integrations.vllm import _decode, _prefill

    return [
        _decode.LatentiaBackend,
        _decode.LatentiaMetadataBuilder,
        _decode.LatentiaImpl,
        _prefill.LatentiaPrefillBackend,
    ]


check_release("vllm", TESTED, _load)
LatentiaBackend, *_, LatentiaPrefillBackend = _load()
