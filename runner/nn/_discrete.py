"""Discrete choices: drawing them, and passing a gradient through them."""

import math

import torch
from torch import Tensor


def sample_logits(
    logits: Tensor,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draw an index [...] from the softmax of each row of `logits` [..., choices].

    Args:
        logits: Scores or log-probabilities. A choice at -inf is never drawn.
        temperature: Divides the logits.
        top_k: Draw only from this many likeliest choices.
        top_p: Then draw only from the fewest likeliest choices that have this much probability.
        generator: The source of randomness; by default torch's, which an experiment seeds.
    """
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be finite and above 0, not {temperature}")
    if top_k is not None and top_k < 1:
        raise ValueError(f"top_k must be at least 1, not {top_k}")
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, not {top_p}")
    size, choices = logits.shape[-1], None
    rows = logits.detach().reshape(-1, size).float() / temperature
    if top_k is not None or top_p is not None:
        rows, choices = rows.topk(min(top_k or size, size), dim=1)
    if top_p is not None:
        shares = rows.softmax(dim=1)
        rows = rows.masked_fill(shares.cumsum(dim=1) - shares >= top_p, -math.inf)
    drawn = torch.multinomial(rows.softmax(dim=1), 1, generator=generator)
    return (drawn if choices is None else choices.gather(1, drawn)).view(logits.shape[:-1])


def straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    """Exactly `value`, whose gradient goes to the finite `surrogate` as if that had been used."""
    if value.shape != surrogate.shape:
        raise ValueError(
            f"a value of shape {list(value.shape)} needs a surrogate of that shape, "
            f"not {list(surrogate.shape)}"
        )
    return value.detach() + (surrogate - surrogate.detach())
