"""Do the fast paths learn as plain float32 does, within the spread of seeds?

python -m benchmarks.curves path/to/multi30k/raw
"""

import argparse
import json
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
from torch.nn import functional

from benchmarks.measuring import cpu_name
from runner import Experiment, nn
from runner.decoders import _autoregressive
from runner.nn import _cross_entropy

_FOLDER = Path(__file__).with_name("peers")
_SMALLER = {
    "workload": [
        "encoder.depth=2",
        "encoder.ff_hidden_size=256",
        "decoder.depth=2",
        "decoder.ff_hidden_size=256",
    ],
    "recurrent": ['encoder.rnn_layers=[(64, "bidirectional", "LSTM")]', "decoder.rnn_size=128"],
}
_COMMON = [
    "source.embedding_size=128",
    "subwords.size=2000",
    "batch_tokens=1024",
    "adam.lr=2e-3",
    "val_dataset=<validation>",
    "validation.class=dataset.load",
    'validation.series=["source", "target"]',
    'validation.data=["{data}/val.en.gz", "{data}/val.de.gz"]',
    "runner.class=runners.XentRunner",
]


def _plain_cross_entropy(hidden, weight, bias, targets, scales, label_smoothing=0.0):
    logits = functional.linear(hidden, weight, bias)
    each = functional.cross_entropy(
        logits, targets, reduction="none", label_smoothing=label_smoothing
    )
    return (each * scales).sum()


def _curve(model, data, steps, seed, fast):
    """The validation cross-entropy after each quarter of the steps."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # As many chunks as the full-size workload has, since their sum is rounded.
        stack.enter_context(mock.patch.object(_cross_entropy, "_CPU_LOGITS", 1 << 18))
        if not fast:
            # In float32 the other paths equal plain torch to rounding, which the tests show.
            for owner, name, plain in (
                (nn.Dropout, "forward", torch.nn.Dropout.forward),
                (_autoregressive, "projected_cross_entropy", _plain_cross_entropy),
            ):
                stack.enter_context(mock.patch.object(owner, name, plain))
        own = [
            f'output="{folder}"',
            f"random_seed={seed}",
            f"max_steps={steps}",
            f"validation_period={steps // 4}",
            f'precision="{"auto" if fast else "float32"}"',
        ]
        changes = [*_COMMON, *_SMALLER[model], *own]
        ini = _FOLDER / f"{model}.ini"
        Experiment(ini, config_changes=changes, variables={"data": str(data)}, quiet=True).train()
        lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return [line["target/xent"] for line in lines if line["kind"] == "validation"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of raw Multi30k")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print(f"{cpu_name()}; validation cross-entropy at each quarter: mean (lowest to highest)")
    for model in _SMALLER:
        for label, fast in ("plain float32", False), ("default", True):
            seeds = range(options.seeds)
            curves = [_curve(model, options.data, options.steps, seed, fast) for seed in seeds]
            points = (
                f"{statistics.mean(each):.3f} ({min(each):.3f} to {max(each):.3f})"
                for each in zip(*curves, strict=True)
            )
            print(f"{model:10} {label:14}", *points, sep="  ", flush=True)


if __name__ == "__main__":
    main()
