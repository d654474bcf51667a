"""vLLM's DeepSeek-V4 models, which choose their layer from a closed list of back ends.

Unless Latentia's back end is selected, these classes add nothing to vLLM's.
"""

from vllm.config import VllmConfig
from vllm.models import deepseek_v4

from latentia.integrations.vllm._release import V4_LAYERS
from latentia.integrations.vllm._selection import selected_layers


def _load() -> list[type]:
    from latentia.integrations.vllm import _v4_layer, _v4_step

    return [
        _v4_layer.V4Layer,
        _v4_layer.LayerIndexer,
        _v4_layer.KeyCache,
        _v4_layer.StateCache,
        _v4_step.RowBackend,
        _v4_step.WindowBackend,
        _v4_step.CacheMetadataBuilder,
    ]


class DeepseekV4ForCausalLM(deepseek_v4.DeepseekV4ForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        with selected_layers(self, vllm_config, V4_LAYERS, _load):
            super().__init__(vllm_config=vllm_config, prefix=prefix)


class DeepSeekV4MTP(deepseek_v4.DeepSeekV4MTP):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        with selected_layers(self, vllm_config, V4_LAYERS, _load):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
