"""Shapes that are stated, with names."""

from torch import Tensor


def specify_shape(tensor: Tensor, shape: str, /, **sizes: int) -> Tensor:
    """Return `tensor`, or raise a `ValueError` if it has another shape. The graph adds the part.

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
    if fault := _fault(tensor.shape, names, sizes):
        stated = ", ".join(f"{name}={sizes[name]}" if name in sizes else name for name in names)
        raise ValueError(f"expected shape [{stated}], found {list(tensor.shape)}: {fault}")
    return tensor


def _fault(found: tuple[int, ...], names: list[str], sizes: dict[str, int]) -> str | None:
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
