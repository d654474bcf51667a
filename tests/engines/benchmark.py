"""Runs benchmarks/engines.py on a small checkpoint's config."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "engines.py"
SIZES = "--long-tokens=150 --batch=3 --mean-tokens=20 --prefix-tokens=64 --new-tokens=8 --repeats=1"


def assert_benchmark_runs(engine, folder, output, options, baseline):
    """`options` may be the tests' own, of which the script's are left out."""
    own = ("attention_", "skip_tokenizer_init", "max_model_len", "context_length")
    options = {name: value for name, value in options.items() if not name.startswith(own)}
    flags = {"model": folder, "output": output}
    flags |= {"options": json.dumps(options), "baseline": json.dumps(baseline)}
    command = [sys.executable, SCRIPT, engine, *SIZES.split()]
    command += [f"--{name}={value}" for name, value in flags.items()]
    table = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(table)
    assert table.count("Each output token") == 3
    report = json.loads(output.read_text())
    for side in ("default", "latentia"):
        cached = {workload: run["cached_tokens"] for workload, [run] in report[side].items()}
        assert cached == {"long": 0, "ragged": 0, "prefix": 64}
