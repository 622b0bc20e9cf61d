"""Vocabularies of words, characters and labels, and the text that they are learned from."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat
from typing import Annotated, Any, Self

import numpy as np

from runner.arguments import Fraction, NonEmpty
from runner.dataset import Dataset, TextWindow
from runner.errors import Problem, Setting, SettingError, did_you_mean
from runner.readers import plain_number
from runner.storage import digest
from runner.writers import ExactText, text_writer

Datasets = Annotated[list[Dataset], NonEmpty()]
SeriesIds = Annotated[list[str], NonEmpty()]

# By PyTorch's convention, this label marks a position that is neither learnt nor scored.
IGNORED = "-100"

# The special ids of the built-in vocabularies. Code reads `vocabulary.special` instead.
PAD, START, END, UNKNOWN = range(4)
SPECIAL_TOKENS = ("<pad>", "<s>", "</s>", "<unk>")
FORMAT_VERSION = 2


@dataclass(frozen=True)
class SpecialIds:
    """The ids that a vocabulary uses for padding, a sentence's start and end, and unknown words."""

    pad: int
    start: int
    end: int
    unknown: int


class Vocabulary:
    """Words and their ids. Ids 0 to 3 are `<pad>`, `<s>`, `</s>` and `<unk>`.

    Args:
        words: The words, in the order of their ids. The special tokens may lead, or be left out.
        singletons: Words that the training data has only once.
        unk_sample_prob: How often training shows one of those as `<unk>`.

    Attributes:
        words: The token of each id, special tokens included.
        special: The ids of the special tokens. A subclass may have them elsewhere.
        singletons: The ids of the singletons.
        segments: Whether `encode` splits tokens further, so that ids and tokens do not align.
        is_exact: Whether it takes a string whole, with its spaces and line breaks.
        closed: Whether there can be no other words, as with labels. No model then predicts `<unk>`.
        savable: Whether the file that `save` writes can stand in for it, so that a run keeps that
            file. It is loaded as a built-in class, without a subclass's own methods. So a subclass
            does not inherit this, but declares it itself.
        requested_files: The lines of each file that training is to write, such as `save_file`.
    """

    kind_description = "a vocabulary"
    special = SpecialIds(PAD, START, END, UNKNOWN)
    segments = False
    is_exact = False
    closed = False
    savable = True
    saved_kind = "words"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.savable = vars(cls).get("savable", False)

    def __init__(
        self,
        words: Iterable[str],
        *,
        singletons: Iterable[str] = (),
        unk_sample_prob: Fraction = 0.0,
    ) -> None:
        self.words: list[str] = list(SPECIAL_TOKENS)
        for place, word in enumerate(words):
            if place >= len(SPECIAL_TOKENS) or word != SPECIAL_TOKENS[place]:
                self.words.append(word)
        # A word that is listed twice keeps both rows of an embedding, and is read as the first.
        self._ids = {word: index for index, word in reversed(list(enumerate(self.words)))}
        self.singletons = frozenset(self._ids[word] for word in singletons)
        self.unk_sample_prob = unk_sample_prob
        self.requested_files: dict[str, list[str]] = {}

    def __len__(self) -> int:
        return len(self.words)

    def __contains__(self, word: object) -> bool:
        return word in self._ids

    def __repr__(self) -> str:
        return f"<Vocabulary of {len(self)} {self.saved_kind}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Encoded data is keyed by the vocabulary itself, and a copy of a model must find it.
        return self

    def encode(self, tokens: Sequence[str]) -> list[int]:
        """The ids of a sentence, without start and end tokens."""
        return list(map(self._ids.get, tokens, repeat(self.special.unknown)))

    def encode_batch(self, sentences: Iterable[Sequence[str]]) -> list[list[int]]:
        """The ids of each sentence."""
        return list(map(self.encode, sentences))

    def decode(self, ids: Iterable[int]) -> list[str]:
        """The tokens of the ids that come before the first end token."""
        indices = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        if self.special.end in indices:
            indices = indices[: indices.index(self.special.end)]
        return self._tokens(indices)

    @cached_property
    def fingerprint(self) -> str:
        """The same for two vocabularies only if they give the same ids."""
        kind = type(self)
        if self.savable:
            # It must have the same fingerprint once it is loaded as the built-in class.
            kind = next(each for each in kind.__mro__ if "saved_kind" in vars(each))
        return digest(kind.__qualname__, self._content())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained JSON file, which `vocabulary.load` reads."""
        document = {"format": FORMAT_VERSION, "kind": self.saved_kind, **self._content()}
        if self.singletons or self.unk_sample_prob:
            document["singletons"] = [self.words[index] for index in sorted(self.singletons)]
            document["unk_sample_prob"] = self.unk_sample_prob
        # JSON's ASCII escapes keep the writer from taking a character of a word for a line break.
        text_writer()(os.fspath(path), json.dumps(document, indent=0).splitlines())

    def write_requested_files(self) -> None:
        """Write `from_dataset`'s `save_file`. Training calls this; a check leaves nothing."""
        for path, lines in self.requested_files.items():
            text_writer()(path, lines)

    def known_spelling(self, label: str) -> str:
        """The class that an unknown label is a clear variant of, or else the label itself."""
        return label

    def _tokens(self, ids: list[int]) -> list[str]:
        return [self.words[index] for index in ids]

    def _content(self) -> dict[str, Any]:
        """Everything that decides the ids, as JSON values."""
        return {"words": self.words}

    @classmethod
    def restore(cls, document: Mapping[str, Any]) -> "Vocabulary":
        """The vocabulary in the JSON document that `save` wrote."""
        words = document["words"]
        if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
            raise ValueError("its words are not a list of strings")
        return cls(
            words,
            singletons=document.get("singletons", ()),
            unk_sample_prob=float(document.get("unk_sample_prob", 0.0)),
        )


