"""Vocabularies of words and of characters."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any, Self

from runner._storage import digest
from runner.arguments import Fraction
from runner.writers import text_writer

PAD, START, END, UNKNOWN = range(4)
SPECIAL_TOKENS = ("<pad>", "<s>", "</s>", "<unk>")
FORMAT_VERSION = 2


class Vocabulary:
    """Words and their ids. Ids 0 to 3 are `<pad>`, `<s>`, `</s>` and `<unk>`.

    Args:
        words: The words, in the order of their ids. The special tokens may lead, or be left out.
        singletons: Words that the training data has only once.
        unk_sample_prob: How often training shows one of those as `<unk>`.

    Attributes:
        words: The token of each id, special tokens included.
        singletons: The ids of the singletons.
        segments: Whether `encode` splits tokens further, so that ids and tokens do not align.
        closed: Whether the words are all that there can be, so that no model predicts `<unk>`.
    """

    kind_description = "a vocabulary"
    segments = False
    closed = False
    _kind = "words"

    def __init__(
        self,
        words: Iterable[str],
        *,
        singletons: Iterable[str] = (),
        unk_sample_prob: Fraction = 0.0,
    ) -> None:
        self.words: list[str] = list(SPECIAL_TOKENS)
        self.words += (
            word for place, word in enumerate(words) if place > UNKNOWN or word != self.words[place]
        )
        # A word that is listed twice keeps both rows of an embedding, and is read as the first.
        self._ids = {word: index for index, word in reversed(list(enumerate(self.words)))}
        self.singletons = frozenset(self._ids[word] for word in singletons)
        self.unk_sample_prob = unk_sample_prob
        self._requested_files: dict[str, list[str]] = {}

    def __len__(self) -> int:
        return len(self.words)

    def __contains__(self, word: object) -> bool:
        return word in self._ids

    def __repr__(self) -> str:
        return f"<Vocabulary of {len(self)} {self._kind}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Encoded data is keyed by the vocabulary itself, and a copy of a model must find it.
        return self

    def encode(self, tokens: Sequence[str]) -> list[int]:
        """The ids of a sentence, without START and END."""
        return list(map(self._ids.get, tokens, repeat(UNKNOWN)))

    def encode_batch(self, sentences: Iterable[Sequence[str]]) -> list[list[int]]:
        """The ids of each sentence."""
        return list(map(self.encode, sentences))

    def decode(self, ids: Iterable[int]) -> list[str]:
        """The tokens of the ids that come before the first END."""
        indices = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        return self._tokens(indices[: indices.index(END)] if END in indices else indices)

    @cached_property
    def fingerprint(self) -> str:
        """The same for two vocabularies only if they give the same ids."""
        return digest(type(self).__qualname__, self._content())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained JSON file, which `vocabulary.load` reads."""
        document = {"format": FORMAT_VERSION, "kind": self._kind, **self._content()}
        if self.singletons or self.unk_sample_prob:
            document["singletons"] = [self.words[index] for index in sorted(self.singletons)]
            document["unk_sample_prob"] = self.unk_sample_prob
        # In ASCII, no word can hold a character that the writer takes for a line break.
        text_writer()(os.fspath(path), json.dumps(document, indent=0).splitlines())

    @property
    def requested_files(self) -> list[str]:
        """The paths that `write_requested_files` writes."""
        return list(self._requested_files)

    def write_requested_files(self) -> None:
        """Write `from_dataset`'s `save_file`. Training calls this; a check leaves nothing."""
        for path, lines in self._requested_files.items():
            text_writer()(path, lines)

    def _tokens(self, ids: list[int]) -> list[str]:
        return [self.words[index] for index in ids]

    def _content(self) -> dict[str, Any]:
        """All that decides the ids, as JSON values."""
        return {"words": self.words}

    @classmethod
    def _restore(cls, document: Mapping[str, Any]) -> "Vocabulary":
        words = document["words"]
        if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
            raise ValueError("its words are not a list of strings")
        return cls(
            words,
            singletons=document.get("singletons", ()),
            unk_sample_prob=float(document.get("unk_sample_prob", 0.0)),
        )


class Characters(Vocabulary):
    """Spells tokens out, with a space between them."""

    segments = True
    _kind = "characters"

    def encode(self, tokens: Sequence[str]) -> list[int]:
        return super().encode(" ".join(tokens))

    def _tokens(self, ids: list[int]) -> list[str]:
        return "".join(self.words[index] for index in ids if index > END).split()
