"""Puts a layer of ours into a model whose decoder names its attention class outright."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

from torch import nn
from vllm.config import VllmConfig

from latentia._core import Error
from latentia.integrations._engine_release import check_release
from latentia.integrations.vllm._config import selects_latentia
from latentia.integrations.vllm._release import TESTED


@contextlib.contextmanager
def selected_layers(
    model: nn.Module, vllm_config: VllmConfig, names: Sequence[str], load: Callable[[], list[type]]
) -> Iterator[None]:
    """If our back end is selected, each of `names` stands for the first class that `load` gives."""
    if not selects_latentia(vllm_config):
        yield
        return
    check_release("vllm", TESTED, load)
    layer = load()[0]
    with contextlib.ExitStack() as patches:
        for name in names:
            patches.enter_context(mock.patch(name, layer))
        yield
    if not any(isinstance(module, layer) for module in model.modules()):
        raise Error(f"vLLM built {type(model).__name__} with its own attention, and not Latentia's")
