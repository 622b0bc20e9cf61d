"""Processors of tokenized text: characters, edit scripts, German word forms and alignments."""

import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from runner.arguments import PositiveInt
from runner.errors import SettingError, did_you_mean
from runner.readers import excerpt, number_type
from runner.storage import digest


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


def lowercase(sentence: Sequence[str]) -> list[str]:
    """Each token in lower case."""
    return [token.lower() for token in tokens_of(sentence)]


def word_prefixes(sentence: Sequence[str]) -> list[str]:
    """The first two letters of each token. Such features tell a tagger about unseen words."""
    return [token[:2] for token in lowercase(sentence)]


def word_suffixes(sentence: Sequence[str]) -> list[str]:
    """The last three letters of each token."""
    return [token[-3:] for token in lowercase(sentence)]


def word_shapes(sentence: Sequence[str]) -> list[str]:
    """Each token's kinds of characters, and its last letter: "Kaapstad" is "Aa/d"."""
    return [f"{_shape(token)}/{token[-1:].lower()}" for token in tokens_of(sentence)]


def _shape(token: str) -> str:
    kinds = (
        "A" if x.isupper() else "a" if x.isalpha() else "0" if x.isdigit() else x for x in token
    )
    return "".join(kind for kind, _ in groupby(kinds))


for _feature in lowercase, word_prefixes, word_suffixes, word_shapes:
    _feature.cache_key = "v1"  # type: ignore[attr-defined]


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
    return [_capitalised(tokens_of(sentence)) for sentence in sentences]


def _capitalised(tokens: list[str]) -> list[str]:
    return [*map(_capital, tokens[:1]), *tokens[1:]]


def _capital(word: str) -> str:
    return word[:1].title() + word[1:]


def pipeline(processors: list[Callable[[Any], Any]]) -> Callable[[Any], Any]:
    """Applies preprocessors, or postprocessors, one after another.

    Args:
        processors: The steps, in order. Each gets the result of the one before.
    """
    return _Pipeline(tuple(processors))


@dataclass(frozen=True)
class _Pipeline:
    """Applies its steps one after another."""

    steps: tuple[Callable[[Any], Any], ...]

    def __call__(self, data: Any) -> Any:
        for step in self.steps:
            data = step(data)
        return data

    @property
    def cache_key(self) -> tuple[object, ...]:
        return self.steps


KEEP, DELETE = "<keep>", "<delete>"
# Finding a script takes memory in proportion to the product of the two sentences' lengths.
_MAX_TOKENS = 5000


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
        edits_id: The series of scripts. A runner's output is preferred to the dataset's series.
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


@dataclass(frozen=True)
class _German:
    """The options that the German preprocessor and postprocessor share."""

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
        words = [""]  # A sentence may start with a stray ending, which is joined to this.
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
        return _capitalised(list(filter(None, words)))


_LINK = re.compile(r"(\d{1,9})[-:](\d{1,9})(?:/((?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?))?")


class WordAlignmentPreprocessor:
    """Turns links such as `0-2`, `0:2` or `0-2/0.5` into a matrix [target_len, source_len].

    A link is a source position, a target position and perhaps a weight. Those past the matrix's
    edge are dropped.

    Args:
        source_len: The number of columns, one for each source position.
        target_len: The number of rows, one for each target position.
        dtype: The NumPy type of the matrix; `normalize` needs floats.
        normalize: Scale each row that has a link to sum to 1.
        zero_based: Whether the first position is 0, and not 1.
    """

    cache_key: str | None = None

    def __init__(
        self,
        source_len: PositiveInt,
        target_len: PositiveInt,
        dtype: type | str = np.float32,
        normalize: bool = True,
        zero_based: bool = True,
    ) -> None:
        self.source_len, self.target_len = source_len, target_len
        self.dtype, self.normalize, self.zero_based = number_type(dtype), normalize, zero_based
        if normalize and self.dtype.kind != "f":
            message = f"rows that sum to 1 cannot be held as {self.dtype}"
            raise SettingError(message, "dtype", hint="use floats, or normalize=False")
        self.cache_key = digest("alignment", vars(self))

    def __call__(self, sentence: Sequence[str]) -> np.ndarray:
        matrix = np.zeros((self.target_len, self.source_len), self.dtype)
        for token in tokens_of(sentence):
            if not (link := _LINK.fullmatch(token)):
                hint = "write SOURCE-TARGET or SOURCE-TARGET/WEIGHT, as in 0-2 or 0-2/0.5"
                raise SettingError(f"{excerpt(token)} is not an alignment link", hint=hint)
            source, target = (int(each) - (not self.zero_based) for each in link.group(1, 2))
            if min(source, target) < 0:
                raise SettingError(f"{excerpt(token)} has a position 0, but zero_based is False")
            if source < self.source_len and target < self.target_len:
                matrix[target, source] = float(link[3] or 1)
        if self.normalize:
            sums = matrix.sum(axis=1, keepdims=True)
            np.divide(matrix, sums, out=matrix, where=sums > 0)
        return matrix
