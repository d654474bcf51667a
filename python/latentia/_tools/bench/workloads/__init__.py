"""A case's inputs and the calls to time on them, with one module for each operation."""

from collections.abc import Sequence

import latentia as lt
from latentia._tools.bench.cases import Case
from latentia._tools.bench.inputs import RandomPool
from latentia._tools.bench.workloads.base import Workload
from latentia._tools.bench.workloads.decode import DecodeWorkload
from latentia._tools.bench.workloads.prefill import PrefillWorkload
from latentia._tools.bench.workloads.sparse import SparseWorkload


def make_workload(
    case: Case, pool: RandomPool, base_config: lt.Config | None = None, trace: Sequence[int] = ()
) -> Workload:
    """Its inputs are views of the pool. `base_config` gives head sizes, dtype and scale."""
    kinds: dict[str, type[Workload]] = {
        "decode": DecodeWorkload,
        "prefill": PrefillWorkload,
        "sparse": SparseWorkload,
    }
    return kinds[case.operation](case, pool, base_config, trace)
