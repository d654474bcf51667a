"""Runs vLLM or SGLang twice on one GPU, with its default attention and with Latentia's.

The weights are the engine's dummy ones, and the prompts are random tokens. Each run has a process
of its own, and both get the same prompts.
"""

import argparse
import contextlib
import importlib.metadata
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from rich.console import Console
from rich.table import Table

from latentia._tools.cli._common import positive_int

YARN = {"type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}
FP8_WEIGHTS = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "scale_fmt": "ue8m0",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
# Of the large models' 256 experts in a layer, one GPU of eight holds this many.
LOCAL_EXPERTS = 32
# Fields that are left out have transformers' defaults, which are V3.2's and V4-Flash's own.
MODELS: dict[str, dict[str, Any]] = {
    "deepseek-v2-lite": {
        "model_type": "deepseek_v2",
        "architectures": ["DeepseekV2ForCausalLM"],
        "vocab_size": 102400,
        "hidden_size": 2048,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
        "intermediate_size": 10944,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "scoring_func": "softmax",
        "n_group": 1,
        "topk_group": 1,
        "max_position_embeddings": 163840,
        "rope_scaling": YARN
        | {"factor": 40.0, "original_max_position_embeddings": 4096}
        | {"mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "deepseek-v3.2": {
        "model_type": "deepseek_v32",
        "architectures": ["DeepseekV32ForCausalLM"],
        "num_hidden_layers": 4,
        "n_routed_experts": LOCAL_EXPERTS,
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "quantization_config": FP8_WEIGHTS,
        "rope_scaling": YARN
        | {"factor": 40.0, "original_max_position_embeddings": 4096}
        | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "deepseek-v4-flash": {
        "model_type": "deepseek_v4",
        "architectures": ["DeepseekV4ForCausalLM"],
        "num_hidden_layers": 7,
        "n_routed_experts": LOCAL_EXPERTS,
        "compress_ratios": [0, 4, 128, 4, 128, 4, 128],
        "topk_method": "noaux_tc",
        # On Hopper, FP4 experts need kernels that older drivers cannot load.
        "expert_dtype": "fp8",
        "quantization_config": FP8_WEIGHTS,
        "rope_scaling": YARN | {"factor": 16.0, "original_max_position_embeddings": 65536},
    },
}
WORKLOADS = ("long", "ragged", "prefix")
TITLES = {
    "output_token_ms": "Each output token, ms",
    "first_token_ms": "First token, ms",
    "tokens_per_second": "Output tokens/s",
}
OWN_TOKENS = 16  # What each request adds to a shared prefix.

Prompts = list[list[int]]
Runs = dict[str, list[dict[str, float]]]


class Progress(NamedTuple):
    request: int
    tokens: int
    """All that the request has generated so far."""
    cached_tokens: int


class Vllm:
    def __init__(self, folder: str, batch: int, context: int, options: dict[str, Any]) -> None:
        from vllm import LLM

        limits = {"max_num_seqs": batch, "max_model_len": context}
        self._llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, **limits | options)

    def stream(self, prompts: Prompts, new_tokens: int) -> Iterator[Progress]:
        from vllm import SamplingParams

        engine = self._llm.llm_engine
        for request, prompt in enumerate(prompts):
            sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
            engine.add_request(str(request), {"prompt_token_ids": prompt}, sampling)
        while engine.has_unfinished_requests():
            for result in engine.step():
                tokens = len(result.outputs[0].token_ids)
                yield Progress(int(result.request_id), tokens, result.num_cached_tokens)

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()


class Sglang:
    def __init__(self, folder: str, batch: int, context: int, options: dict[str, Any]) -> None:
        import sglang

        limits = {"max_running_requests": batch, "context_length": context}
        self._engine = sglang.Engine(
            model_path=folder, load_format="dummy", skip_tokenizer_init=True, **limits | options
        )

    def stream(self, prompts: Prompts, new_tokens: int) -> Iterator[Progress]:
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        for chunk in self._engine.generate(
            input_ids=prompts, sampling_params=sampling, stream=True
        ):
            details = chunk["meta_info"]
            yield Progress(chunk["index"], details["completion_tokens"], details["cached_tokens"])

    def close(self) -> None:
        self._engine.shutdown()


ENGINES: dict[str, type[Vllm | Sglang]] = {"vllm": Vllm, "sglang": Sglang}
SELECTING_LATENTIA: dict[str, dict[str, Any]] = {
    "vllm": {"attention_config": {"backend": "CUSTOM", "mla_prefill_backend": "CUSTOM"}},
    "sglang": {"attention_backend": "latentia"},
}


def prompt_lengths(workload: str, sizes: argparse.Namespace) -> tuple[int, list[int]]:
    """The tokens that all requests share, and then each request's own."""
    if workload == "long":
        return 0, [sizes.long_tokens]
    if workload == "prefix":
        return sizes.prefix_tokens, [OWN_TOKENS] * sizes.batch
    return 0, [sizes.mean_tokens * (2 * i + 1) // sizes.batch or 1 for i in range(sizes.batch)]


def summarise(arrivals: list[list[tuple[float, int]]]) -> dict[str, float]:
    """From each request's seconds since the start, with its count of tokens at each.

    A step that carries a prompt is far slower than the others, and a batch that drains is smaller.
    So output tokens are timed only while every request decodes.
    """
    begin, end = max(each[0][0] for each in arrivals), min(each[-1][0] for each in arrivals)
    seconds = []
    for each in arrivals:
        inside = [(moment, count) for moment, count in each if begin <= moment <= end]
        if len(inside) < 2 or inside[0][1] == inside[-1][1]:
            raise RuntimeError(
                "the requests never decoded together: raise --new-tokens, or make the batch fit "
                "the cache"
            )
        seconds.append((inside[-1][0] - inside[0][0]) / (inside[-1][1] - inside[0][1]))
    finished = max(each[-1][0] for each in arrivals)
    return {
        "output_token_ms": 1e3 * statistics.mean(seconds),
        "first_token_ms": 1e3 * statistics.mean(each[0][0] for each in arrivals),
        "tokens_per_second": sum(each[-1][1] for each in arrivals) / finished,
    }


def measure(engine: Vllm | Sglang, prompts: Prompts, new_tokens: int) -> dict[str, float]:
    arrivals: list[list[tuple[float, int]]] = [[] for _ in prompts]
    cached = [0] * len(prompts)
    start = time.perf_counter()
    for request, tokens, cached_tokens in engine.stream(prompts, new_tokens):
        if tokens:
            arrivals[request].append((time.perf_counter() - start, tokens))
            cached[request] = cached_tokens
    if any(not each or each[-1][1] != new_tokens for each in arrivals):
        raise RuntimeError(f"the engine ended a request before its {new_tokens} tokens")
    return summarise(arrivals) | {"cached_tokens": min(cached)}


def start_engine(folder: str, sizes: argparse.Namespace, options: dict[str, Any]) -> Vllm | Sglang:
    lengths = [prompt_lengths(workload, sizes) for workload in sizes.workloads]
    longest = max(shared + max(own) for shared, own in lengths)
    # SGLang keeps a few places of the context length for itself.
    return ENGINES[sizes.engine](folder, sizes.batch, longest + sizes.new_tokens + 8, options)


def run_workload(
    engine: Vllm | Sglang, workload: str, sizes: argparse.Namespace, vocabulary: int, repeat: int
) -> dict[str, float]:
    shared, own = prompt_lengths(workload, sizes)
    # Each repeat has new tokens, or the engine would find the last prompts in its cache.
    draw, tokens = random.Random(f"{workload} {repeat}"), range(vocabulary)
    prefix = draw.choices(tokens, k=shared)
    warm, *prompts = (prefix + draw.choices(tokens, k=n) for n in [1, *own])
    if shared:
        list(engine.stream([warm], 1))
    result = measure(engine, prompts, sizes.new_tokens)
    if shared and not result["cached_tokens"]:
        raise RuntimeError("the engine did not reuse the prefix from its cache")
    return result


def run_engine(folder: str, sizes: argparse.Namespace, options: dict[str, Any]) -> Runs:
    vocabulary = json.loads(Path(folder, "config.json").read_text())["vocab_size"]
    runs: Runs = {}
    with contextlib.closing(start_engine(folder, sizes, options)) as engine:
        for workload in sizes.workloads:
            repeats = range(1 + sizes.repeats)
            results = [run_workload(engine, workload, sizes, vocabulary, n) for n in repeats]
            runs[workload] = results[1:]  # The first compiles kernels.
    return runs


def print_table(title: str, default: Runs, latentia: Runs) -> None:
    table = Table("Workload", "Measure", "Default", "Latentia", "Speed-up", "Spread", title=title)
    for workload in default:
        for name, label in TITLES.items():
            sides = [[run[name] for run in runs[workload]] for runs in (default, latentia)]
            theirs, ours = map(statistics.median, sides)
            gain = ours / theirs if name == "tokens_per_second" else theirs / ours
            spread = max((max(side) - min(side)) / statistics.median(side) for side in sides)
            cells = f"{theirs:.2f}", f"{ours:.2f}", f"{gain:.2f}", f"{spread:.1%}"
            table.add_row(workload, label, *cells)
    Console(width=100).print(table)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("engine", choices=ENGINES)
    add("--model", default="deepseek-v2-lite", help=f"{', '.join(MODELS)}, or a config's folder")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="which to run")
    add("--long-tokens", type=positive_int, default=128000, help="the long request's prompt")
    add("--batch", type=positive_int, default=64, help="the requests of the other two workloads")
    add("--mean-tokens", type=positive_int, default=4096, help="the ragged batch's mean prompt")
    add("--prefix-tokens", type=positive_int, default=16384, help="the shared prefix")
    add("--new-tokens", type=positive_int, default=256, help="what each request generates")
    add(
        "--repeats",
        type=positive_int,
        default=3,
        help="timed runs of each workload, after a warm-up",
    )
    add(
        "--options", type=json.loads, default={}, help="the engine's keywords in both runs, as JSON"
    )
    add("--baseline", type=json.loads, default={}, help="further keywords in the default's run")
    add("--output", type=Path, help="a JSON file for the settings and every run")
    arguments = parser.parse_args()
    if arguments.model not in MODELS and not Path(arguments.model, "config.json").is_file():
        parser.error(
            f"--model is {arguments.model}: not one of {list(MODELS)}, nor a config's folder"
        )
    if arguments.new_tokens < 4:
        parser.error("--new-tokens must be at least 4")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    sides = {"default": arguments.baseline, "latentia": SELECTING_LATENTIA[arguments.engine]}
    runs = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.model
        if folder in MODELS:
            config = transformers.AutoConfig.for_model(**MODELS[folder], dtype="bfloat16")
            config.save_pretrained(folder := scratch)
        for side, options in sides.items():
            # Only the end of its process gives all of an engine's memory back.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                run = pool.submit(run_engine, folder, arguments, arguments.options | options)
                runs[side] = run.result()

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    versions = {name: importlib.metadata.version(name) for name in (arguments.engine, "torch")}
    title = f"{arguments.model} in {arguments.engine} {versions[arguments.engine]} on {device}"
    print_table(title, **runs)
    if arguments.output:
        report = {"device": device, "versions": versions, "settings": vars(arguments), **runs}
        arguments.output.write_text(json.dumps(report, indent=1, default=str))


if __name__ == "__main__":
    main()
