"""vLLM's sparse models, which have no extension point for their indexer.

Unless Latentia's back end is selected, these classes add nothing to vLLM's.
"""

import contextlib
from collections.abc import Iterator
from unittest import mock

from vllm.config import VllmConfig
from vllm.models import deepseek_v32

from latentia.integrations._engine_release import check_release
from latentia.integrations.vllm._config import selects_latentia
from latentia.integrations.vllm._release import SPARSE_LAYER, TESTED


def _load() -> list[type]:
    from latentia.integrations.vllm import _sparse, _sparse_layer

    return [
        _sparse_layer.SparseLayer,
        _sparse_layer.IndexerCache,
        _sparse.SparseBackend,
        _sparse.SparseImpl,
        _sparse.SparseMetadataBuilder,
        _sparse.IndexerBackend,
    ]


@contextlib.contextmanager
def _selected_layers(vllm_config: VllmConfig) -> Iterator[None]:
    if not selects_latentia(vllm_config):
        yield
        return
    check_release("vllm", TESTED, _load)
    # vLLM's decoder layer names its attention class outright.
    with mock.patch(SPARSE_LAYER, _load()[0]):
        yield


class DeepseekV32ForCausalLM(deepseek_v32.DeepseekV32ForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        with _selected_layers(vllm_config):
            super().__init__(vllm_config=vllm_config, prefix=prefix)


class GlmMoeDsaForCausalLM(deepseek_v32.GlmMoeDsaForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        with _selected_layers(vllm_config):
            super().__init__(vllm_config=vllm_config, prefix=prefix)


class DeepseekV32MTP(deepseek_v32.DeepseekV32MTP):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        with _selected_layers(vllm_config):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
