"""Batched beam search."""

import math

import torch
from torch import Tensor, nn

from runner.nn import map_tensors, top_scores
from runner.search._decoding import Decoding, Hypotheses

# Up to this many numbers of memory per example, it is cheaper to copy the memory for each
# hypothesis than to keep computing the finished hypotheses.
_SMALL_MEMORY = 4096
# The examples that end at one step, their tokens and their scores.
_Ended = tuple[Tensor, Tensor, Tensor]


def beam_search(
    decoding: Decoding, beam_size: int, max_steps: int, length_normalization: float = 0.0
) -> Hypotheses:
    """Keep the `beam_size` best hypotheses at each step; finished ones stay and compete.

    The score is the log-probability divided by ((5 + length) / 6) ** `length_normalization`, where
    the length counts the end symbol. A rank that has no hypothesis is empty, and scores -inf.
    """
    max_steps = decoding.steps_allowed(max_steps)
    with decoding.without_gradients():
        results = _search(decoding, beam_size, max_steps, length_normalization)
    return _in_order(results, len(decoding.empty), beam_size, decoding.special.pad)


def _search(
    decoding: Decoding, beam_size: int, max_steps: int, length_normalization: float
) -> list[_Ended]:
    batch, device, special = len(decoding.empty), decoding.empty.device, decoding.special
    live = torch.arange(batch, device=device)
    # Each is [live examples, width]. The width starts at 1 and grows to the beam's size.
    tokens = torch.full((batch, 1), special.start, device=device)
    totals = torch.zeros(batch, 1, device=device)
    lengths = torch.zeros_like(totals)
    finished = torch.zeros_like(totals, dtype=torch.bool)
    history = tokens.new_empty(batch, 1, 0)
    results: list[_Ended] = []
    model = _OpenRows(decoding) if _is_cheap_to_repeat(decoding) else _AllRows(decoding)

    for step in range(max_steps):
        best = model.best_next(tokens.flatten(), beam_size, first=step == 0)
        gains, candidates = _continuations(best, finished, special.pad)
        # Rank all continuations of an example's hypotheses together, and keep the best.
        lengths = lengths + ~finished
        sums = totals[..., None] + gains
        normalised = sums / ((5 + lengths[..., None]) / 6) ** length_normalization
        scores, chosen = normalised.flatten(1).topk(min(beam_size, gains[0].numel()), dim=1)
        parents = chosen // gains.shape[2]
        rows = parents + torch.arange(len(live), device=device)[:, None] * gains.shape[1]

        totals = sums.flatten(1).gather(1, chosen)
        impossible = totals == -math.inf
        tokens = decoding.with_one_end(candidates.flatten(1).gather(1, chosen))
        lengths = lengths.gather(1, parents)
        finished = finished.gather(1, parents) | (tokens == special.end) | impossible
        history = torch.cat([history.flatten(0, 1)[rows], tokens[..., None]], dim=2)
        history.masked_fill_(impossible[..., None], special.pad)

        # An example leaves the batch when all its hypotheses are finished.
        done = finished.all(dim=1) | (step == max_steps - 1)
        going = None
        if ending := int(done.sum()):  # A step waits for a GPU only here.
            going, ended = done.byte().argsort(stable=True).split([len(live) - ending, ending])
            results.append((live[ended], history[ended], scores[ended]))
            if not len(going):
                break
            live, rows, tokens, totals, lengths, finished, history = (
                each[going] for each in (live, rows, tokens, totals, lengths, finished, history)
            )
        model.select(rows, going, finished)
    return results


class _AllRows:
    """Runs the model with a row for every hypothesis. An example's rows share its memory."""

    def __init__(self, decoding: Decoding) -> None:
        self._decoding = decoding

    def best_next(self, tokens: Tensor, count: int, first: bool) -> tuple[Tensor, Tensor]:
        log_probs, self._decoding = self._decoding.advance(tokens, first)
        if first and not self._decoding.allows_empty:
            # Ending at once costs only one unlikely token, so it can beat every long hypothesis.
            log_probs[:, self._decoding.special.end].masked_fill_(~self._decoding.empty, -math.inf)
        return top_scores(log_probs, min(count, log_probs.shape[1]))

    def select(self, parents: Tensor, examples: Tensor | None, finished: Tensor) -> None:
        self._decoding = self._decoding.select(parents.flatten(), examples)


class _OpenRows(_AllRows):
    """Runs the model on unfinished hypotheses only. Each row then needs a copy of the memory."""

    def __init__(self, decoding: Decoding) -> None:
        super().__init__(decoding)
        # `_open` maps rows to hypotheses, and `_rows` maps them back. A finished hypothesis maps
        # to an arbitrary row, whose scores are ignored.
        self._open = self._rows = torch.arange(len(decoding.empty))

    def best_next(self, tokens: Tensor, count: int, first: bool) -> tuple[Tensor, Tensor]:
        gains, candidates = super().best_next(tokens[self._open], count, first)
        return gains[self._rows], candidates[self._rows]

    def select(self, parents: Tensor, examples: Tensor | None, finished: Tensor) -> None:
        is_open = ~finished.flatten()
        self._open = is_open.nonzero()[:, 0]
        kept = self._rows[parents.flatten()[self._open]]
        self._decoding = self._decoding.select(kept, kept)
        self._rows = is_open.cumsum(dim=0).sub_(1).clamp_(min=0)


def _is_cheap_to_repeat(decoding: Decoding) -> bool:
    """Whether `_OpenRows` is faster: the memory is small, and no GPU must wait to count rows."""
    sizes: list[int] = []

    def note(tensor: Tensor) -> Tensor:
        sizes.append(tensor.numel())
        return tensor

    map_tensors(note, decoding.memory)
    return decoding.empty.is_cpu and sum(sizes) <= _SMALL_MEMORY * len(decoding.empty)


def _continuations(
    best: tuple[Tensor, Tensor], finished: Tensor, pad: int
) -> tuple[Tensor, Tensor]:
    """The log-probabilities and ids [batch, width, k] of each hypothesis's best next tokens."""
    gains, tokens = (each.unflatten(0, finished.shape) for each in best)
    # A finished hypothesis has one continuation: padding, at no cost.
    stay = nn.functional.pad(gains.new_zeros(1), (0, gains.shape[2] - 1), value=-math.inf)
    over = finished[..., None]
    return torch.where(over, stay, gains).float(), tokens.masked_fill(over, pad)


def _in_order(results: list[_Ended], batch: int, ranks: int, pad: int) -> Hypotheses:
    """Put the examples, which ended at different steps, back into the order of the batch."""
    _, longest, last_scores = results[-1]
    tokens = longest.new_full((batch, ranks, longest.shape[2]), pad)
    scores = last_scores.new_full((batch, ranks), -math.inf)
    for examples, history, their_scores in results:
        _, width, time = history.shape
        tokens[examples, :width, :time] = history
        scores[examples, :width] = their_scores
    return Hypotheses(tokens, scores)