class Characters(Vocabulary):
    """A vocabulary of characters. It spells tokens out, with a space between them."""

    segments = True
    savable = True
    saved_kind = "characters"

    def encode(self, tokens: Sequence[str]) -> list[int]:
        return super().encode(" ".join(tokens))

    def _tokens(self, ids: list[int]) -> list[str]:
        silent = (self.special.pad, self.special.start)
        return "".join(self.words[index] for index in ids if index not in silent).split()


class ExactCharacters(Characters):
    """A vocabulary of characters that keeps every space and line break."""

    is_exact = True
    savable = True
    saved_kind = "exact characters"

    def _tokens(self, ids: list[int]) -> Any:
        silent = (self.special.pad, self.special.start)
        return ExactText("".join(self.words[index] for index in ids if index not in silent))


class Texts:
    """The text that a vocabulary is learned from. Iteration gives the tokens of each sentence."""

    def __init__(self, datasets: Sequence[Dataset], series_ids: Sequence[str]) -> None:
        known = list(dict.fromkeys(series for each in datasets for series in each.series))
        names = " or ".join(f"'{each.name}'" for each in datasets)
        problems = [
            Problem(
                f"there is no series '{series}' in dataset {names}",
                Setting(None, "series_ids", (index,)),
                did_you_mean(series, known) or f"the series are {known}",
            )
            for index, series in enumerate(series_ids)
            if series not in known
        ]
        if problems:
            raise SettingError.gather(problems)
        self._sources = [(each, key) for each in datasets for key in series_ids if key in each]
        self._names = names

    def __len__(self) -> int:
        return sum(len(dataset) for dataset, _ in self._sources)

    def __iter__(self) -> Iterator[Sequence[str]]:
        for dataset, series in self._sources:
            for index, example in enumerate(dataset.get_series(series)):
                if (tokens := as_tokens(example)) is not None:
                    yield tokens
                else:
                    raise SettingError(
                        f"example {index + 1} of series '{series}' in dataset '{dataset.name}' "
                        "is not text, so no vocabulary can be learned from it",
                        "series_ids",
                        location=dataset.locate(series, index),
                    )

    def has_windows(self) -> bool:
        """Whether any of it is a long text in windows."""
        firsts = (next(dataset.get_series(series), None) for dataset, series in self._sources)
        return any(isinstance(each, TextWindow) for each in firsts)

    def exact_strings(self) -> Iterator[str]:
        """Each example as it was read. One that has only tokens gets spaces between them."""
        examples = chain.from_iterable(each.exact_series(key) for each, key in self._sources)
        for example, tokens in zip(examples, self, strict=True):
            yield example if isinstance(example, str) else " ".join(tokens)

    def preferring(self, series: str) -> "Texts":
        """The text of this series alone, or all the text if it has no such series."""
        datasets = [dataset for dataset, name in self._sources if name == series]
        return Texts(datasets, [series]) if datasets else self

    def fingerprint(self) -> str | None:
        keys = [dataset.fingerprint(series) for dataset, series in self._sources]
        return None if None in keys else digest(*keys)

    def empty_error(self) -> SettingError:
        message = f"dataset {self._names} has no text to learn a vocabulary from"
        return SettingError(message, "datasets")


