"""`sockeye-train`, set up as our Transformer's INI file is."""

import json
import re
from pathlib import Path

from benchmarks.peers.environments import python_of
from benchmarks.peers.task import SOURCE, TARGET, Task, lines_of, write_lines
from benchmarks.peers.watching import Event, Size, Step


class Sockeye:
    """`tokens_per_batch` is the mean number of real target tokens that its batches should have.

    It cannot split text into subwords, so it gets them ready, which shortens its start.
    """

    name = "sockeye"
    # On a CPU, Sockeye trains only in float32.
    setting = "float32"

    def __init__(self, task: Task, tokens_per_batch: float) -> None:
        self._python = python_of("sockeye", task.options.venvs)
        folder, recipe = task.folder, task.recipe
        for name in (f"{split}.{side}" for split in ("train", "val") for side in (SOURCE, TARGET)):
            split = task.subwords.encode(lines_of(folder / name), out_type=str)
            write_lines(folder / f"{name}.pieces", list(map(" ".join, split)))
        words = ["<pad>", "<unk>", "<s>", "</s>", *task.pieces]
        vocabulary = folder / "sockeye.json"
        vocabulary.write_text(json.dumps({word: index for index, word in enumerate(words)}))
        self.flags = {
            "source": folder / f"train.{SOURCE}.pieces",
            "target": folder / f"train.{TARGET}.pieces",
            "validation-source": folder / f"val.{SOURCE}.pieces",
            "validation-target": folder / f"val.{TARGET}.pieces",
            "source-vocab": vocabulary,
            "target-vocab": vocabulary,
            "num-layers": recipe["encoder.depth"],
            "transformer-model-size": recipe["source.embedding_size"],
            "transformer-attention-heads": recipe["encoder.n_heads"],
            "transformer-feed-forward-num-hidden": recipe["encoder.ff_hidden_size"],
            "transformer-dropout-act": recipe["decoder.dropout"],
            "transformer-dropout-prepost": recipe["decoder.dropout"],
            "transformer-dropout-attention": 0,
            "label-smoothing": recipe["decoder.label_smoothing"],
            "label-smoothing-impl": "fairseq",
            "initial-learning-rate": recipe["adam.lr"],
            "optimizer-betas": "{}:{}".format(*recipe["adam.betas"]),
            "batch-type": "word",
            "batch-size": round(tokens_per_batch),
            "batch-sentences-multiple-of": 1,
            "bucket-width": 1,
            "max-seq-len": recipe["decoder.max_output_len"],
            "max-updates": 4000,
            "decode-and-evaluate": 0,
            "output": "run",
        }

    def command(self, folder: Path) -> tuple[list[str | Path], dict[str, str]]:
        flags = [f"--{name}={value}" for name, value in self.flags.items()]
        script = Path(__file__).with_name("sockeye_counting.py")
        # Without -P, the script would import this file as `sockeye`.
        return [self._python, "-P", script, "--use-cpu", "--shared-vocab", *flags], {}

    def parse(self, line: str, folder: Path) -> Event | None:
        return parse_line(line)


def parse_line(line: str) -> Event | None:
    if step := re.match(r"step (\d+) target tokens (\d+)", line):
        return Step(int(step[1]), int(step[2]))
    if size := re.match(r"parameters (\d+)", line):
        return Size(int(size[1]))
    return None
