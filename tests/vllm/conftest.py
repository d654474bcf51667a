import importlib.metadata
import os

import pytest
import torch

# Nothing leaves this machine. Without an address, vLLM would probe a public one to find its own.
os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# The engine runs in the process that builds it, and its workers take functions from the tests.
os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"  # It compiles for minutes on first use.
if not torch.cuda.is_available():
    # With no device visible, vLLM keeps Triton although it finds no driver for it.
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    os.environ["TORCH_COMPILE_DISABLE"] = "1"
    if importlib.metadata.version("vllm").startswith("0.26."):
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"  # Later releases have no other.


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    from checkpoints import save_checkpoint  # transformers reads the settings above on import.

    path = str(tmp_path_factory.mktemp("checkpoint"))
    save_checkpoint(path)
    return path


@pytest.fixture(scope="session")
def sparse_folder(tmp_path_factory):
    from checkpoints import save_checkpoint

    path = str(tmp_path_factory.mktemp("sparse"))
    save_checkpoint(path, "deepseek_v32")
    return path
