"""A loop over time with named inputs, states and outputs, and a user's step as a layer."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.errors import SettingError

Step = Callable[..., Any]

_EXAMPLE = "a step looks like: def step(input, state): return {'state': ...}"


class LazyTensors(Mapping[str, Tensor]):
    """Named tensors, each made when it is first looked up."""

    def __init__(self, makers: Mapping[str, Callable[[], Tensor]]) -> None:
        self._makers = makers
        self._made: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._made:
            self._made[name] = self._makers[name]()
        return self._made[name]

    def __contains__(self, name: object) -> bool:
        return name in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)


class Scanned(LazyTensors):
    """The outputs of a `scan` by name, each [batch, time, ...] and stacked when first read.

    Attributes:
        final: Each recurrent state after its row's last step.
        mask: [batch, time], the steps that counted; None without `mask` and `until`.
    """

    def __init__(
        self,
        makers: Mapping[str, Callable[[], Tensor]],
        final: dict[str, Tensor],
        mask: Tensor | None,
    ) -> None:
        super().__init__(makers)
        self.final, self.mask = final, mask


def scan(
    step: Callable[..., Mapping[str, Tensor]],
    sequences: Mapping[str, Tensor] | None = None,
    outputs_info: Mapping[str, Tensor | None] | None = None,
    non_sequences: Mapping[str, Any] | None = None,
    *,
    mask: Tensor | None = None,
    reverse: bool = False,
    until: Callable[[Mapping[str, Tensor]], Tensor | bool] | None = None,
    n_steps: int | None = None,
) -> Scanned:
    """Call `step` for each position, with the entries of all three dicts as keywords.

    Args:
        step: Returns a dict of tensors [batch, ...]: each new state, and any other outputs.
        sequences: Tensors [batch, time, ...]; the step gets one position of each.
        outputs_info: The first value of each recurrent state, whose shape and type it keeps.
            An output that is not listed, or has None, is not fed back.
        non_sequences: Passed to every step as they are.
        mask: [batch, time]. Where it is False, states stay as they were and outputs are zero.
        reverse: Start at the last position. Outputs keep the order of the sequences.
        until: Given a step's outputs, says which rows [batch] are finished, or whether all are.
            Their later steps count as masked, and the loop ends when no row is left.
        n_steps: The most steps, if there are no sequences. Outputs are as long as the loop was.
    """
    sequences, outputs_info = sequences or {}, outputs_info or {}
    non_sequences = non_sequences or {}
    states = {name: first for name, first in outputs_info.items() if first is not None}
    names = [*sequences, *states, *non_sequences]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"the step would get two arguments named '{repeated[0]}'")
    length = _length(sequences, mask, n_steps)
    # Slicing at each step would make a full-sized gradient for each. `unbind` makes only one.
    slices = {name: sequence.unbind(1) for name, sequence in sequences.items()}
    steps: list[Mapping[str, Tensor]] = []
    counted: list[Tensor] = []
    unfinished: Tensor | None = None
    for time in reversed(range(length)) if reverse else range(length):
        inputs = {name: each[time] for name, each in slices.items()}
        outputs = step(**inputs, **states, **non_sequences)
        _require_outputs(outputs, outputs_info, steps[0] if steps else None)
        steps.append(outputs)
        active = None if mask is None else mask[:, time].bool()
        if until is not None:
            if unfinished is None:
                some = next(iter(outputs.values()))
                unfinished = torch.ones(len(some), dtype=torch.bool, device=some.device)
            active = unfinished if active is None else active & unfinished
            unfinished = unfinished & ~(active & until(outputs))
        states = {
            name: _next_state(name, old, outputs[name], active) for name, old in states.items()
        }
        if active is not None:
            counted.append(active)
        if unfinished is not None and not unfinished.any():
            break

    stack = partial(_stack, length if n_steps is None else len(steps), reverse)
    real = stack(counted) if counted else None

    def stacked(name: str) -> Tensor:
        values = stack([outputs[name] for outputs in steps])
        return values if real is None else values.masked_fill(~_broadcastable(real, values), 0)

    return Scanned({name: partial(stacked, name) for name in steps[0]}, states, real)


def foreach(
    step: Callable[..., Mapping[str, Tensor]],
    sequences: Mapping[str, Tensor],
    non_sequences: Mapping[str, Any] | None = None,
    *,
    mask: Tensor | None = None,
) -> Scanned:
    """A `scan` without recurrent states."""
    return scan(step, sequences, None, non_sequences, mask=mask)


def _length(sequences: Mapping[str, Tensor], mask: Tensor | None, n_steps: int | None) -> int:
    timed = [*sequences.items(), *([] if mask is None else [("mask", mask)])]
    if bool(timed) == (n_steps is not None):
        raise ValueError("a scan needs either sequences or n_steps, and not both")
    shapes = {tuple(each.shape[:2]) for _, each in timed}
    if len(shapes) > 1 or any(len(shape) < 2 for shape in shapes):
        found = ", ".join(f"'{name}' is {list(each.shape)}" for name, each in timed)
        raise ValueError(f"sequences must begin with the same [batch, time], but {found}")
    length = shapes.pop()[1] if n_steps is None else n_steps
    if length < 1:
        raise ValueError("a scan needs at least one step")
    return length


def _require_outputs(
    outputs: Any, declared: Mapping[str, Any], first: Mapping[str, Tensor] | None
) -> None:
    if not isinstance(outputs, Mapping):
        raise TypeError(f"a step must return a dict of tensors, not {type(outputs).__name__}")
    if first is None:
        for name in (*declared, *outputs):
            if not isinstance(outputs.get(name), Tensor):
                raise ValueError(f"the step returned no tensor for '{name}'")
    elif outputs.keys() != first.keys():
        raise ValueError(f"the step returned {list(first)} at first, and then {list(outputs)}")


def _next_state(name: str, old: Tensor, new: Tensor, active: Tensor | None) -> Tensor:
    if new.shape != old.shape:
        raise ValueError(
            f"the step changed the shape of state '{name}' from {list(old.shape)} "
            f"to {list(new.shape)}"
        )
    if new.is_floating_point() and not old.is_floating_point():
        raise ValueError(f"state '{name}' begins as {old.dtype}, so it cannot hold {new.dtype}")
    new = new.to(old.dtype)
    return new if active is None else torch.where(_broadcastable(active, new), new, old)


def _stack(length: int, reverse: bool, steps: list[Tensor]) -> Tensor:
    if len(steps) < length:
        steps = steps + [torch.zeros_like(steps[0])] * (length - len(steps))
    return torch.stack(steps[::-1] if reverse else steps, dim=1)


def _broadcastable(mask: Tensor, like: Tensor) -> Tensor:
    """The mask with trailing axes of size 1, so that it broadcasts against `like`."""
    return mask.reshape(*mask.shape, *[1] * (like.dim() - mask.dim()))


class StepLayer(nn.Module):
    """Runs `step(input, **states) -> dict` over a sequence.

    The states are the step's further arguments that have no default, and each has width `size`.
    The layer's output is the entry "output", or else the first state.

    Args:
        step: A function, a module, or a class that is made with `(input_size, size)`.
        input_size: The width of the input.
        size: The width of each state and of the output.
        argument: The setting that an error names if the step cannot be used.
    """

    def __init__(self, step: Step, input_size: int, size: int, argument: str = "step") -> None:
        super().__init__()
        if isinstance(step, type):
            try:
                inspect.signature(step).bind(input_size, size)
            except TypeError as error:
                raise SettingError(
                    f"{step.__name__} cannot be made from (input_size, size): {error}",
                    argument,
                    hint="give it a section of its own, with its arguments",
                ) from None
            step = step(input_size, size)
        self.step, self.size = step, size
        self.state_names = _state_names(step)
        if not self.state_names:
            message = "this step takes no state: an argument after its input, without a default"
            raise SettingError(message, argument, hint=_EXAMPLE)

    def forward(
        self,
        inputs: Tensor,
        states: Mapping[str, Tensor],
        mask: Tensor | None = None,
        reverse: bool = False,
    ) -> Scanned:
        """Scan `inputs`, starting from `states`. The result always has the entry "output"."""
        # "<input>" is no identifier, so it cannot clash with the name of a state.
        return scan(self._step, {"<input>": inputs}, states, mask=mask, reverse=reverse)

    def _step(self, **arguments: Tensor) -> Mapping[str, Tensor]:
        inputs = arguments.pop("<input>")
        outputs = self.step(inputs, **arguments)
        if not isinstance(outputs, Mapping) or self.state_names[0] not in outputs:
            return outputs  # `scan` will report the mistake.
        if "output" not in outputs:
            return {**outputs, "output": outputs[self.state_names[0]]}
        if (shape := list(outputs["output"].shape)) != [len(inputs), self.size]:
            raise ValueError(f"the step's output is {shape}, not {[len(inputs), self.size]}")
        return outputs


def _state_names(step: Step) -> list[str]:
    try:
        signature = inspect.signature(step.forward if isinstance(step, nn.Module) else step)
    except ValueError:  # Some builtins have no signature.
        return []
    return [
        each.name
        for each in list(signature.parameters.values())[1:]
        if each.default is each.empty
        and each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    ]
