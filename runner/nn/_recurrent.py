"""GRUs and LSTMs on padded batches, in one call or a step at a time."""

from functools import partial
from types import MethodType
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from runner.nn._cpu import Product, ReusedLinear, gru_step, lstm_step
from runner.nn._layers import has_hooks, linear
from runner.nn._tensors import compute_dtype, lengths_of, map_tensors

Cell = Literal["GRU", "LSTM", "NematusGRU"]
Direction = Literal["bidirectional", "forward", "backward"]


def recurrent_cell(cell: Cell, input_size: int, size: int) -> nn.GRU | nn.LSTM:
    """Make one batch-first torch layer, with orthogonal recurrent weights.

    "GRU" and "NematusGRU" both give `torch.nn.GRU`.
    """
    layer = (nn.LSTM if cell == "LSTM" else nn.GRU)(input_size, size, batch_first=True)
    weights = {name: weight.detach() for name, weight in layer.named_parameters()}
    for gate in weights["weight_ih_l0"].split(size):
        nn.init.xavier_uniform_(gate)
    for gate in weights["weight_hh_l0"].split(size):
        nn.init.orthogonal_(gate)
    weights["bias_ih_l0"].zero_()
    weights["bias_hh_l0"].zero_()
    if cell == "LSTM":
        weights["bias_ih_l0"][size : 2 * size] = 1.0  # The forget gate starts open.
    return layer


def run_layer(layer: nn.RNNBase, inputs: Tensor | PackedSequence, *state: Any) -> Any:
    """Call torch's layer in a way that is safe under autocast."""
    values = inputs.data if isinstance(inputs, PackedSequence) else inputs
    if values.is_cuda and compute_dtype(values) == torch.bfloat16:
        # Autocast would give cuDNN float16, where unscaled gradients vanish.
        with torch.autocast("cuda", enabled=False):
            return layer(inputs.float(), *map_tensors(Tensor.float, state))
    if values.is_cpu and isinstance(layer, nn.LSTM):
        # Cast first: torch chooses oneDNN's kernel by the input's type, and fails if autocast then
        # picks a type that has no kernel.
        inputs = inputs.to(compute_dtype(values))
    return layer(inputs, *state)


def guard_recurrent_layers(model: nn.Module) -> None:
    """Make the model's recurrent layers run in float32 under bfloat16 autocast on a GPU.

    `run_layer` does the same, but a user's module calls its layers directly.
    """
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            vars(layer)["forward"] = MethodType(_guarded_forward, layer)


def _guarded_forward(layer: nn.RNNBase, *arguments: Any, **options: Any) -> Any:
    forward = type(layer).forward
    if not torch.is_autocast_enabled("cuda") or torch.get_autocast_dtype("cuda") != torch.bfloat16:
        return forward(layer, *arguments, **options)
    arguments, options = map_tensors(_as_float32, (arguments, options))
    with torch.autocast("cuda", enabled=False):
        return forward(layer, *arguments, **options)


def _as_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


class RecurrentLayer(nn.Module):
    """A GRU or LSTM in one or both directions. `size` is the width of its states."""

    def __init__(
        self, input_size: int, size: int, direction: Direction = "bidirectional", cell: Cell = "GRU"
    ) -> None:
        super().__init__()
        self.ahead = None if direction == "backward" else recurrent_cell(cell, input_size, size)
        self.back = None if direction == "forward" else recurrent_cell(cell, input_size, size)
        self.size = size * 2 if direction == "bidirectional" else size

    def forward(self, inputs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """States [batch, time, size], zero at padding, and the final ones [batch, size]."""
        # Reversing each row within its length avoids packed sequences, which are slow on a CPU
        # and make a GPU wait.
        lengths = lengths_of(mask)[:, None]
        positions = torch.arange(mask.shape[1], device=mask.device)
        last = (lengths - 1).clamp(min=0)
        states, finals = [], []
        if self.ahead is not None:
            states.append(run_layer(self.ahead, inputs)[0])
            finals.append(_at_positions(states[-1], last))
        if self.back is not None:
            mirrored = torch.where(positions < lengths, last - positions, positions)
            states.append(
                _at_positions(run_layer(self.back, _at_positions(inputs, mirrored))[0], mirrored)
            )
            finals.append(states[-1][:, :1])
        return torch.cat(states, 2) * mask[..., None], torch.cat(finals, 2)[:, 0] * (lengths > 0)


def _at_positions(states: Tensor, positions: Tensor) -> Tensor:
    """Pick `positions` [batch, n] from `states` [batch, time, size], giving [batch, n, size].

    `index_select` copies whole vectors, where `gather` would look up each number.
    """
    rows, steps, _ = states.shape
    places = positions + steps * torch.arange(rows, device=states.device)[:, None]
    return states.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, positions.shape)


class Recurrence:
    """Runs a layer from `recurrent_cell` through one batch of `rows` rows and `steps` positions.

    It calls torch's layer for several positions at once, and on a GPU. For a single position on a
    CPU it computes the cell's equations itself, because torch's layer would prepare its weights,
    and compute their gradient, again at every position.
    """

    def __init__(self, layer: nn.RNNBase, rows: int, steps: int) -> None:
        self._layer, self._rows, self._steps = layer, rows, steps
        self._products: dict[str, Product] = {}

    def __call__(
        self, inputs: Tensor, hidden: Tensor, cell: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Read the next positions [rows, time, width]; give their outputs and the new states.

        The states are [rows, size], and keep their type. A GRU's `cell` is None.
        """
        is_cpu_step = inputs.shape[1] == 1 and inputs.is_cpu
        if not is_cpu_step or has_hooks(self._layer) or torch.compiler.is_compiling():
            return _call_layer(self._layer, inputs, hidden, cell)
        from_input, from_state = self._product("ih")(inputs.squeeze(1)), self._product("hh")(hidden)
        if cell is None:
            hidden = gru_step(from_input.to(hidden.dtype), from_state.to(hidden.dtype), hidden)
        else:
            hidden, cell = lstm_step((from_input + from_state).to(cell.dtype), cell)
        return hidden[:, None], hidden, cell

    def _product(self, name: str) -> Product:
        """The linear map of the input ("ih") or of the state ("hh"), made on first use."""
        if name not in self._products:
            weight, bias = (getattr(self._layer, f"{x}_{name}_l0") for x in ("weight", "bias"))
            if torch.is_grad_enabled():
                self._products[name] = ReusedLinear(weight, bias, self._rows, self._steps)
            else:
                self._products[name] = partial(linear, weight=weight, bias=bias)
        return self._products[name]


def _call_layer(
    layer: nn.RNNBase, inputs: Tensor, hidden: Tensor, cell: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    inputs, first = inputs.to(hidden.dtype), hidden[None].contiguous()
    if cell is None:
        outputs, last = run_layer(layer, inputs, first)
        return outputs, last[0].to(hidden.dtype), None
    outputs, (last, last_cell) = run_layer(layer, inputs, (first, cell[None].contiguous()))
    return outputs, last[0].to(hidden.dtype), last_cell[0].to(hidden.dtype)
