"""A linear map that a loop applies at each of its steps."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from runner.nn._tensors import compute_dtype


class ReusedLinear:
    """For one pass, of at most `steps` calls, each on inputs [rows, size].

    The weight is cast once. Its gradient is one product over all steps, where autograd would
    make one for each step and add them up in the reduced precision.
    """

    def __init__(self, weight: Tensor, bias: Tensor, rows: int, steps: int) -> None:
        self._weight = weight.detach().to(compute_dtype(weight))
        self._inputs: list[Tensor] = []
        self._biases = _Biases.apply(weight, bias.to(self._weight.dtype), rows, steps, self._inputs)

    def __call__(self, inputs: Tensor) -> Tensor:
        bias, inputs = self._biases[len(self._inputs)], inputs.to(self._weight.dtype)
        self._inputs.append(inputs.detach())
        return _Step.apply(inputs, self._weight, bias)


class _Biases(torch.autograd.Function):
    """A bias [rows, outputs] for each step. Their gradients are those of the steps' results."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, bias: Tensor, rows: int, steps: int, inputs: list[Tensor]
    ) -> tuple[Tensor, ...]:
        ctx.inputs = inputs
        return tuple(bias.expand(rows, -1) for _ in range(steps))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        outer = torch.cat(gradients[: len(ctx.inputs)])
        to_weight = outer.T @ torch.cat(ctx.inputs) if ctx.needs_input_grad[0] else None
        return to_weight, outer.sum(dim=0), None, None, None


class _Step(torch.autograd.Function):
    """As `addmm`, but a second derivative, which would miss the weight, is an error."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return torch.addmm(bias, inputs, weight.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor]:
        (weight,) = ctx.saved_tensors
        return gradient @ weight if ctx.needs_input_grad[0] else None, None, gradient
