"""Transformer-base on one GPU: `runner train` against a plain `nn.Transformer` loop.

python -m benchmarks.gpu [--json FILE]
"""

import argparse
import json
import statistics
import tempfile
import time
import warnings
from itertools import pairwise
from pathlib import Path

import torch

from benchmarks.gpu import plain, workload
from benchmarks.measuring import RUNNER, measure

_EPOCHS = 4  # The first warms up.
_SETTINGS = {
    "runner": [],
    "runner, compile": ["compile=True"],
    "runner, recompute_activations": ["recompute_activations=True"],
}
# Dense bfloat16 TFLOP/s from NVIDIA's data sheets, by a part of the card's name.
_PEAKS = {"H100 80GB HBM3": 989, "NVIDIA H200": 989, "A100": 312}


def _runner_epoch_ends(folder, steps, settings):
    changes = [f"epochs={_EPOCHS}", f"logging_period={steps}", *settings]
    flags = [piece for change in changes for piece in ("-s", change)]
    measure([*RUNNER, "train", str(workload.INI), "-f", "-v", f'data="{folder}"', *flags])
    lines = list(map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines()))
    if [line["epoch"] for line in lines] != list(range(1, _EPOCHS + 1)):
        raise RuntimeError("the log's lines are not the ends of epochs")
    return [line["seconds"] for line in lines]


def _product_rate(size=8192, repeats=50):
    matrix = torch.randn(size, size, device="cuda", dtype=torch.bfloat16)
    for _ in range(2):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(repeats):
            matrix @ matrix
        torch.cuda.synchronize()
    return 2 * size**3 * repeats / (time.perf_counter() - started) / 1e12


def _row(ends, tokens, operations):
    durations = [later - earlier for earlier, later in pairwise(ends)]
    median = statistics.median(durations)
    return {
        "tokens_per_second": tokens / median,
        "spread": (max(durations) - min(durations)) / median,
        "tflops": operations / median / 1e12,
        "warm_up_seconds": ends[0] - median,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--peak", type=float, help="the card's dense bfloat16 TFLOP/s")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    card = torch.cuda.get_device_name()
    peak = options.peak or next((rate for name, rate in _PEAKS.items() if name in card), None)
    if peak is None:
        parser.error(f"give the --peak of {card}")
    warnings.filterwarnings("ignore", "enable_nested_tensor")
    rate = _product_rate()
    print(f"{card}, torch {torch.__version__}: peak {peak} TFLOP/s, a large product {rate:.0f}")
    rows = {}

    def report(name, ends):
        rows[name] = row = _row(ends, *work)
        ratio = row["tokens_per_second"] / rows["plain loop"]["tokens_per_second"]
        print(
            f"{name:30} {row['tokens_per_second']:9,.0f} tokens/s (spread {row['spread']:.1%})  "
            f"{ratio:.2f} x  {row['tflops'] / peak:.1%} of peak  "
            f"{row['warm_up_seconds']:.0f} s more in the first epoch",
            flush=True,
        )
        if options.json:
            facts = {"gpu": card, "torch": torch.__version__, "peak": peak, "product_rate": rate}
            options.json.write_text(json.dumps(facts | {"rows": rows}, indent=2))

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        workload.write_data(folder)
        batches = workload.one_epoch(folder)
        work = workload.tokens_and_operations(batches)
        report("plain loop", plain.epoch_ends(batches, _EPOCHS))
        torch.cuda.empty_cache()
        for label, settings in _SETTINGS.items():
            report(label, _runner_epoch_ends(folder, len(batches), settings))


if __name__ == "__main__":
    main()
