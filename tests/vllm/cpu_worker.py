"""The worker of cpu_platform.py, which vLLM imports too early to hold it."""

import contextlib
import importlib.metadata

from vllm.v1.worker.cpu_worker import CPUWorker

from interpreter import mend_interpreter
from latentia.integrations.vllm import _workspace

mend_interpreter()

if not importlib.metadata.version("vllm").startswith("0.26."):
    # Only on CUDA would vLLM choose the sparse model that the plug-in extends.
    from vllm.models import deepseek_v32
    from vllm.models.deepseek_v32.nvidia import model, mtp

    deepseek_v32.DeepseekV32ForCausalLM = model.DeepseekV32ForCausalLM
    deepseek_v32.GlmMoeDsaForCausalLM = model.DeepseekV32ForCausalLM
    deepseek_v32.DeepseekV32MTP = mtp.DeepseekV32MTP


def refuse_uncounted_workspace(size, device):
    raise AssertionError("a workspace was allocated after vLLM had sized its cache")


class Worker(CPUWorker):
    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()

    def load_model(self, *arguments, **options):
        if self.model_config.hf_config.model_type == "deepseek_v4":
            import cpu_v4

            cpu_v4.stand_in(self.model_config.dtype)
        return super().load_model(*arguments, **options)

    def determine_available_memory(self):
        _workspace._allocate = refuse_uncounted_workspace
        # Without the profiling run, whose top-k sampler fails in Triton's interpreter.
        return self.cache_config.kv_cache_memory_bytes
