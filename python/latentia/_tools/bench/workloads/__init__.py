"""A case's inputs and the calls to time on them, with one module for each operation."""

from collections.abc import Sequence

import latentia as lt
from latentia._tools.bench.cases import Case
from latentia._tools.bench.inputs import RandomPool
from latentia._tools.bench.workloads.base import AttentionWorkload, Workload
from latentia._tools.bench.workloads.decode import DecodeWorkload
from latentia._tools.bench.workloads.indexer import IndexerWorkload
from latentia._tools.bench.workloads.layer import LayerWorkload
from latentia._tools.bench.workloads.prefill import PrefillWorkload
from latentia._tools.bench.workloads.sparse import SparseWorkload
from latentia._tools.bench.workloads.v4 import V4Workload


def make_workload(
    case: Case, pool: RandomPool, base_config: lt.Config | None = None, trace: Sequence[int] = ()
) -> Workload:
    """Its inputs are views of the pool. `base_config` gives head sizes, dtype and scale."""
    if case.operation == "indexer":
        return IndexerWorkload(case, pool, trace)
    if case.operation == "layer":
        return LayerWorkload(case, pool.device, trace)
    kinds: dict[str, type[AttentionWorkload]] = {
        "decode": DecodeWorkload,
        "prefill": PrefillWorkload,
        "sparse": SparseWorkload,
        "v4": V4Workload,
    }
    return kinds[case.operation](case, pool, base_config, trace)
