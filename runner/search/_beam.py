"""Batched beam search."""

import math

import torch
from torch import Tensor, nn

from runner.nn import top_scores
from runner.search._decoding import Decoding, Hypotheses, limited, searching
from runner.vocabulary import END, PAD, START

# The examples that end at one step, their tokens and their scores.
_Ended = tuple[Tensor, Tensor, Tensor]


def beam_search(
    decoding: Decoding, beam_size: int, max_steps: int, length_normalization: float = 0.0
) -> Hypotheses:
    """Keep the `beam_size` best hypotheses at each step; finished ones stay and compete.

    The score is the log-probability over ((5 + length) / 6) ** `length_normalization`, where the
    length counts END. A rank for which no hypothesis exists is empty, and scores -inf.
    """
    with searching():
        results = _search(decoding, beam_size, limited(max_steps), length_normalization)
    return _in_order(results, len(decoding.empty), beam_size)


def _search(
    decoding: Decoding, beam_size: int, max_steps: int, length_normalization: float
) -> list[_Ended]:
    batch, device = len(decoding.empty), decoding.empty.device
    live = torch.arange(batch, device=device)
    # Each is [live examples, width]. The width starts at 1 and grows to the beam's size.
    tokens = torch.full((batch, 1), START, device=device)
    totals = torch.zeros(batch, 1, device=device)
    lengths = torch.zeros_like(totals)
    finished = torch.zeros_like(totals, dtype=torch.bool)
    history = tokens.new_empty(batch, 1, 0)
    results: list[_Ended] = []

    for step in range(max_steps):
        log_probs, decoding = decoding.advance(tokens.flatten(), first=step == 0)
        gains, candidates = _continuations(log_probs, finished, beam_size)
        lengths = lengths + ~finished
        sums = totals[..., None] + gains
        normalised = sums / ((5 + lengths[..., None]) / 6) ** length_normalization
        scores, chosen = normalised.flatten(1).topk(min(beam_size, gains[0].numel()), dim=1)
        parents = chosen // gains.shape[2]
        rows = parents + torch.arange(len(live), device=device)[:, None] * gains.shape[1]

        totals = sums.flatten(1).gather(1, chosen)
        impossible = totals == -math.inf
        tokens = candidates.flatten(1).gather(1, chosen)
        lengths = lengths.gather(1, parents)
        finished = finished.gather(1, parents) | (tokens == END) | impossible
        history = torch.cat([history.flatten(0, 1)[rows], tokens[..., None]], dim=2)
        history.masked_fill_(impossible[..., None], PAD)

        done = finished.all(dim=1) | (step == max_steps - 1)
        going = None
        if ending := int(done.sum()):  # The step's only wait for a GPU.
            going, ended = done.byte().argsort(stable=True).split([len(live) - ending, ending])
            results.append((live[ended], history[ended], scores[ended]))
            if not len(going):
                break
            live, rows, tokens, totals, lengths, finished, history = (
                each[going] for each in (live, rows, tokens, totals, lengths, finished, history)
            )
        decoding = decoding.select(rows.flatten(), going)
    return results


def _continuations(log_probs: Tensor, finished: Tensor, beam_size: int) -> tuple[Tensor, Tensor]:
    """The best next tokens of each hypothesis, and their log-probabilities: [batch, width, k]."""
    best = top_scores(log_probs, min(beam_size, log_probs.shape[1]))
    gains, tokens = (each.unflatten(0, finished.shape) for each in best)
    # A finished hypothesis goes on in one way only: unchanged.
    stay = nn.functional.pad(gains.new_zeros(1), (0, gains.shape[2] - 1), value=-math.inf)
    over = finished[..., None]
    return torch.where(over, stay, gains).float(), tokens.masked_fill(over, PAD)


def _in_order(results: list[_Ended], batch: int, ranks: int) -> Hypotheses:
    _, longest, last_scores = results[-1]
    tokens = longest.new_full((batch, ranks, longest.shape[2]), PAD)
    scores = last_scores.new_full((batch, ranks), -math.inf)
    for examples, history, their_scores in results:
        _, width, time = history.shape
        tokens[examples, :width, :time] = history
        scores[examples, :width] = their_scores
    return Hypotheses(tokens, scores)
