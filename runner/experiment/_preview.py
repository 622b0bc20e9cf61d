"""A few validation examples with their outputs, to be read by eye."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from runner.dataset import Dataset
from runner.experiment._inference import Outputs
from runner.experiment._settings import Main
from runner.writers._text import as_line

_WIDTH = 300


def preview(main: Main, dataset: Dataset, outputs: Outputs) -> Iterator[str]:
    count = min(main.val_preview_num_examples, len(dataset))
    # Evenly spread, and the same each time, so that one can watch them improve.
    indices = [number * len(dataset) // count for number in range(count)]
    inputs = _chosen(main.val_preview_input_series, dataset.series)
    few = dataset.subset(indices)
    rows = {name: list(few.get_series(name)) for name in inputs}
    for name in _chosen(main.val_preview_output_series, list(outputs)):
        rows[f"{name} (output)"] = [outputs[name][index] for index in indices]
    width = max(map(len, rows), default=0)
    for place, index in enumerate(indices):
        for line, (name, examples) in enumerate(rows.items()):
            number = "" if line else index + 1
            yield f"  {number:>5} {name:>{width}}: {brief(examples[place])}"


def _chosen(wanted: list[str] | None, present: list[str]) -> list[str]:
    return present if wanted is None else [name for name in wanted if name in present]


def brief(example: Any) -> str:
    if isinstance(example, dict):
        return ", ".join(f"{key}: {brief(value)}" for key, value in example.items())
    if hasattr(example, "shape") and np.prod(example.shape) > 8:
        return f"array of shape {list(example.shape)}"
    line = as_line(example)
    return line if len(line) <= _WIDTH else line[:_WIDTH] + "..."
