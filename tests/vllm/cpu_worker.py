"""The worker of cpu_platform.py, which vLLM imports too early to hold it."""

import contextlib

from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()

    def determine_available_memory(self):
        # Without the profiling run, whose top-k sampler fails in Triton's interpreter.
        return self.cache_config.kv_cache_memory_bytes
