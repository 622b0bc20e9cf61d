"""A GRU or LSTM over one batch, in one call or in several."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from runner.nn._linear import has_hooks, linear
from runner.nn._recurrent import run_layer
from runner.nn._reused import ReusedLinear
from runner.nn._tanh import tanh

_Map = Callable[[Tensor], Tensor]


class Recurrence:
    """Runs a layer from `recurrent_cell` for one pass over `rows` rows and `steps` positions.

    Torch's layer serves for several positions at once, and on a GPU. On a CPU it would prepare its
    weights and make their gradient again for each single position, so there the equations serve.
    """

    def __init__(self, layer: nn.RNNBase, rows: int, steps: int) -> None:
        self._layer, self._rows, self._steps = layer, rows, steps
        self._maps: dict[str, _Map] = {}

    def __call__(
        self, inputs: Tensor, hidden: Tensor, cell: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Read the next positions [rows, time, width]; give their outputs and the new states.

        The states are [rows, size], and keep their type. A GRU's `cell` is None.
        """
        is_cpu_step = inputs.shape[1] == 1 and inputs.is_cpu
        if not is_cpu_step or has_hooks(self._layer) or torch.compiler.is_compiling():
            return _by_torch(self._layer, inputs, hidden, cell)
        from_input, from_state = self._map("ih")(inputs.squeeze(1)), self._map("hh")(hidden)
        if cell is None:
            hidden = _gru(from_input.to(hidden.dtype), from_state.to(hidden.dtype), hidden)
        else:
            hidden, cell = _lstm((from_input + from_state).to(cell.dtype), cell)
        return hidden[:, None], hidden, cell

    def _map(self, name: str) -> _Map:
        if name not in self._maps:
            weight, bias = (getattr(self._layer, f"{x}_{name}_l0") for x in ("weight", "bias"))
            if torch.is_grad_enabled():
                self._maps[name] = ReusedLinear(weight, bias, self._rows, self._steps)
            else:
                self._maps[name] = partial(linear, weight=weight, bias=bias)
        return self._maps[name]


def _lstm(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    write, keep, candidate, show = gates.chunk(4, dim=1)
    cell = torch.addcmul(keep.sigmoid() * cell, write.sigmoid(), tanh(candidate))
    return show.sigmoid() * tanh(cell), cell


def _gru(from_input: Tensor, from_state: Tensor, hidden: Tensor) -> Tensor:
    sizes = [2 * hidden.shape[1], hidden.shape[1]]
    (gates, new), (state_gates, old) = from_input.split(sizes, 1), from_state.split(sizes, 1)
    reset, keep = (gates + state_gates).sigmoid_().chunk(2, dim=1)
    return torch.lerp(tanh(torch.addcmul(new, reset, old)), hidden, keep)


def _by_torch(
    layer: nn.RNNBase, inputs: Tensor, hidden: Tensor, cell: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    inputs, first = inputs.to(hidden.dtype), hidden[None].contiguous()
    if cell is None:
        outputs, last = run_layer(layer, inputs, first)
        return outputs, last[0].to(hidden.dtype), None
    outputs, (last, last_cell) = run_layer(layer, inputs, (first, cell[None].contiguous()))
    return outputs, last[0].to(hidden.dtype), last_cell[0].to(hidden.dtype)
