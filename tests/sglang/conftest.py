import os

import pytest
import torch

# Nothing leaves this machine. Without an address, SGLang would probe a public one to find its own.
os.environ |= {
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
if not torch.cuda.is_available():
    os.environ |= {"TRITON_INTERPRET": "1", "TORCH_COMPILE_DISABLE": "1"}


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    from checkpoints import save_checkpoint  # transformers reads the settings above on import.

    path = str(tmp_path_factory.mktemp("checkpoint"))
    save_checkpoint(path)
    return path
