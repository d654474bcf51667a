"""The back ends of a draft model that proposes a chain of tokens."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from latentia.integrations.sglang._backend import LatentiaBackend


class DraftSteps:
    """A back end for each decode step of a draft. They share the first one's workspace."""

    needs_cpu_seq_lens = False

    def __init__(self, runner: Any, steps: int) -> None:
        first = LatentiaBackend(runner)
        # The last token of a draft is never fed back.
        self.attn_backends = [copy.copy(first) for _ in range(steps - 1)]
        for drafted, backend in enumerate(self.attn_backends, 1):
            backend.drafted = drafted
        self.attn_backend_list = self.attn_backends
        self.runner_ids = first.runner_ids

    def init_forward_metadata(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata(forward_batch)

    init_forward_metadata_in_graph = init_forward_metadata

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """The graph holds all the preparation."""

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """The graph's own memory holds its steps."""


@functools.cache
def register_draft_backends(name: str) -> None:
    """SGLang's factory has a closed table of names, so a hook adds ours to it."""

    def create(
        original: Callable[..., Any],
        factory: Any,
        backend_name: str,
        backend_map: dict[str, Any],
        error_template: str,
        stamps_children: bool = False,
    ) -> Any:
        def ours() -> tuple[str, Any]:
            runner = factory.draft_model_runner
            if stamps_children:
                return name, DraftSteps(runner, factory.speculative_num_steps)
            return name, LatentiaBackend(runner)

        backends = backend_map | {name: ours}
        return original(factory, backend_name, backends, error_template, stamps_children)

    target = "sglang.srt.speculative.draft_utils.DraftBackendFactory._create_backend"
    HookRegistry.register(target, create, HookType.AROUND)
    HookRegistry.apply_hooks()
