"""Scores of tokens, sequences and spans that are either right or wrong."""

import reprlib
from collections.abc import Sequence
from typing import Any

from runner.evaluators._base import Evaluator
from runner.evaluators._examples import mean, token_pairs


class AccuracyEvaluator(Evaluator):
    """The share of all tokens that are right. Each pair is cut to the shorter of the two.

    Args:
        mask_symbol: Positions where the reference has this token are left out.
    """

    def __init__(self, name: str = "", mask_symbol: str | None = None) -> None:
        super().__init__(name)
        self.mask_symbol = mask_symbol

    def __call__(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> float:
        return mean(
            ours == theirs
            for output, reference in token_pairs(hypotheses, references)
            for ours, theirs in zip(output, reference, strict=False)
            if theirs != self.mask_symbol
        )


class AccuracySeqLevelEvaluator(Evaluator):
    """The share of outputs that equal their reference."""

    def __call__(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> float:
        pairs = token_pairs(hypotheses, references)
        return mean(output == reference for output, reference in pairs)


class SequenceErrorEvaluator(Evaluator):
    """The share of outputs that differ from their reference."""

    higher_is_better = False

    def __call__(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> float:
        pairs = token_pairs(hypotheses, references)
        return mean(output != reference for output, reference in pairs)


class F1Evaluator(Evaluator):
    """The mean F1 of the examples' spans. An example with no right span scores 0.

    A span is a `B` and the `I`s after it. Tags may have a type, as in `B-PER` and `I-PER`.
    """

    def __call__(self, hypotheses: Sequence[Any], references: Sequence[Any] | None) -> float:
        scores = []
        for number, (output, reference) in enumerate(token_pairs(hypotheses, references), 1):
            for tag in reference:
                if tag.partition("-")[0] not in ("B", "I", "O"):
                    raise ValueError(
                        f"expected B, I and O tags, but reference {number} has {reprlib.repr(tag)}"
                    )
            ours, theirs = _spans(output), _spans(reference)
            scores.append(2 * len(ours & theirs) / max(len(ours) + len(theirs), 1))
        return mean(scores)


def _spans(tags: list[str]) -> set[tuple[int, int, str]]:
    spans = set()
    for start, tag in enumerate(tags):
        if tag.partition("-")[0] == "B":
            end = start + 1
            while end < len(tags) and tags[end] == f"I{tag[1:]}":
                end += 1
            spans.add((start, end, tag))
    return spans
