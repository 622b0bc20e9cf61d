"""Greedy search and sampling, which follow a single hypothesis for each example."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from runner.nn import sample_logits, top_scores
from runner.search._decoding import Decoding, Hypotheses

# The next tokens, their log-probabilities if they are wanted, and the decoding after the step.
_Chosen = tuple[Tensor, Tensor | None, Decoding]
_Step = Callable[[Decoding, Tensor, bool], _Chosen]


def greedy_search(decoding: Decoding, max_steps: int) -> Hypotheses:
    """Take the likeliest token at each step. The score is the log-probability."""
    return _follow(decoding, max_steps, _scored(_likeliest))


def greedy_tokens(decoding: Decoding, max_steps: int) -> Tensor:
    """The tokens [batch, time] of `greedy_search`. Leaving out the scores saves the softmax."""
    return _follow(decoding, max_steps, _unscored_greedy_step).tokens[:, 0]


def sample(
    decoding: Decoding,
    max_steps: int,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    generator: torch.Generator | None = None,
) -> Hypotheses:
    """Draw each token. The score is the model's own log-probability.

    Args:
        decoding: The model and its inputs.
        max_steps: The most tokens to draw, counting the end symbol.
        temperature: Divides the logits.
        top_k: Draw only from this many likeliest tokens.
        top_p: Then draw only from the fewest likeliest tokens that have this much probability.
        generator: The source of randomness, by default torch's own.
    """

    def draw(log_probs: Tensor) -> Tensor:
        return sample_logits(log_probs, temperature, top_k, top_p, generator)

    return _follow(decoding, max_steps, _scored(draw))


def _scored(choose: Callable[[Tensor], Tensor]) -> _Step:
    def step(decoding: Decoding, tokens: Tensor, first: bool) -> _Chosen:
        log_probs, decoding = decoding.advance(tokens, first)
        tokens = choose(log_probs)
        return tokens, log_probs.gather(1, tokens[:, None])[:, 0].float(), decoding

    return step


def _unscored_greedy_step(decoding: Decoding, tokens: Tensor, first: bool) -> _Chosen:
    logits, decoding = decoding.read(tokens)
    best = _likeliest(logits) if logits.is_cpu else None
    # A banned token seldom wins, so on a CPU we copy and mask the logits only when one has.
    # On a GPU that test would wait for the device, so there we always mask.
    if best is None or not decoding.banned.isdisjoint(best.tolist()):
        logits = logits.clone()
        for token in decoding.banned:
            logits[:, token] = -math.inf
        best = _likeliest(logits)
    if first:
        best = best.masked_fill(decoding.empty, decoding.special.end)
    return best, None, decoding


def _likeliest(scores: Tensor) -> Tensor:
    return top_scores(scores, 1)[1][:, 0]


def _follow(decoding: Decoding, max_steps: int, take: _Step) -> Hypotheses:
    """Take steps until every example has ended. An example that ends leaves the batch."""
    batch, device, special = len(decoding.empty), decoding.empty.device, decoding.special
    live = torch.arange(batch, device=device)
    tokens = torch.full_like(live, special.start)
    scores = torch.zeros(batch, device=device)
    columns = []
    with decoding.without_gradients():
        for step in range(decoding.steps_allowed(max_steps)):
            tokens, gains, decoding = take(decoding, tokens, step == 0)
            tokens = decoding.with_one_end(tokens)
            if gains is not None:
                scores.index_add_(0, live, gains)
            columns.append(live.new_full((batch,), special.pad).index_copy_(0, live, tokens))
            going = (tokens != special.end).nonzero()[:, 0]  # A step waits for a GPU only here.
            if not len(going):
                break
            if len(going) < len(live):
                decoding, live, tokens = decoding.select(going, going), live[going], tokens[going]
    return Hypotheses(torch.stack(columns, dim=1)[:, None], scores[:, None])
