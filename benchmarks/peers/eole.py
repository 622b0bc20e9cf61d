"""`eole train`, set up as our INI file is."""

import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.peers.environments import python_of
from benchmarks.peers.recipe import Recipe
from benchmarks.peers.task import SOURCE, TARGET, Task, lines_of, write_lines
from benchmarks.peers.watching import Event, Score, Size, Step
from runner.evaluators import BLEUEvaluator


class Eole:
    """`tokens_per_batch` is the mean number of real target tokens that its batches should have."""

    name = "eole"

    def __init__(self, task: Task, tokens_per_batch: float) -> None:
        # Without autocast, Eole keeps bfloat16 weights and updates them with Kahan summation.
        self.setting = "pure bfloat16" if task.bfloat16 else "float32"
        self._task, self._python = task, python_of("eole", task.options.venvs)
        self._validates = "main.validation_period" in task.recipe
        write_lines(task.folder / "eole.vocabulary", task.pieces)
        self.config = self._config(batch_size_for(task.lengths, tokens_per_batch))

    def command(self, folder: Path) -> tuple[list[str | Path], dict[str, str]]:
        # JSON is YAML too.
        (folder / "config.yaml").write_text(json.dumps(self.config, indent=2))
        return [self._python.with_name("eole"), "train", "--config", "config.yaml"], {}

    def parse(self, line: str, folder: Path) -> Event | None:
        if "] validation BLEU: " in line:
            return Score(self._bleu(folder))
        return parse_line(line)

    def _bleu(self, folder: Path) -> float:
        """The BLEU by our scorer, since Eole's own would tokenize the text again."""
        dump = max(folder.glob("outputs/preds.*"), key=lambda path: int(path.stem.split("_")[-1]))
        outputs = [line.split()[1:] for line in lines_of(dump) if line.startswith("PRED: ")]
        references = [line.split() for line in lines_of(self._task.folder / f"val.{TARGET}")]
        return BLEUEvaluator()(outputs, references)

    def _config(self, batch_size: int) -> dict[str, Any]:
        task, recipe = self._task, self._task.recipe
        subwords = str(task.folder / "subwords.model")
        config: dict[str, Any] = {
            "seed": 1,
            "report_every": 1,
            "src_vocab": str(task.folder / "eole.vocabulary"),
            "share_vocab": True,
            "transforms": ["sentencepiece"],
            "transforms_configs": {
                "sentencepiece": {"src_subword_model": subwords, "tgt_subword_model": subwords}
            },
            "data": {"corpus": self._files("train")},
            "model": _model(recipe),
            "training": _optimization(recipe)
            | {
                "batch_type": "tokens",
                "batch_size": batch_size,
                "bucket_size": len(task.lengths),
                "num_workers": 0,
                "compute_dtype": "bf16" if task.bfloat16 else "fp32",
                "use_amp": False,
                "self_attn_backend": "pytorch",
                "log_attention_entropy": False,
                "save_checkpoint_steps": 0,
            },
        }
        if self._validates:
            config["data"]["valid"] = self._files("val")
            config["training"] |= {
                "valid_steps": recipe["main.validation_period"],
                "valid_batch_size": batch_size,
            }
            config |= {
                "valid_metrics": ["BLEU"],
                "scoring_debug": True,
                "dump_preds": "outputs",
                "inference": {"beam_size": 1, "max_length": recipe["decoder.max_output_len"]},
            }
        return config

    def _files(self, split: str) -> dict[str, Any]:
        stem = self._task.folder / split
        paths = {"path_src": f"{stem}.{SOURCE}", "path_tgt": f"{stem}.{TARGET}"}
        return paths | {"transforms": ["sentencepiece"]}


def parse_line(line: str) -> Event | None:
    # `bsz` is real source tokens / real target tokens / sentences.
    if step := re.search(r"\] Step +(\d+)/.* bsz: +\d+/ *(\d+)/", line):
        return Step(int(step[1]), int(step[2]))
    if size := re.search(r"\* number of parameters: (\d+)", line):
        return Size(int(size[1]))
    return None


def batch_size_for(lengths: Sequence[tuple[int, int]], tokens_per_batch: float) -> int:
    """Eole's `batch_size` counts padding and `<s>`, so it is more than the real target tokens."""
    widths = [max(source, target + 2) for source, target in sorted(lengths)]
    wanted = round(sum(target + 1 for _, target in lengths) / tokens_per_batch)

    def is_enough(size: int) -> bool:
        batches, rows, widest = 1, 0, 0
        for width in widths:
            rows, widest = rows + 1, max(widest, width)
            if rows * widest > size:
                batches, rows, widest = batches + 1, 1, width
        return batches <= wanted

    return bisect_left(range(int(4 * tokens_per_batch)), True, key=is_enough)


def _model(recipe: Recipe) -> dict[str, Any]:
    width = recipe["source.embedding_size"]
    tied = {"share_embeddings": True, "share_decoder_embeddings": True}
    if recipe.is_recurrent:
        return tied | {
            # "rnn" would silently make the encoder unidirectional.
            "architecture": "custom",
            "layers": len(recipe["encoder.rnn_layers"]),
            "hidden_size": recipe["decoder.rnn_size"],
            "input_feed": int(recipe["decoder.attention_on_input"]),
            "embeddings": {"word_vec_size": width, "position_encoding_type": None},
            "encoder": {"encoder_type": "brnn", "rnn_type": recipe["encoder.rnn_layers"][0][2]},
            "decoder": {
                "decoder_type": "rnn",
                "rnn_type": recipe["decoder.rnn_cell"],
                "global_attention": "mlp",
            },
        }
    return tied | {
        "architecture": "transformer",
        "layers": recipe["encoder.depth"],
        "hidden_size": width,
        "heads": recipe["encoder.n_heads"],
        "transformer_ff": recipe["encoder.ff_hidden_size"],
        "embeddings": {"word_vec_size": width, "position_encoding_type": "SinusoidalInterleaved"},
    }


def _optimization(recipe: Recipe) -> dict[str, Any]:
    settings = {
        "optim": "adam",
        "learning_rate": recipe["adam.lr"],
        "adam_beta1": recipe["adam.betas"][0],
        "adam_beta2": recipe["adam.betas"][1],
        "max_grad_norm": 0,
        "normalization": "tokens",
        "dropout": [recipe["decoder.dropout"]],
        "attention_dropout": [0.0],
        "label_smoothing": recipe["decoder.label_smoothing"],
        # Start its embeddings as ours do. Its default makes them smaller, and learning slower.
        "param_init_method": "normal",
        "param_init": recipe["source.embedding_size"] ** -0.5,
    }
    if "adam.weight_decay" in recipe:
        settings |= {"optim": "adamw", "weight_decay": recipe["adam.weight_decay"]}
    if "schedule.warmup_steps" in recipe:
        settings |= {
            "decay_method": "cosine",
            "warmup_steps": recipe["schedule.warmup_steps"],
            "train_steps": recipe["main.max_steps"],
        }
    return settings
