"""Searches that follow one hypothesis for each example."""

from collections.abc import Callable

import torch
from torch import Tensor

from runner.nn import sample_logits
from runner.search._decoding import Decoding, Hypotheses, limited
from runner.vocabulary import END, PAD, START


def greedy_search(decoding: Decoding, max_steps: int) -> Hypotheses:
    """Take the likeliest token at each step. The score is the log-probability."""
    return _follow(decoding, max_steps, lambda log_probs: log_probs.max(dim=1).indices)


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
        max_steps: The most tokens to draw, END included.
        temperature: Divides the logits.
        top_k: Draw only from this many likeliest tokens.
        top_p: Then draw only from the fewest likeliest tokens that have this much probability.
        generator: The source of randomness, by default torch's own.
    """

    def draw(log_probs: Tensor) -> Tensor:
        return sample_logits(log_probs, temperature, top_k, top_p, generator)

    return _follow(decoding, max_steps, draw)


@torch.no_grad()
def _follow(decoding: Decoding, max_steps: int, choose: Callable[[Tensor], Tensor]) -> Hypotheses:
    batch, device = len(decoding.empty), decoding.empty.device
    live = torch.arange(batch, device=device)
    tokens = torch.full_like(live, START)
    scores = torch.zeros(batch, device=device)
    columns = []
    for step in range(limited(max_steps)):
        log_probs, decoding = decoding.advance(tokens, first=step == 0)
        tokens = choose(log_probs)
        scores.index_add_(0, live, log_probs.gather(1, tokens[:, None])[:, 0].float())
        columns.append(live.new_full((batch,), PAD).index_copy_(0, live, tokens))
        going = (tokens != END).nonzero()[:, 0]
        if not len(going):
            break
        if len(going) < len(live):
            decoding, live, tokens = decoding.select(going, going), live[going], tokens[going]
    return Hypotheses(torch.stack(columns, dim=1)[:, None], scores[:, None])
