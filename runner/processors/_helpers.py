"""Small processors of tokenized text."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any


def tokens_of(sentence: Sequence[str]) -> list[str]:
    """A new list of the tokens. As everywhere, a string stands for its whitespace tokens."""
    return sentence.split() if isinstance(sentence, str) else list(sentence)


def preprocess_char_based(sentence: Sequence[str]) -> list[str]:
    """The characters of a sentence, with a space between its tokens."""
    return list(" ".join(tokens_of(sentence)))


preprocess_char_based.cache_key = "characters"  # type: ignore[attr-defined]


def as_label(sentence: Sequence[str]) -> list[str]:
    """The whole example as one token, for a label that has spaces in it."""
    return [" ".join(tokens)] if (tokens := tokens_of(sentence)) else []


as_label.cache_key = "label"  # type: ignore[attr-defined]


def postprocess_char_based(sentences: Iterable[Sequence[str]]) -> list[list[str]]:
    """Joins each sentence's characters into tokens."""
    return ["".join(sentence).split() for sentence in sentences]


def preprocess_add_noise(sentence: Sequence[str]) -> list[str]:
    """Swaps random neighbours, once for every two tokens, using Python's `random`."""
    tokens = tokens_of(sentence)
    for _ in range(len(tokens) // 2):
        place = random.randrange(len(tokens) - 1)
        tokens[place], tokens[place + 1] = tokens[place + 1], tokens[place]
    return tokens


def untruecase(sentences: Iterable[Sequence[str]]) -> list[list[str]]:
    """Makes the first letter of each sentence a capital."""
    return [
        [first[:1].title() + first[1:] for first in tokens[:1]] + tokens[1:]
        for tokens in map(tokens_of, sentences)
    ]


def pipeline(processors: list[Callable[[Any], Any]]) -> Callable[[Any], Any]:
    """Applies preprocessors, or postprocessors, one after another.

    Args:
        processors: The steps, in order. Each gets the result of the one before.
    """
    return _Pipeline(tuple(processors))


@dataclass(frozen=True)
class _Pipeline:
    steps: tuple[Callable[[Any], Any], ...]

    def __call__(self, data: Any) -> Any:
        for step in self.steps:
            data = step(data)
        return data

    @property
    def cache_key(self) -> tuple[object, ...]:
        return self.steps
