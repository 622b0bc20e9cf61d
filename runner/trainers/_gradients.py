"""Penalties, norms and clipping of gradients."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def values_of(parameter: Tensor) -> Tensor:
    """The numbers of a gradient, to be changed in place."""
    assert parameter.grad is not None
    if parameter.grad.is_sparse:
        parameter.grad = parameter.grad.coalesce()
        return parameter.grad.values()
    return parameter.grad


def penalise(parameters: Iterable[Tensor], l1_weight: float, l2_weight: float) -> None:
    for parameter in parameters if l1_weight or l2_weight else ():
        if parameter.grad is not None:
            parameter.grad = parameter.grad.to_dense().add_(parameter, alpha=2 * l2_weight)
            if l1_weight:
                parameter.grad.add_(parameter.sign(), alpha=l1_weight)


def norms_of(gradients: Sequence[Tensor]) -> Tensor:
    if gradients[0].is_cpu and all(each.dtype == torch.float32 for each in gradients):
        flat = (each.reshape(-1) for each in gradients)
        return torch.stack([each @ each for each in flat]).sqrt_()  # Torch's norm uses one thread.
    # Torch's private list operators launch one kernel where a loop launches hundreds.
    if hasattr(torch, "_foreach_norm"):
        return torch.stack(torch._foreach_norm(list(gradients)))
    return torch.stack([torch.linalg.vector_norm(each) for each in gradients])


def scale_all(gradients: Sequence[Tensor], factor: Tensor) -> None:
    if hasattr(torch, "_foreach_mul_"):
        torch._foreach_mul_(list(gradients), factor)
    else:
        for gradient in gradients:
            gradient.mul_(factor)


def clip(
    gradients: Sequence[Tensor], norms: Tensor, each: float | None, together: float | None
) -> None:
    """Limit the norm of each gradient, and then that of all together."""
    if each is not None:
        scales = (each / norms).clamp(max=1)
        norms = norms * scales
        for gradient, scale in zip(gradients, scales, strict=True):
            gradient.mul_(scale)
    if together is not None:
        scale_all(gradients, (together / norms.norm()).clamp(max=1))
