"""Scores that count what is right or must be edited: accuracy, entity F1 and error rates."""

import reprlib
from collections.abc import Iterable
from itertools import zip_longest

from runner.evaluators._base import (
    CorpusEvaluator,
    Examples,
    RatioEvaluator,
    SacrebleuInput,
    Share,
    Symbols,
    text_pairs,
    token_pairs,
)

# The prefixes of entity tags. BILOU writes L and U where IOBES writes E and S.
_OPENING, _CLOSING = {"B", "S", "U"}, {"E", "L", "S", "U"}
_IN_ENTITY = {"I", *_OPENING, *_CLOSING}


class AccuracyEvaluator(RatioEvaluator):
    """The share of all positions that hold the right token. Missing and extra tokens are wrong.

    Args:
        mask_symbol: Positions where the reference has this token are left out.
    """

    pure = True
    definition = 2

    def __init__(self, name: str = "", mask_symbol: str | None = None) -> None:
        super().__init__(name)
        self.mask_symbol = mask_symbol

    def shares(self, hypotheses: Examples, references: Examples | None) -> list[Share]:
        return [self._share(*pair) for pair in token_pairs(hypotheses, references)]

    def _share(self, output: list[str], reference: list[str]) -> tuple[int, int]:
        verdicts = [
            ours == theirs
            for ours, theirs in zip_longest(output, reference)
            if theirs is None or theirs != self.mask_symbol
        ]
        return sum(verdicts), len(verdicts)


class AccuracySeqLevelEvaluator(RatioEvaluator):
    """The share of outputs that equal their reference."""

    pure = True

    def shares(self, hypotheses: Examples, references: Examples | None) -> list[Share]:
        return [(output == target, 1) for output, target in token_pairs(hypotheses, references)]


class SequenceErrorEvaluator(RatioEvaluator):
    """The share of outputs that differ from their reference."""

    pure = True
    higher_is_better = False

    def shares(self, hypotheses: Examples, references: Examples | None) -> list[Share]:
        return [(output != target, 1) for output, target in token_pairs(hypotheses, references)]


class F1Evaluator(RatioEvaluator):
    """The F1 of all the entities in the corpus, as conlleval computes it, from 0 to 1.

    The tags are IOB1, IOB2, IOBES or BILOU. They may have a type, as in `B-PER` and `I-PER`.
    """

    pure = True
    definition = 2

    def shares(self, hypotheses: Examples, references: Examples | None) -> list[Share]:
        shares: list[Share] = []
        for number, (output, reference) in enumerate(token_pairs(hypotheses, references), 1):
            for tag in reference:
                if (prefix := tag.partition("-")[0]) != "O" and prefix not in _IN_ENTITY:
                    raise ValueError(
                        f"expected tags such as B-PER, I-PER and O, but reference {number} "
                        f"has {reprlib.repr(tag)}"
                    )
            ours, theirs = entities_of(output), entities_of(reference)
            shares.append((2 * len(ours & theirs), len(ours) + len(theirs)))
        return shares


def are_entity_tags(tags: Iterable[str]) -> bool:
    """Whether they are all such as B-PER, I-PER and O, and one at least is within an entity."""
    prefixes = {tag.partition("-")[0] for tag in tags}
    return prefixes <= {"O", *_IN_ENTITY} and bool(prefixes & {"B", "I"})


def entities_of(tags: list[str]) -> set[tuple[int, int, str]]:
    """The first position, last position and type of each. A tag such as `<unk>` counts as `O`."""
    entities: list[tuple[int, int, str]] = []
    open_type = None  # The type of the entity that the next tag can continue, if there is one.
    for position, tag in enumerate(tags):
        prefix, _, entity_type = tag.partition("-")
        if prefix not in _IN_ENTITY:
            open_type = None
            continue
        continues = entity_type == open_type and prefix not in _OPENING
        first = entities.pop()[0] if continues else position
        entities.append((first, position, entity_type))
        open_type = None if prefix in _CLOSING else entity_type
    return set(entities)


class WEREvaluator(RatioEvaluator):
    """All insertions, deletions and substitutions of tokens, divided by all reference tokens."""

    pure = True
    higher_is_better = False

    def shares(self, hypotheses: Examples, references: Examples | None) -> list[Share]:
        from rapidfuzz.distance import Levenshtein

        return [
            (Levenshtein.distance(output, reference), len(reference))
            for output, reference in token_pairs(hypotheses, references)
        ]


class TEREvaluator(CorpusEvaluator):
    """sacrebleu's corpus TER as a fraction: all edits and shifts, over all reference tokens.

    Args:
        case_sensitive: Count a difference in case as an edit, as BLEU and chrF do.
    """

    pure = True
    higher_is_better = False
    definition = 2
    divisor = 100

    def __init__(self, name: str = "", case_sensitive: bool = True) -> None:
        super().__init__(name)
        self.case_sensitive = case_sensitive

    def prepare(self, hypotheses: Examples, references: Examples | None) -> SacrebleuInput:
        from sacrebleu.metrics import TER

        symbols = Symbols()

        def spell(tokens: list[str]) -> str:
            return symbols.spell(tokens if self.case_sensitive else map(str.lower, tokens))

        pairs = token_pairs(hypotheses, references)
        return SacrebleuInput.of_pairs(
            TER(), [(spell(output), spell(target)) for output, target in pairs]
        )


class EditDistanceEvaluator(RatioEvaluator):
    """The mean Levenshtein distance in characters, each divided by the longer string's length."""

    pure = True
    higher_is_better = False
    definition = 2

    def shares(self, hypotheses: Examples, references: Examples | None) -> list[Share]:
        from rapidfuzz.distance import Levenshtein

        pairs = text_pairs(hypotheses, references)
        return [(Levenshtein.normalized_distance(*pair), 1) for pair in pairs]
