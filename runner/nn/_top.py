"""The greatest of many scores."""

import torch
from torch import Tensor

# On a CPU, the maximum of a block is ten times as fast for each number as `topk` or `argmax`.
_BLOCK = 64
# Below this many scores, the further operators cost more than they save.
_FEW = 1 << 15


def top_scores(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` greatest of each row of [rows, choices], in falling order, and their indices.

    With a `count` of 1, the first of equal scores wins.
    """
    rows, choices = scores.shape
    whole = choices // _BLOCK
    if not scores.is_cpu or scores.numel() < _FEW or whole < 4 * count:
        return _plainly(scores, count)
    # Each of the greatest is in one of the blocks with the greatest maxima, or after the last.
    blocks = scores[:, : whole * _BLOCK].unflatten(1, (whole, _BLOCK))
    _, best = _plainly(blocks.amax(dim=2), count)
    indices = (best[..., None] * _BLOCK + torch.arange(_BLOCK)).flatten(1)
    if choices % _BLOCK:
        indices = torch.cat([indices, torch.arange(whole * _BLOCK, choices).expand(rows, -1)], 1)
    values, places = _plainly(scores.gather(1, indices), count)
    return values, indices.gather(1, places)


def _plainly(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    values, indices = scores.max(dim=1, keepdim=True) if count == 1 else scores.topk(count, dim=1)
    return values, indices
