"""What every toolkit trains on: the same text, subwords and recipe."""

import gzip
import tempfile
from dataclasses import dataclass
from pathlib import Path

import sentencepiece

from benchmarks.measuring import has_bfloat16
from benchmarks.peers.options import Options
from benchmarks.peers.recipe import Recipe

SOURCE, TARGET = "en", "de"


@dataclass(frozen=True)
class Task:
    """`folder` is new, and has the plain text (`train.en`, `val.de`) and `subwords.model`.

    Args:
        data: The compressed files that those came from.
        lengths: The subwords in each training pair's source and target, without `</s>`.
    """

    recipe: Recipe
    options: Options
    data: Path
    folder: Path
    subwords: sentencepiece.SentencePieceProcessor
    lengths: list[tuple[int, int]]

    @classmethod
    def prepare(cls, recipe: Recipe, data: Path, options: Options) -> "Task":
        folder = Path(tempfile.mkdtemp(prefix=f"{recipe.path.stem}-", dir=options.work))
        for name in (f"{split}.{side}" for split in ("train", "val") for side in (SOURCE, TARGET)):
            (folder / name).write_bytes(gzip.decompress((data / f"{name}.gz").read_bytes()))
        sides = [lines_of(folder / f"train.{side}") for side in (SOURCE, TARGET)]
        with (folder / "subwords.model").open("wb") as model:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(sides[0] + sides[1]),
                model_writer=model,
                vocab_size=recipe["subwords.size"],
                model_type="bpe",
                character_coverage=1.0,
                pad_id=0,
                bos_id=1,
                eos_id=2,
                unk_id=3,
                minloglevel=2,
            )
        subwords = sentencepiece.SentencePieceProcessor(str(folder / "subwords.model"))
        lengths = list(zip(*(map(len, subwords.encode(side)) for side in sides), strict=True))
        return cls(recipe, options, data, folder, subwords, lengths)

    @property
    def bfloat16(self) -> bool:
        return self.options.precision == "auto" and has_bfloat16()

    @property
    def pieces(self) -> list[str]:
        """The subwords but for the four special ones, which each toolkit has its own names for."""
        return self.subwords.id_to_piece(list(range(4, len(self.subwords))))

    def new_run(self, toolkit: str) -> Path:
        return Path(tempfile.mkdtemp(prefix=f"{toolkit}-", dir=self.folder))


def lines_of(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").removesuffix("\n").split("\n")


def write_lines(path: Path, lines: list[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
