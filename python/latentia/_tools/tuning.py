"""Times every eligible kernel on a grid of shapes, for the table that dispatch reads."""

import dataclasses
import json
import warnings
from collections.abc import Sequence
from typing import Any

from latentia import _core
from latentia._ops.config import Config
from latentia._tools.bench.cases import Case
from latentia._tools.bench.inputs import RandomPool
from latentia._tools.bench.verify import Mismatch
from latentia._tools.bench.workloads import make_workload

# The host chooses a kernel without knowing the lengths, so a shape is timed at several.
_MEAN_CONTEXTS = {"cuda": (1024, 4096, 32768), "cpu": (1024,)}
_MOST_KEYS = 2**19  # More would take longer, and rank the kernels no differently.
_PROMPTS = {"cuda": (1024, 4096), "cpu": (512,)}
_MOST_HEADS = 128

Times = dict[str, list[float]]
"""Each kernel's microseconds at each length."""


@dataclasses.dataclass(frozen=True)
class Shape:
    """What the host knows of a decode step. Prefill has one kernel for all, so no shape."""

    page_size: int
    rows: int
    requests: int


class Tuner:
    def __init__(self, config: Config, pool: RandomPool, repeats: int) -> None:
        self._config = dataclasses.replace(config, max_batch=1, max_tokens=1, max_context=1)
        self._pool, self._repeats = pool, repeats
        self.measurements: list[dict[str, Any]] = []
        self.failed: set[str] = set()
        """Kernels whose output was wrong. They are not timed again."""

    def time_decode(self, shape: Shape) -> Times:
        config = self._config
        heads = max(count for count in range(1, _MOST_HEADS + 1) if shape.rows % count == 0)
        case = Case(
            batch=shape.requests,
            heads=heads,
            q_len=shape.rows // heads,
            lengths="ramp",
            page=shape.page_size,
        )
        shortest, *longer = _MEAN_CONTEXTS[self._pool.device.type]
        contexts = [shortest, *(keys for keys in longer if keys * shape.requests <= _MOST_KEYS)]
        return self._record(
            [dataclasses.replace(case, kv_len=context) for context in contexts],
            key_dim=config.latent_dim + config.rope_dim,
            value_dim=config.latent_dim,
            cache_format=config.cache_format,
            **({"fp8_products": True} if config.fp8_products else {}),
            **dataclasses.asdict(shape),
        )

    def time_prefill(self) -> Times:
        config = self._config
        case = Case(operation="prefill", heads=config.heads)
        prompts = _PROMPTS[self._pool.device.type]
        return self._record(
            [dataclasses.replace(case, q_len=tokens, kv_len=tokens) for tokens in prompts],
            key_dim=config.nope_dim + config.rope_dim,
            value_dim=config.value_dim,
        )

    def table(self) -> str:
        """JSON, with a measurement on each line."""
        chip = json.dumps(_core.chip_name(self._pool.device))
        rows = ",\n".join(map(json.dumps, self.measurements))
        version = _core.TUNING_TABLE_VERSION
        return f'{{"version": {version}, "chip": {chip}, "measurements": [\n{rows}\n]}}\n'

    def _record(self, cases: Sequence[Case], **fields: object) -> Times:
        rounds = [self._time_kernels(case) for case in cases]
        times = {kernel: [round(one[kernel], 2) for one in rounds] for kernel in rounds[-1]}
        if times:
            self.measurements.append(
                {
                    "operation": cases[0].operation,
                    **fields,
                    "lengths": [case.kv_len for case in cases],
                    "microseconds": times,
                }
            )
        return times

    def _time_kernels(self, case: Case) -> dict[str, float]:
        workload = make_workload(case, self._pool, self._config)
        times = {}
        for kernel in workload.eligible_kernels():
            if kernel in self.failed:
                continue
            try:
                times[kernel] = workload.measure(kernel, self._repeats, rest=False).microseconds
            except Mismatch as error:
                warnings.warn(f"{error}, so it is not timed", RuntimeWarning, stacklevel=2)
                self.failed.add(kernel)
        return times
