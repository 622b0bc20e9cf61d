"""Torch's fused recurrent layers, on padded batches."""

from types import MethodType
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from runner.nn._tensors import compute_dtype, lengths_of, map_tensors

Cell = Literal["GRU", "LSTM", "NematusGRU"]
Direction = Literal["bidirectional", "forward", "backward"]


def recurrent_cell(cell: Cell, input_size: int, size: int) -> nn.GRU | nn.LSTM:
    """One batch-first layer, with orthogonal recurrent weights. Both GRUs are torch's."""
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
        # Torch asks whether oneDNN has a kernel for the input's type, not for autocast's.
        inputs = inputs.to(compute_dtype(values))
    return layer(inputs, *state)


def guard_recurrent_layers(model: nn.Module) -> None:
    """Keep cuDNN from float16 in the layers that a user's module calls without `run_layer`."""
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            vars(layer)["forward"] = MethodType(_guarded_forward, layer)


def _guarded_forward(layer: nn.RNNBase, *arguments: Any, **options: Any) -> Any:
    forward = type(layer).forward
    if not torch.is_autocast_enabled("cuda") or torch.get_autocast_dtype("cuda") != torch.bfloat16:
        return forward(layer, *arguments, **options)
    arguments, options = map_tensors(_widened, (arguments, options))
    with torch.autocast("cuda", enabled=False):
        return forward(layer, *arguments, **options)


def _widened(tensor: Tensor) -> Tensor:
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
            finals.append(_at(states[-1], last))
        if self.back is not None:
            mirrored = torch.where(positions < lengths, last - positions, positions)
            states.append(_at(run_layer(self.back, _at(inputs, mirrored))[0], mirrored))
            finals.append(states[-1][:, :1])
        return torch.cat(states, 2) * mask[..., None], torch.cat(finals, 2)[:, 0] * (lengths > 0)


def _at(states: Tensor, positions: Tensor) -> Tensor:
    """Whole rows are copied, where `gather` would look up each element."""
    rows, steps, _ = states.shape
    places = positions + steps * torch.arange(rows, device=states.device)[:, None]
    return states.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, positions.shape)