def as_tokens(example: Any) -> list[str] | None:
    """The tokens of an example, or None if it is not text. A whole number counts as a token."""
    if isinstance(example, str):
        return example.split()
    if isinstance(example, np.ndarray | np.generic) and example.dtype.kind in "iuU":
        example = example.tolist()
    tokens = example if isinstance(example, list | tuple) else [example]
    try:
        "".join(tokens)  # This checks that all are strings, much faster than a loop does.
    except TypeError:
        numbers = [each for each in tokens if not isinstance(each, str)]
        if not all(isinstance(each, int | np.integer) for each in numbers):
            return None
        # Among words, only the mark for "ignore" may be a number.
        is_text = len(numbers) == len(tokens) or set(map(str, numbers)) == {IGNORED}
        return list(map(str, tokens)) if is_text else None
    return tokens if isinstance(tokens, list) else list(tokens)


def whole_label(tokens: Sequence[str]) -> str:
    """The class that an example names, whether or not its reader has split it at spaces."""
    return " ".join(" ".join(tokens).split())


def label_key(label: str) -> str:
    """The same for labels that differ only in case, spaces, a final full stop or a final .0."""
    folded = "".join(label.split()).casefold()
    return plain_number(folded.removesuffix(".")) or folded


def sorted_labels(found: Iterable[str]) -> list[str]:
    return sorted(set(found) - {*SPECIAL_TOKENS, IGNORED})


class Labels(Vocabulary):
    """The tags or classes of some series. A tag is a token, and a class is a whole example.

    Only the part that uses the vocabulary knows which it needs. So `words` has the tags, and a
    classifier calls `classes_of` for its classes.
    """

    closed = True
    savable = True
    saved_kind = "labels"

    def __init__(
        self,
        words: Iterable[str],
        texts: Texts | None = None,
        classes: Mapping[str, list[str]] | None = None,
    ) -> None:
        super().__init__(words)
        self._texts = texts
        self._classes = dict(classes or {})

    def classes_of(self, series: str) -> "Labels":
        """The vocabulary of whole examples. It is this one, unless a class has a space in it."""
        if self._texts is not None and series not in self._classes:
            found = sorted_labels(filter(None, map(whole_label, self._texts.preferring(series))))
            if any(" " in label for label in found):
                self._classes[series] = found
        return Labels(self._classes[series]) if series in self._classes else self

    def known_spelling(self, label: str) -> str:
        candidates = () if label in self else self._by_key.get(label_key(label), ())
        return candidates[0] if len(candidates) == 1 else label

    @cached_property
    def _by_key(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for word in self.words[len(SPECIAL_TOKENS) :]:
            found.setdefault(label_key(word), []).append(word)
        return found

    @cached_property
    def fingerprint(self) -> str:
        # Use that of a plain vocabulary of these words, because the same weights fit both.
        return Vocabulary(self.words).fingerprint

    def _content(self) -> dict[str, Any]:
        return {"words": self.words, "classes": self._classes}

    @classmethod
    def restore(cls, document: Mapping[str, Any]) -> "Labels":
        return cls(Vocabulary.restore(document).words, classes=document["classes"])


class FirstTokenLabels(Vocabulary):
    """The labels of a run that was saved in format 1, where a class was an example's first token.

    The run's weights have a row for each of these words, so it has to go on with them.
    """

    savable = True
    saved_kind = "first-token labels"

    @cached_property
    def fingerprint(self) -> str:
        return Vocabulary(self.words).fingerprint

    def _content(self) -> dict[str, Any]:
        return {"words": self.words, "closed": self.closed}

    @classmethod
    def restore(cls, document: Mapping[str, Any]) -> Vocabulary:
        labels = super().restore(document)
        labels.closed = bool(document["closed"])
        return labels
