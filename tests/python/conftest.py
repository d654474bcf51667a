import os

import hypothesis
import pytest
import torch

import latentia as lt

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")

# The caller's settings must not choose kernels for the tests.
for variable in ("BACKEND", "DECODE_BACKEND", "PREFILL_BACKEND", "INDEXER_BACKEND", "TUNING_TABLE"):
    os.environ.pop(f"LATENTIA_{variable}", None)


def why_no_gpu():
    try:
        lt.workspace_bytes(lt.Config(heads=1, softmax_scale=1), "cuda")
    except lt.Error as error:
        return str(error) if torch.cuda.is_available() else "needs a GPU"
    return None


def pytest_collection_modifyitems(items):
    if reason := why_no_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def free_gpu_memory():
    """Several processes share a GPU under xdist, and some tests take gigabytes."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)
