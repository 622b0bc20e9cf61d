"""Looking up a value that a part exposes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.decoders._trace import Trace
from runner.errors import Setting, SettingError, did_you_mean


class Exposed(NamedTuple):
    """Values [batch, time, ...], the mask of time, and perhaps a mask of their last axis."""

    values: Tensor
    mask: Tensor
    positions: Tensor | None = None

    @classmethod
    def find(cls, value: Any, name: str, setting: Setting, others: Sequence[str] = ()) -> "Exposed":
        """What a part's value or a `Trace` exposes as `name`.

        If there is none, `setting` is blamed, and `others` are offered beside the exposed names.
        """
        exposed = getattr(value, "exposed", {})
        if name not in exposed:
            known = [*others, *exposed]
            raise SettingError(
                f"this part has no value named '{name}'",
                setting,
                hint=did_you_mean(name, known) or f"it has: {', '.join(known) or 'none'}",
            )
        positions = value.positions.get(name) if isinstance(value, Trace) else None
        return cls(exposed[name], value.mask, positions)

    def real(self) -> Tensor:
        """Which of the values are not padding, in a shape that broadcasts to theirs."""
        real = self.mask.reshape(*self.mask.shape, *[1] * (self.values.dim() - 2))
        return real if self.positions is None else real & self.positions[:, None]

    def or_zero(self, values: Tensor) -> Tensor:
        """`values` with zeros at the padding, from where no gradient flows, not even a NaN."""
        return torch.where(self.real(), values, 0)
