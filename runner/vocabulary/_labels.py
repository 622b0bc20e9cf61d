"""Vocabularies of classes and tags."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from runner.vocabulary._texts import IGNORED, Texts
from runner.vocabulary._vocabulary import SPECIAL_TOKENS, Vocabulary


def whole_label(tokens: Sequence[str]) -> str:
    """The class that an example names, whether or not its reader has split it at spaces."""
    return " ".join(" ".join(tokens).split())


def sorted_labels(found: Iterable[str]) -> list[str]:
    return sorted(set(found) - {*SPECIAL_TOKENS, IGNORED})


class Labels(Vocabulary):
    """Each token of some series is a tag, and each of their examples is a class.

    Which of the two is meant shows only when a part uses the vocabulary. So `words` has the tags,
    and a classifier asks for `classes_of` its series.
    """

    closed = True
    _kind = "labels"

    def __init__(self, words: Iterable[str], texts: Texts | None = None) -> None:
        super().__init__(words)
        self._texts = texts
        self._classes: dict[str, list[str]] = {}

    def classes_of(self, series: str) -> "Labels":
        """The vocabulary of whole examples. It is this one, unless a class has a space in it."""
        if self._texts is not None and series not in self._classes:
            found = sorted_labels(filter(None, map(whole_label, self._texts.preferring(series))))
            if any(" " in label for label in found):
                self._classes[series] = found
        return Labels(self._classes[series]) if series in self._classes else self

    @cached_property
    def fingerprint(self) -> str:
        # Weights fit any vocabulary of words that gives the same ids.
        return Vocabulary(self.words).fingerprint

    def _content(self) -> dict[str, Any]:
        return {"words": self.words, "classes": self._classes}

    @classmethod
    def _restore(cls, document: Mapping[str, Any]) -> "Labels":
        labels = cls(Vocabulary._restore(document).words)
        labels._classes = dict(document["classes"])
        return labels


class FirstTokenLabels(Vocabulary):
    """The labels of a run that was saved in format 1, where a class was an example's first token.

    The run's weights have a row for each of these words, so it has to go on with them.
    """

    _kind = "first-token labels"

    @cached_property
    def fingerprint(self) -> str:
        return Vocabulary(self.words).fingerprint

    def _content(self) -> dict[str, Any]:
        return {"words": self.words, "closed": self.closed}

    @classmethod
    def _restore(cls, document: Mapping[str, Any]) -> Vocabulary:
        labels = super()._restore(document)
        labels.closed = bool(document["closed"])
        return labels
