"""Small functions of tensors: masks, shapes, batched indexing and discrete choices."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Copy nested lists, tuples, dicts and dataclasses, applying `function` to each tensor.

    Anything else is kept as it is. Torch's pytree is not used because it silently skips dataclasses
    that are not registered with it, and makes a step of a beam search up to 7% slower.
    """
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, list | tuple):
        items = [map_tensors(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    # transformers' outputs are dataclasses as well as dicts, and must keep their attributes.
    if isinstance(tree, dict) and not dataclasses.is_dataclass(tree):
        return {key: map_tensors(function, value) for key, value in tree.items()}
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        values = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
        return dataclasses.replace(tree, **map_tensors(function, values))
    return tree


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which a matrix product of `tensor` is computed: autocast's, or else its own."""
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


def specify_shape(tensor: Tensor, shape: str, /, **sizes: int) -> Tensor:
    """Return `tensor` if it has this shape, and otherwise raise a `ValueError`.

    Args:
        tensor: Any tensor.
        shape: Its dimensions, as in "batch time 3". Those of one name must be equal; `_` is any
            one dimension, and `...` is any number of them.
        **sizes: The sizes of some of the names.
    """
    names = shape.replace(",", " ").split()
    if names.count("...") > 1:
        raise ValueError(f"'{shape}' has more than one '...'")
    for name in names:
        if not (name == "..." or name.isdecimal() or name.isidentifier()):
            raise ValueError(f"'{name}' in '{shape}' is neither a name nor a size")
    for name in sizes:
        if name not in names:
            raise ValueError(f"'{shape}' has no dimension '{name}'")
    if mismatch := _shape_mismatch(tensor.shape, names, sizes):
        stated = ", ".join(f"{name}={sizes[name]}" if name in sizes else name for name in names)
        raise ValueError(f"expected shape [{stated}], found {list(tensor.shape)}: {mismatch}")
    return tensor


def _shape_mismatch(found: tuple[int, ...], names: list[str], sizes: dict[str, int]) -> str | None:
    if "..." in names:
        at = names.index("...")
        names = names[:at] + ["_"] * (len(found) - len(names) + 1) + names[at + 1 :]
    if len(names) != len(found):
        return f"it has too {'few' if len(found) < len(names) else 'many'} dimensions"
    known = dict(sizes)
    for axis, (name, size) in enumerate(zip(names, found, strict=True)):
        wanted = int(name) if name.isdecimal() else known.setdefault(name, size)
        if name != "_" and size != wanted:
            return f"{f'dimension {axis}' if name.isdecimal() else name} is {size}, not {wanted}"
    return None


def broadcast_index(values: Tensor, indices: Tensor, dim: int = 1) -> Tensor:
    """Index axis `dim` of `values` separately for each position of the axes before it.

    Those axes are shared with `indices`, and broadcast. The rest of `indices` takes the place of
    `dim`: values [batch, time, size] and indices [batch, n] give [batch, n, size].
    """
    dim = _axis(dim, values)
    if indices.dim() < dim or indices.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"indices along axis {dim} must be int32 or int64 with at least {dim} dimensions, "
            f"not {indices.dtype} of shape {list(indices.shape)}"
        )
    shared = [
        torch.arange(size, device=values.device).view(size, *[1] * (indices.dim() - axis - 1))
        for axis, size in enumerate(values.shape[:dim])
    ]
    return values[(*shared, indices)]


def batched_tensordot(
    a: Tensor, b: Tensor, dims: int | tuple[Sequence[int], Sequence[int]] = 2
) -> Tensor:
    """`torch.tensordot` of `a[i]` and `b[i]`, for each `i`.

    `dims` is how many of the last axes of `a` meet the first of `b` after the batch, or the axes
    of each that meet. They are numbered in the whole tensors, so the batch is 0.
    """
    if isinstance(dims, int):
        if not 0 <= dims < min(a.dim(), b.dim()):
            raise ValueError(f"cannot sum over {dims} axes of {list(a.shape)} and {list(b.shape)}")
        dims = range(a.dim() - dims, a.dim()), range(1, dims + 1)
    left, right = [_axis(each, a) for each in dims[0]], [_axis(each, b) for each in dims[1]]
    if 0 in left + right:
        raise ValueError("axis 0 is the batch, and cannot be summed over")
    if a.is_floating_point() and b.is_floating_point():  # Autocast overlooks `tensordot`.
        a, b = a.to(compute_dtype(a)), b.to(compute_dtype(b))
    within = [axis - 1 for axis in left], [axis - 1 for axis in right]
    return torch.vmap(lambda one, other: torch.tensordot(one, other, within))(a, b)


def _axis(dim: int, tensor: Tensor) -> int:
    if not -tensor.dim() <= dim < tensor.dim():
        raise ValueError(f"a tensor of shape {list(tensor.shape)} has no axis {dim}")
    return dim % tensor.dim()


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
    """Return exactly `value`, but send its gradient to `surrogate`, which must be finite."""
    if value.shape != surrogate.shape:
        raise ValueError(
            f"a value of shape {list(value.shape)} needs a surrogate of that shape, "
            f"not {list(surrogate.shape)}"
        )
    return value.detach() + (surrogate - surrogate.detach())
