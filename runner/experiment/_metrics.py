"""Numbers for programs: `metrics.jsonl`, and TensorBoard's events if it is installed."""

import json
import math
import os
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from runner._run_folder import EVENTS, METRICS, RunFolder
from runner.encoders import EmbeddedFactorSequence


def as_json_numbers(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN or infinity."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


class MetricsLog:
    """Opens at `offset`: what a killed run wrote after its last checkpoint is done again."""

    def __init__(self, folder: RunFolder, offset: int, step: int) -> None:
        self._file = (folder / METRICS).open("ab", buffering=0)
        self._file.truncate(min(offset, self._file.tell()))
        self._board: Any = None
        spec = find_spec("tensorboard")
        if spec is not None and spec.origin is not None:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(folder / EVENTS), purge_step=step + 1, flush_secs=20)

    def write(self, step: int, labels: Mapping[str, Any], metrics: Mapping[str, float]) -> None:
        record = {"step": step, **labels, **as_json_numbers(metrics)}
        line = json.dumps(record).encode() + b"\n"
        while line:
            line = line[self._file.write(line) :]
        prefix = "/".join(labels[key] for key in ("kind", "dataset") if key in labels)
        for name, value in metrics.items() if self._board else ():
            self._board.add_scalar(f"{prefix}/{name}", value, step)

    def add_embeddings(self, sequence: EmbeddedFactorSequence) -> None:
        factors = zip(sequence.data_ids, sequence.tables, sequence.vocabularies, strict=True)
        for series, table, vocabulary in factors if self._board else ():
            words = [word.strip() or repr(word) for word in vocabulary.words]
            tag = f"{sequence.name}.{series}"
            self._board.add_embedding(table.weight.detach().cpu(), words, tag=tag)

    def sync(self) -> int:
        """Make what is written durable, and return its length."""
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()
        if self._board is not None:
            self._board.close()
