"""Looking inside a model: `record` logs numbers during training, and `debug` prints messages."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from runner.config.diagnostics import printable

__all__ = ["debug", "debug_enabled", "is_recording", "print_tensor", "record"]


def record(name: str, value: Tensor | float, mask: Tensor | None = None) -> None:
    """Log the mean of all that is written to `name` until the next log line of training.

    Outside a training step it does nothing. Within one, a repeated name becomes `name[1]`.

    Args:
        name: The channel's name in `metrics.jsonl` and TensorBoard.
        value: A number, or a tensor of which each element counts once.
        mask: Which elements count. It covers the first axes of `value`.
    """
    recorder = _RECORDER.get()
    if recorder is None or recorder.muted:
        return
    if not isinstance(name, str) or not name:
        raise TypeError("a channel's name comes first, and is a non-empty string")
    values = torch.as_tensor(value).detach().float()
    if mask is None:
        recorder.add(name, values.sum(), values.numel())
        return
    if mask.shape != values.shape[: mask.dim()]:
        raise ValueError(
            f"the mask of channel '{name}' has shape {list(mask.shape)}, which is not how the "
            f"value's shape {list(values.shape)} begins"
        )
    counted = mask.bool()[(..., *[None] * (values.dim() - mask.dim()))].expand_as(values)
    recorder.add(name, values.where(counted, 0.0).sum(), counted.sum())


def is_recording() -> bool:
    """Whether `record` would keep a value now. Ask before computing a costly one."""
    recorder = _RECORDER.get()
    return recorder is not None and not recorder.muted


# One value written to a channel: the channel's name, a sum, and how many numbers the sum has. The
# tensors may still be on a GPU.
ChannelValue = tuple[str, Tensor, Tensor | int]


class Recorder:
    """Collects what `record` is given during one training step.

    A name that is written again within a forward pass, or by a later trainer, gets a number, as in
    `name[1]`. The names in `taken` are treated as already written.
    """

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.muted = False
        self._entries: list[ChannelValue] = []
        # How often each name was written: by earlier trainers, at most in any finished pass of this
        # trainer, and in the current pass.
        self._earlier = Counter(taken)
        self._most: Counter[str] = Counter()
        self._now: Counter[str] = Counter()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Collect what is written during one trainer's turn."""
        token = _RECORDER.set(self)
        try:
            yield
        finally:
            _RECORDER.reset(token)
            self._earlier += self._most | self._now
            self._most, self._now = Counter(), Counter()

    def restart_numbering(self) -> None:
        self._most, self._now = self._most | self._now, Counter()

    def add(self, name: str, total: Tensor, count: Tensor | int) -> None:
        repeats = self._earlier[name] + self._now[name]
        self._now[name] += 1
        self._entries.append((f"{name}[{repeats}]" if repeats else name, total, count))

    def entries(self) -> list[ChannelValue]:
        return self._entries


# This is a ContextVar because `record` may be called from anywhere in a user's model, where no
# argument of ours reaches.
_RECORDER: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


@contextmanager
def not_recording() -> Iterator[None]:
    token = _RECORDER.set(None)
    try:
        yield
    finally:
        _RECORDER.reset(token)


def begin_pass(training: bool) -> None:
    """Tell the recorder that a forward pass begins.

    Each batch of an accumulated update writes to the same channels, so the numbering of repeated
    names starts again. A pass in evaluation mode records nothing.
    """
    if not torch.compiler.is_compiling() and (recorder := _RECORDER.get()) is not None:
        recorder.restart_numbering()
        recorder.muted = not training


def _switches(environment: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Read from the environment the patterns of debug labels to show, and of those to hide."""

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
