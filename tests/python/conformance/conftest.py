import pytest

import latentia as lt

from . import support
from .harness import Target, make_config, make_indexer_config

pytest.register_assert_rewrite(f"{__package__}.oracle", f"{__package__}.indexer_cases")

CPU_BACKENDS = ("cpu", "reference")
KERNELS = [
    *lt.explain(make_config(), "cpu", operations=("decode", "prefill", "sparse")),
    *lt.explain(make_indexer_config(), "cpu"),
]


def on_cpu(kernel):
    lacks_instructions = pytest.mark.skipif(
        support.lacks_instructions(kernel), reason=kernel.reason
    )
    target = Target(kernel.name, kernel.operation, "cpu")
    return pytest.param(target, id=kernel.name, marks=lacks_instructions)


def on_gpu(name, operation):
    return pytest.param(Target(name, operation, "cuda"), id=name, marks=pytest.mark.gpu)


def targets(operation):
    kernels = [kernel for kernel in KERNELS if kernel.operation == operation]
    found = [
        on_cpu(kernel) if kernel.backend in CPU_BACKENDS else on_gpu(kernel.name, operation)
        for kernel in kernels
    ]
    if all(kernel.backend in CPU_BACKENDS for kernel in kernels):
        found.append(on_gpu("auto", operation))  # So that a build without CUDA reports its skips.
    return found


@pytest.fixture(scope="session", params=targets("decode"))
def decoder(request):
    return request.param


@pytest.fixture(scope="session", params=targets("prefill"))
def prefiller(request):
    return request.param


@pytest.fixture(scope="session", params=targets("sparse"))
def lister(request):
    return request.param


@pytest.fixture(scope="session", params=targets("indexer"))
def selector(request):
    return request.param


@pytest.fixture(
    scope="session",
    params=[
        *(
            pytest.param(Target(backend, "decode", "cpu"), id=backend)
            for backend in CPU_BACKENDS
            if any(kernel.backend == backend for kernel in KERNELS)
        ),
        pytest.param(Target("auto", "decode", "cuda"), id="cuda", marks=pytest.mark.gpu),
    ],
)
def ops(request):
    """Each implementation of the cache operations and merge."""
    return request.param
