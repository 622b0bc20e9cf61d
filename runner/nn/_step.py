"""A user's step function as a recurrent layer."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from runner.errors import SettingError
from runner.nn._scan import Scanned, scan

Step = Callable[..., Any]

_EXAMPLE = "a step looks like: def step(input, state): return {'state': ...}"


class StepLayer(nn.Module):
    """Runs `step(input, **states) -> dict` over a sequence.

    The states are the step's further arguments that have no default, and each has width `size`.
    The layer's output is the entry "output", or else the first state.

    Args:
        step: A function, a module, or a class that is made with `(input_size, size)`.
        input_size: The width of the input.
        size: The width of each state and of the output.
        argument: The setting to blame for an unfit step.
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
        """All that the step returns, and "output", from the first `states` on."""
        # No argument of the step can have this name.
        return scan(self._step, {"<input>": inputs}, states, mask=mask, reverse=reverse)

    def _step(self, **arguments: Tensor) -> Mapping[str, Tensor]:
        inputs = arguments.pop("<input>")
        outputs = self.step(inputs, **arguments)
        if not isinstance(outputs, Mapping) or self.state_names[0] not in outputs:
            return outputs  # `scan` says what is wrong.
        if "output" not in outputs:
            return {**outputs, "output": outputs[self.state_names[0]]}
        if (shape := list(outputs["output"].shape)) != [len(inputs), self.size]:
            raise ValueError(f"the step's output is {shape}, not {[len(inputs), self.size]}")
        return outputs


def _state_names(step: Step) -> list[str]:
    try:
        signature = inspect.signature(step.forward if isinstance(step, nn.Module) else step)
    except ValueError:  # A builtin.
        return []
    return [
        each.name
        for each in list(signature.parameters.values())[1:]
        if each.default is each.empty
        and each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    ]
