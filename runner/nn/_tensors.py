"""Small functions of tensors and of trees of them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """A copy of nested lists, tuples, dicts and dataclasses with `function` applied to tensors."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, list | tuple):
        items = [map_tensors(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, dict):
        return {key: map_tensors(function, value) for key, value in tree.items()}
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        values = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
        return dataclasses.replace(tree, **map_tensors(function, values))
    return tree


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which a matrix product of `tensor` is computed here."""
    device = tensor.device.type
    is_cast = not tensor.is_meta and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else tensor.dtype


def shift_right(sequence: Tensor, first: Tensor | float = 0) -> Tensor:
    """Delay [batch, time, ...] by one position: `first` comes in, and the last one drops out."""
    head = torch.empty_like(sequence[:, :1])
    head[:, 0] = first
    return torch.cat([head, sequence[:, :-1]], dim=1)


def lengths_of(mask: Tensor) -> Tensor:
    """For each row of [batch, time], the position after its last True."""
    return (mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)).amax(dim=1)


def masked_softmax(energies: Tensor, mask: Tensor) -> Tensor:
    """Softmax over the last axis where `mask` holds. A row with nothing visible is all zeros."""
    lowest = torch.finfo(energies.dtype).min
    return energies.masked_fill(~mask, lowest).softmax(dim=-1) * mask
