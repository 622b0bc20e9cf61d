"""Fewer word forms for German."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from runner.processors._helpers import tokens_of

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

    @property
    def cache_key(self) -> str:
        return repr(self)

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
