"""Messages that the environment switches on by label. It is read once, on import."""

import os
import sys
from collections.abc import Mapping
from fnmatch import fnmatchcase

from torch import Tensor

from runner.config.display import printable


def _switches(environment: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """The patterns of the labels that are on, and of those that are off even so."""

    def words(variable: str) -> list[str]:
        return environment.get(variable, "").replace(",", " ").split()

    def patterns(labels: list[str]) -> list[str]:
        return ["*" if label == "all" else label for label in labels if label != "none"]

    ours = words("RUNNER_DEBUG")
    on = [word for word in ours if word[0] != "-"] + words("NEURALMONKEY_DEBUG_ENABLE")
    off = [word[1:] for word in ours if word[0] == "-"] + words("NEURALMONKEY_DEBUG_DISABLE")
    return patterns(on), patterns(off)


_ON, _OFF = _switches(os.environ)


def debug_enabled(label: str = "general") -> bool:
    """Whether `RUNNER_DEBUG`, a list such as "gates,attention*" or "all,-shapes", has `label`."""
    return (
        bool(_ON)
        and any(fnmatchcase(label, pattern) for pattern in _ON)
        and not any(fnmatchcase(label, pattern) for pattern in _OFF)
    )


def debug(message: str, *, label: str = "general", **values: object) -> None:
    """If `label` is on, print `message` and the `values`, which are formatted only then."""
    if debug_enabled(label):
        _show(label, " ".join([message, *(f"{name}={each}" for name, each in values.items())]))


def print_tensor(tensor: Tensor, message: str = "tensor", *, label: str = "general") -> Tensor:
    """Return `tensor`. If `label` is on, print its type, shape, range and values first."""
    if debug_enabled(label):
        _show(label, f"{message}: {_summary(tensor.detach())}\n{tensor.detach()}")
    return tensor


def _summary(tensor: Tensor) -> str:
    facts = [f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"]
    numbers = tensor.to_dense().cpu()
    numbers = (numbers.abs() if numbers.is_complex() else numbers).double()
    finite = numbers[numbers.isfinite()]
    if len(finite):
        facts.append(f"min {finite.min():.4g}, mean {finite.mean():.4g}, max {finite.max():.4g}")
    if len(finite) < numbers.numel():
        facts.append(f"{numbers.numel() - len(finite)} not finite")
    return ", ".join(facts)


def _show(label: str, text: str) -> None:
    lines = map(printable, f"debug[{label}]: {text}".split("\n"))
    print("\n  ".join(lines), file=sys.stderr, flush=True)
