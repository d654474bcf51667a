"""An SGLang platform plug-in that lets its CUDA wheel serve an MLA model on the CPU.

The engine, scheduler, caches and layers are SGLang's own. Its layers take their PyTorch paths, and
its Triton kernels run in Triton's interpreter.
"""

import torch
from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities

from interpreter import mend_interpreter


def select():
    return None if torch.cuda.is_available() else f"{__name__}.MlaCpuPlatform"


def prepare_sparse_models():
    if torch.cuda.is_available():
        return
    from sglang.srt.arg_groups import model_hook
    from sglang.srt.layers.rotary_embedding import factory

    # For the CPU, SGLang builds only YaRN's rotary embedding. The last argument is the device.
    yarn = factory.get_rope_cpu
    factory.get_rope_cpu = lambda *args: yarn(*args) if args[5] else factory.get_rope(*args[:-1])
    # These passes ask the GPU which cache type and kernels SGLang's own sparse back end takes.
    skipped = (model_hook._dsa_kv_cache_dtype_default, model_hook._dsa_split_backend_resolution)
    run = model_hook.run_post_process_pass
    model_hook.run_post_process_pass = lambda args, step: step in skipped or run(args, step)


class MlaCpuPlatform(CpuSRTPlatform):
    _enum = PlatformEnum.OOT  # As CPU, layers would call kernels that only the CPU wheel has.
    capabilities = PlatformCapabilities(supports_triton=True)

    def init_backend(self):
        from sglang.kernels.ops.speculative import cache_locs, spec_tree

        mend_interpreter()
        # On Intel's GPUs, drafts are built and verified by Triton kernels.
        cache_locs._is_xpu = spec_tree._is_xpu = True

    def post_load_model(self, model):
        model.float()  # One of the indexer's projections is always bfloat16.

    def supports_speculative_algorithm(self, algorithm):
        return True

    def supports_speculative_draft_attention_backend(self, algorithm, backend):
        return True
