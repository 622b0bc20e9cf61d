"""Padded batches as plain rows, so that no matrix product is spent on padding."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# oneDNN compiles and keeps a kernel for each shape it meets, so row counts are rounded up.
ROW_MULTIPLE = 64


class Packing:
    """Moves between [batch, time, size] and [rows, size] for one mask of [batch, time].

    Use the rows for work that treats each position alone. There may be more rows than real
    positions; `unpack` ignores those, and gives zeros for padding.
    """

    def __init__(self, mask: Tensor, full: bool = False) -> None:
        """`full` promises that there is no padding, which leaves nothing to do."""
        self.mask, self._full = mask, full
        self._moves: tuple[_Move, _Move] | None = None
        # Counting positions would make a GPU wait, and it has less to gain.
        eager_cpu = mask.is_cpu and not torch.compiler.is_compiling()
        if eager_cpu and not full and mask.numel() > ROW_MULTIPLE:
            flat = mask.reshape(-1)
            real = flat.nonzero()[:, 0]
            filler = torch.arange(len(real), max(len(real), 1) + -max(len(real), 1) % ROW_MULTIPLE)
            self._moves = (
                _Move(torch.cat([real, torch.zeros_like(filler)]), filler),
                _Move((flat.cumsum(0) - 1).clamp_(min=0), (~flat).nonzero()[:, 0]),
            )

    def pack(self, padded: Tensor) -> Tensor:
        rows = padded.flatten(0, 1)
        return _gather(rows, *self._moves) if self._moves else rows

    def unpack(self, rows: Tensor) -> Tensor:
        padded = self.spread(rows)
        return padded if self._full or self._moves else padded.masked_fill(~self.mask[..., None], 0)

    def spread(self, rows: Tensor) -> Tensor:
        """As `unpack`, where any finite numbers will do for padding."""
        moved = _gather(rows, *reversed(self._moves)) if self._moves else rows
        return moved.unflatten(0, self.mask.shape)


class _Move(NamedTuple):
    sources: Tensor
    blanks: Tensor

    def __call__(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.sources).index_fill_(0, self.blanks, 0)


def _gather(rows: Tensor, move: _Move, opposite: _Move) -> Tensor:
    # Torch 2.11 compiles `_Gather` to a wrong gradient.
    return move(rows) if torch.compiler.is_compiling() else _Gather.apply(rows, move, opposite)


class _Gather(torch.autograd.Function):
    """No row is used twice, so the gradient is the opposite move and needs no `index_add`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, move: _Move, opposite: _Move) -> Tensor:
        ctx.opposite = opposite
        return move(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.opposite(gradient), None, None
