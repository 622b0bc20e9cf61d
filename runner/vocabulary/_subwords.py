"""SentencePiece vocabularies."""

import base64
import io
import random
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import sentencepiece as spm

from runner.arguments import InputFile, PositiveInt, Range
from runner.errors import SettingError
from runner.storage import cached, digest
from runner.vocabulary._vocabulary import (
    END,
    PAD,
    SPECIAL_TOKENS,
    START,
    UNKNOWN,
    Datasets,
    SeriesIds,
    Texts,
    Vocabulary,
)

_MODEL_VERSION = 1
# SentencePiece skips sentences of over 4,192 bytes, so they are split at this many characters.
_MAX_CHARACTERS = 1000
# A unigram model depends on the number of threads, so that must not depend on the machine.
_TRAINING_THREADS = 4


class Subwords(Vocabulary):
    """Splits text with a SentencePiece model, renumbering its ids to put the special ones first."""

    segments = True
    savable = True
    saved_kind = "subwords"

    def __init__(self, model: bytes) -> None:
        self.model = model
        self._processor = processor = spm.SentencePieceProcessor()
        processor.load_from_serialized_proto(model)
        special = [processor.pad_id(), processor.bos_id(), processor.eos_id(), processor.unk_id()]
        ordinary = [index for index in range(len(processor)) if index not in special]
        super().__init__([*SPECIAL_TOKENS, *map(processor.id_to_piece, ordinary)])
        self.model_ids = special + ordinary
        self._our_ids = {theirs: ours for ours, theirs in enumerate(self.model_ids)}
        self._renumbered = special != [PAD, START, END, UNKNOWN]

    def encode(self, tokens: Sequence[str]) -> list[int]:
        return self._ours(self._processor.encode(" ".join(tokens)))

    def encode_batch(self, sentences: Iterable[Sequence[str]]) -> list[list[int]]:
        texts = list(map(" ".join, sentences))
        return list(map(self._ours, self._processor.encode(texts))) if texts else []

    def _ours(self, ids: list[int]) -> list[int]:
        return [self._our_ids[index] for index in ids] if self._renumbered else ids

    def _tokens(self, ids: list[int]) -> list[str]:
        silent = (self.special.pad, self.special.start)
        theirs = [self.model_ids[index] for index in ids if index not in silent]
        text = self._processor.decode(theirs) if theirs else ""
        return text.replace(" \u2047 ", SPECIAL_TOKENS[UNKNOWN]).split()

    def _content(self) -> dict[str, Any]:
        return {"model": base64.b64encode(self.model).decode("ascii")}

    @classmethod
    def restore(cls, document: Mapping[str, Any]) -> Vocabulary:
        return cls(base64.b64decode(document["model"], validate=True))


def from_sentencepiece(path: InputFile) -> Vocabulary:
    """A SentencePiece `.model` file, wherever it has its special tokens.

    Args:
        path: The `.model` file, not the `.vocab` file.
    """
    try:
        return Subwords(Path(path).read_bytes())
    except OSError as error:
        raise SettingError(f"cannot read {path}: {error.strerror}", "path") from None
    except (RuntimeError, ValueError):
        hint = "give the .model file, not the .vocab file"
        raise SettingError(f"{path} is not a SentencePiece model", "path", hint=hint) from None


def sentencepiece(
    datasets: Datasets,
    series_ids: SeriesIds,
    size: Annotated[int, Range(above=len(SPECIAL_TOKENS), at_most=10_000_000)],
    model_type: Literal["bpe", "unigram"] = "bpe",
    character_coverage: Annotated[float, Range(at_least=0.98, at_most=1)] = 1.0,
    normalization: Literal["nmt_nfkc", "nmt_nfkc_cf", "identity"] = "nmt_nfkc",
    byte_fallback: bool = False,
    max_sentences: PositiveInt = 500_000,
) -> Vocabulary:
    """Subwords, learned on first use and then kept in the user's cache.

    The vocabulary splits raw text itself, and joins its output into words again.

    Args:
        datasets: Where the series are read from.
        series_ids: The series to learn from, in each of `datasets` that has them.
        size: How many ids there are, the four special tokens included.
        model_type: The algorithm that learns the subwords.
        character_coverage: The share of the text whose characters get an id.
        normalization: NFKC, NFKC with case folding, or none.
        byte_fallback: Spell a character that has no id in bytes, and not as `<unk>`.
        max_sentences: A larger corpus is sampled down to this many, which bounds the memory.
    """
    texts = Texts(datasets, series_ids)
    options = {
        "vocab_size": size,
        "model_type": model_type,
        "character_coverage": character_coverage,
        "normalization_rule_name": normalization,
        "byte_fallback": byte_fallback,
    }
    sample = cache(lambda: _sample(texts, max_sentences))
    content = texts.fingerprint() or digest(sample())
    key = digest(content, options, max_sentences, _MODEL_VERSION)

    def write(path: Path) -> None:
        path.write_bytes(_train(sample(), options))

    path = cached("sentencepiece", key, write)
    with suppress(RuntimeError, ValueError):
        if len(vocabulary := Subwords(path.read_bytes())) == size:
            return vocabulary
    path.unlink(missing_ok=True)  # The cached file is damaged, so train again.
    return Subwords(cached("sentencepiece", key, write).read_bytes())


def _sample(texts: Texts, limit: int) -> list[str]:
    total = len(texts)
    chosen = set(random.Random(0).sample(range(total), limit)) if total > limit else range(total)
    sentences = (" ".join(tokens) for index, tokens in enumerate(texts) if index in chosen)
    sample = [
        sentence[start : start + _MAX_CHARACTERS]
        for sentence in sentences
        for start in range(0, len(sentence), _MAX_CHARACTERS)
    ]
    if not sample:
        raise texts.empty_error()
    return sample


def _train(sentences: list[str], options: Mapping[str, Any]) -> bytes:
    model = io.BytesIO()
    try:
        spm.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            pad_id=PAD,
            bos_id=START,
            eos_id=END,
            unk_id=UNKNOWN,
            num_threads=_TRAINING_THREADS,
            minloglevel=2,
            **options,
        )
    except (RuntimeError, ValueError) as error:
        raise _explained(str(error), options["vocab_size"]) from None
    return model.getvalue()


def _explained(failure: str, size: int) -> SettingError:
    if largest := re.search(r"too high.*<= (\d+)", failure):
        return SettingError(
            f"the text is too small for {size} subwords: the largest possible size is {largest[1]}",
            "size",
            hint=f"set size={largest[1]} or less",
        )
    if smallest := re.search(r"smaller than required_chars\. \d+ vs (\d+)", failure):
        return SettingError(
            f"{size} subwords cannot hold the text's characters: "
            f"the smallest possible size is {smallest[1]}",
            "size",
            hint="raise size, or lower character_coverage",
        )
    return SettingError(f"SentencePiece cannot learn from this text: {failure}", "datasets")
