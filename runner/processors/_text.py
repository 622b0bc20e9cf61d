"""Processors of tokenized text: characters, edit scripts and German word forms."""

import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.errors import SettingError, did_you_mean

KEEP, DELETE = "<keep>", "<delete>"
# The table of one pair of sentences has the product of their lengths.
_MAX_TOKENS = 5000

_ENDING, _JOINT = "<<", ">><<"
_CONTRACTED = {
    ("an", "das"): "ans",
    ("an", "dem"): "am",
    ("bei", "dem"): "beim",
    ("in", "das"): "ins",
    ("in", "dem"): "im",
    ("von", "dem"): "vom",
    ("zu", "dem"): "zum",
    ("zu", "der"): "zur",
}
_EXPANDED = {word: pair for pair, word in _CONTRACTED.items()}
_DECLINED = re.compile("([dkms]?ein|[iI]hr|unser|euer|eur|all|dies|jed|welch)(e[mnrs]?)")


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


class EditsPreprocessor:
    """A series of the shortest scripts of `<keep>`, `<delete>` and tokens to insert.

    It is an entry of a dataset's `data` by itself, with no source series beside it.

    Args:
        source_id: The series to edit.
        target_id: What the edits must make of it.
    """

    def __init__(self, source_id: str, target_id: str) -> None:
        self.source_id, self.target_id = source_id, target_id

    def __call__(self, series: Mapping[str, Callable[[], Iterator[Any]]]) -> Iterator[list[str]]:
        pairs = zip(series[self.source_id](), series[self.target_id](), strict=True)
        return (
            _script(tokens_of(source), tokens_of(target), number)
            for number, (source, target) in enumerate(pairs, 1)
        )


class EditsPostprocessor:
    """Applies scripts of edits, for `[main] postprocess`. What a script does not reach is kept.

    Args:
        source_id: The series to edit.
        edits_id: The series of scripts. A runner's output goes before the dataset's own.
    """

    def __init__(self, source_id: str, edits_id: str) -> None:
        self.source_id, self.edits_id = source_id, edits_id

    def __call__(
        self, inputs: Mapping[str, Iterable[Any]], outputs: Mapping[str, Iterable[Any]]
    ) -> list[list[str]]:
        known = list(dict.fromkeys([*inputs, *outputs]))
        for argument, name in ("source_id", self.source_id), ("edits_id", self.edits_id):
            if name not in known:
                hint = did_you_mean(name, known) or f"the series are {known}"
                raise SettingError(f"there is no series '{name}'", argument, hint=hint)
        sources = (inputs if self.source_id in inputs else outputs)[self.source_id]
        scripts = (outputs if self.edits_id in outputs else inputs)[self.edits_id]
        pairs = zip(sources, scripts, strict=True)
        return [_applied(tokens_of(source), tokens_of(script)) for source, script in pairs]


def _script(source: list[str], target: list[str], number: int) -> list[str]:
    # rapidfuzz breaks ties in another way, which would change what a model has to learn.
    if (longest := max(len(source), len(target))) > _MAX_TOKENS:
        raise SettingError(f"example {number} has {longest} tokens; the limit is {_MAX_TOKENS}")
    if reserved := {KEEP, DELETE}.intersection(target):
        raise SettingError(f"target {number} has the token {min(reserved)}, which is an edit")
    # kept[i, j] is the most tokens that source[:i] and target[:j] share, in order.
    kept = np.zeros((len(source) + 1, len(target) + 1), np.int16)
    wanted = np.array(target, object)
    for i, token in enumerate(source):
        kept[i + 1, 1:] = np.maximum.accumulate(
            np.maximum(kept[i, 1:], kept[i, :-1] + (wanted == token))
        )
    script, i, j = [], len(source), len(target)
    while i or j:
        if i and j and source[i - 1] == target[j - 1]:
            script.append(KEEP)
            i, j = i - 1, j - 1
        elif i and kept[i - 1, j] == kept[i, j]:
            script.append(DELETE)
            i -= 1
        else:
            script.append(target[j - 1])
            j -= 1
    return script[::-1]


def _applied(source: list[str], script: Sequence[str]) -> list[str]:
    result, done = [], 0
    for edit in script:
        if edit == KEEP:
            result += source[done : done + 1]
        elif edit != DELETE:
            result.append(edit)
        done += edit in (KEEP, DELETE)
    return result + source[done:]


@dataclass(frozen=True)
class _German:
    compounding: bool = True
    contracting: bool = True
    pronouns: bool = True


class GermanPreprocessor(_German):
    """Splits German words into parts that recur.

    Args:
        compounding: `Haus>><<tür`, as a compound splitter marks it, becomes `Haus >><< Tür`.
        contracting: `zum` becomes `zu dem`.
        pronouns: `keinem` becomes `kein <<em`.
    """

    cache_key = property(repr)

    def __call__(self, sentence: Sequence[str]) -> list[str]:
        return [part for word in tokens_of(sentence) for part in self._parts(word)]

    def _parts(self, word: str) -> Sequence[str]:
        if self.contracting and word in _EXPANDED:
            return _EXPANDED[word]
        if self.pronouns and (declined := _DECLINED.fullmatch(word)):
            return declined[1], _ENDING + declined[2]
        first, *others = word.split(_JOINT)
        if self.compounding and first and all(others):
            return [first, *(part for each in others for part in (_JOINT, _capital(each)))]
        return [word]


class GermanPostprocessor(_German):
    """Joins what `GermanPreprocessor` splits, and starts each sentence with a capital.

    Args:
        compounding: `Haus >><< Tür` becomes `Haustür`.
        contracting: `zu dem` becomes `zum`.
        pronouns: `kein <<em` becomes `keinem`.
    """

    def __call__(self, sentences: Iterable[Sequence[str]]) -> list[list[str]]:
        return [self._joined(tokens_of(sentence)) for sentence in sentences]

    def _joined(self, tokens: list[str]) -> list[str]:
        words = [""]  # Something for a stray ending at the start to join.
        for before, token in zip(["", *tokens], tokens, strict=False):
            if self.compounding and token == _JOINT:
                continue
            if self.pronouns and token.startswith(_ENDING):
                words[-1] += token.removeprefix(_ENDING)
            elif self.compounding and before == _JOINT:
                words[-1] += token.lower()
            elif self.contracting and (words[-1], token) in _CONTRACTED:
                words[-1] = _CONTRACTED[words[-1], token]
            else:
                words.append(token)
        words = list(filter(None, words))
        return [*map(_capital, words[:1]), *words[1:]]


def _capital(word: str) -> str:
    return word[:1].title() + word[1:]
