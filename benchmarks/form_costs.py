"""Times a layer's absorbed and expanded forms, to fit src/runtime/form_costs.cpp.

python benchmarks/form_costs.py [--device cpu] [--repeats N]
"""

import argparse
import dataclasses
import itertools

import numpy as np
import torch

import latentia as lt
from latentia import _core
from latentia._tools.bench.timing import time_calls

CONSTANTS = {
    "absorbed": ("absorbed_launch", "absorb_flop", "decode_flop"),
    "expanded": ("expanded_launch", "gather_byte", "expand_flop", "prefill_flop"),
}
# Heads, query lengths and cached contexts, densest where the two forms cost about the same.
GRIDS = {
    "cuda": [
        (16, (32, 128, 192, 256, 384, 512, 2048), (0, 4096, 65536)),
        (64, (64, 160, 256, 1024), (0, 16384)),
        (128, (128, 224, 512), (1024, 8192)),
    ],
    "cpu": [(16, (8, 32, 96, 160, 256, 512), (0, 512, 4096)), (64, (32, 128, 256), (0, 2048))],
}


@dataclasses.dataclass(frozen=True)
class Point:
    config: lt.Config
    q_len: int
    kv_len: int
    chunks: int
    seconds: dict[str, float]


def time_form(step: lt.Step, q_len: int, kv_len: int, repeats: int) -> float:
    """Only what differs between the forms: from the rotated queries to each head's values."""
    config, device = step.attention.config, step.attention.device
    pages = -(-kv_len // config.page_size)
    cache = step.attention.new_cache(pages).normal_()
    q = cache.new_empty(q_len, config.heads, config.nope_dim + config.rope_dim).normal_()
    out = cache.new_empty(q_len, config.heads, config.value_dim)
    up_weight = cache.new_empty(
        config.heads * (config.nope_dim + config.value_dim), config.latent_dim
    )
    up_weight.normal_(0, config.latent_dim**-0.5)
    step.plan([q_len], [kv_len], torch.arange(pages, dtype=torch.int32, device=device)[None])
    assert step._plan is not None
    [(form, _)] = step._plan.parts
    calls = [lambda: form(q, cache, None, up_weight, out, step._enter)] * 3
    return time_calls(calls, device, repeats) / 1e6


def measure(device: torch.device, repeats: int) -> list[Point]:
    model = lt.Model.from_config("deepseek-v3")
    points = []
    for heads, q_lens, contexts in GRIDS[device.type]:
        attention = lt.Attention(model.config(heads=heads, max_batch=1), device)
        steps = {form: lt.Step(attention, form=form) for form in CONSTANTS}
        for context, q_len in itertools.product(contexts, q_lens):
            kv_len = context + q_len
            seconds = {
                form: time_form(step, q_len, kv_len, repeats) for form, step in steps.items()
            }
            chunks = -(-kv_len // steps["expanded"].chunk_tokens)
            points.append(Point(attention.config, q_len, kv_len, chunks, seconds))
        print(f"{heads} heads: {attention.decode_kernel}, {attention.prefill_kernel}")
    return points


def predict(costs: _core.FormCosts, form: str, point: Point) -> float:
    launch = costs.absorbed_launch if form == "absorbed" else point.chunks * costs.expanded_launch
    work = _core.form_seconds(point.config, costs, _core.Form[form], point.q_len, point.kv_len)
    return launch + work


def costs_from(tile: int, **constants: float) -> _core.FormCosts:
    costs = _core.FormCosts()
    costs.prefill_tile = tile
    for name, value in constants.items():
        setattr(costs, name, value)
    return costs


def fit(points: list[Point], form: str, tile: int) -> dict[str, float]:
    """Least squares on the relative error. A constant that comes out negative is held at zero."""
    names = list(CONSTANTS[form])
    while True:
        # The model is linear, so setting one constant to 1 gives the work that it prices.
        units = [costs_from(tile, **{name: 1.0}) for name in names]
        work = np.array([[predict(u, form, p) / p.seconds[form] for u in units] for p in points])
        scale = work.max(0)
        values = np.linalg.lstsq(work / scale, np.ones(len(points)), rcond=None)[0]
        if values.min() >= 0:
            return dict(zip(names, (values / scale).tolist(), strict=True))
        del names[values.argmin()]


def loss(costs: _core.FormCosts, point: Point) -> float:
    """How much longer the form that the model picks takes than the faster one."""
    chosen = min(CONSTANTS, key=lambda form: predict(costs, form, point))
    return point.seconds[chosen] / min(point.seconds.values()) - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    built_in = _core.measured_form_costs(torch.empty(0, device=device).device)

    points = measure(device, arguments.repeats)
    constants = {}
    for form in CONSTANTS:
        constants |= fit(points, form, built_in.prefill_tile)
    fitted = costs_from(built_in.prefill_tile, **constants)

    print("heads  queries   cached  absorbed µs  expanded µs  loss: built in  fitted")
    for point in points:
        absorbed, expanded = (point.seconds[form] * 1e6 for form in CONSTANTS)
        print(
            f"{point.config.heads:5} {point.q_len:8} {point.kv_len - point.q_len:8} "
            f"{absorbed:12.1f} {expanded:12.1f} "
            f"{loss(built_in, point):15.1%} {loss(fitted, point):7.1%}"
        )
    for name, value in constants.items():
        print(f".{name} = {value:.3g},")


if __name__ == "__main__":
    main()
