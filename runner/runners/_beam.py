"""Runners of a beam search."""

import math
from functools import partial
from typing import Any, NamedTuple

from runner.arguments import PositiveInt
from runner.decoders import BeamSearchDecoder
from runner.errors import Setting, SettingError
from runner.graph import Fetch, Loss
from runner.runners._base import Postprocess, Runner
from runner.runners._text import decode
from runner.search import Hypotheses


class BeamSearchRunner(Runner):
    """The hypothesis of one rank. Logs its mean score as `beam_search_score`.

    Args:
        output_series: The name of the series that it makes.
        decoder: The search.
        rank: 1 is the best.
        postprocess: Maps a batch of outputs to as many others.
    """

    def __init__(
        self,
        output_series: str,
        decoder: BeamSearchDecoder,
        rank: PositiveInt = 1,
        postprocess: Postprocess | None = None,
    ) -> None:
        _require_within_beam(rank, decoder, "rank")
        score = Fetch(partial(_score, rank - 1), hypotheses=decoder.hypotheses)
        losses = {"beam_search_score": score}
        super().__init__(output_series, decoder, decoder.hypotheses, losses, postprocess)
        self.vocabulary, self.rank = decoder.vocabulary, rank

    def outputs(self, value: Hypotheses) -> list[list[str]]:
        return decode(self.vocabulary, value.tokens[:, self.rank - 1])


def beam_search_runner_range(
    output_series: str,
    decoder: BeamSearchDecoder,
    max_rank: PositiveInt | None = None,
    postprocess: Postprocess | None = None,
) -> list[BeamSearchRunner]:
    """A runner for each rank, by default of the whole beam, named `output_series.rank001` on.

    Args:
        output_series: What the names of the series begin with.
        decoder: The search.
        max_rank: The last rank that gets a runner.
        postprocess: Maps a batch of outputs to as many others.
    """
    _require_within_beam(max_rank or 1, decoder, "max_rank")
    return [
        BeamSearchRunner(f"{output_series}.rank{rank:03d}", decoder, rank, postprocess)
        for rank in range(1, (max_rank or decoder.beam_size) + 1)
    ]


class Hypothesis(NamedTuple):
    """One entry of an n-best list."""

    output: Any
    score: float


class NBestRunner(Runner):
    """For each example, a list of its best hypotheses with their scores.

    Args:
        output_series: The name of the series that it makes.
        decoder: The search.
        max_rank: How many; by default the whole beam.
        postprocess: Maps a batch of token lists to as many outputs.
    """

    def __init__(
        self,
        output_series: str,
        decoder: BeamSearchDecoder,
        max_rank: PositiveInt | None = None,
        postprocess: Postprocess | None = None,
    ) -> None:
        _require_within_beam(max_rank or 1, decoder, "max_rank")
        super().__init__(output_series, decoder, decoder.hypotheses)
        self.vocabulary, self.max_rank = decoder.vocabulary, max_rank
        self._finish = postprocess or list

    def outputs(self, value: Hypotheses) -> list[list[Hypothesis]]:
        lists = []
        for tokens, scores in zip(value.tokens, value.scores.tolist(), strict=True):
            outputs = self._finish(decode(self.vocabulary, tokens[: self.max_rank]))
            found = map(Hypothesis, outputs, scores)
            lists.append([each for each in found if each.score != -math.inf])
        return lists


def _score(index: int, hypotheses: Hypotheses) -> Loss:
    scores = hypotheses.scores[:, index]
    found = scores != -math.inf
    return Loss(scores.masked_fill(~found, 0.0).sum(), found.sum())


def _require_within_beam(rank: int, decoder: BeamSearchDecoder, argument: str) -> None:
    if rank > decoder.beam_size:
        raise SettingError(
            f"a beam of {decoder.beam_size} has no rank {rank}",
            argument,
            related=[Setting(decoder, "beam_size", remark="its size is set here")],
        )
