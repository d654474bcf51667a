"""vLLM's sparse models, which have no extension point for their indexer.

Unless Latentia's back end is selected, these classes add nothing to vLLM's.
"""

from vllm.config import VllmConfig
from vllm.models import deepseek_v32

from latentia.integrations.vllm._release import SPARSE_LAYERS
from latentia.integrations.vllm._selection import selected_layers


def _load() -> list[type]:
    from latentia.integrations.vllm import _sparse, _sparse_layer

    return [
        _sparse_layer.SparseLayer,
        _sparse_layer.IndexerCache,
        _sparse.SparseBackend,
        _sparse.SparseImpl,
        _sparse.SparseMetadataBuilder,
        _sparse.IndexerBackend,
        _sparse.IndexerMetadataBuilder,
    ]


class DeepseekV32ForCausalLM(deepseek_v32.DeepseekV32ForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        with selected_layers(self, vllm_config, SPARSE_LAYERS, _load):
            super().__init__(vllm_config=vllm_config, prefix=prefix)


class GlmMoeDsaForCausalLM(deepseek_v32.GlmMoeDsaForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        with selected_layers(self, vllm_config, SPARSE_LAYERS, _load):
            super().__init__(vllm_config=vllm_config, prefix=prefix)


class DeepseekV32MTP(deepseek_v32.DeepseekV32MTP):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        with selected_layers(self, vllm_config, SPARSE_LAYERS, _load):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
