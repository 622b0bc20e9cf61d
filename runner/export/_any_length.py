"""Tracing a GRU or LSTM for sequences of any length.

torch unrolls them to find their shapes, and so fixes the length that it traced. Operators of the
same signatures, whose shapes are stated, stand in for them while it traces.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_OPTIONS = "Tensor[] params, bool has_biases, int num_layers, float dropout, bool train, "
_OPTIONS += "bool bidirectional, bool batch_first"


def _shapes(inputs: Tensor, state: Tensor | list[Tensor], *options: Any) -> tuple[Tensor, ...]:
    states, (*_, bidirectional, batch_first) = (
        state if isinstance(state, list) else [state],
        options,
    )
    rows, steps = inputs.shape[:2] if batch_first else inputs.shape[1::-1]
    outputs = inputs.new_empty(steps, rows, states[0].shape[2] * (1 + bidirectional))
    return outputs.transpose(0, 1) if batch_first else outputs, *map(torch.empty_like, states)


def _stand_in(name: str, state: str, results: str) -> Any:
    schema = f"(Tensor input, {state} hx, {_OPTIONS}) -> ({results})"
    torch.library.define(f"runner::{name}", schema)
    torch.library.register_fake(f"runner::{name}", _shapes)
    return getattr(torch.ops.runner, name).default


_GRU = _stand_in("gru", "Tensor", "Tensor, Tensor")
_LSTM = _stand_in("lstm", "Tensor[]", "Tensor, Tensor, Tensor")


class StandIns(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # With packed sequences, the arguments are others.
        if function in (torch.gru, torch.lstm) and isinstance(args[3], bool):
            function = _GRU if function is torch.gru else _LSTM
        return function(*args, **(kwargs or {}))


def put_back(program: torch.export.ExportedProgram) -> None:
    """Leave only torch's own operators in the program."""
    originals = {_GRU: torch.ops.aten.gru.input, _LSTM: torch.ops.aten.lstm.input}
    for node in list(program.graph.nodes):
        if node.op == "call_function" and node.target in originals:
            node.target = originals[node.target]
    program.graph_module.recompile()
