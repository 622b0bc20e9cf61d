"""What trainers and runners ask of a decoder, and the values that a decoder exposes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.errors import Setting, SettingError, did_you_mean
from runner.graph import Fetch, Part
from runner.vocabulary import Vocabulary


class BaseDecoder(Part):
    """A part that can be trained.

    Args:
        edges: Its inputs, whose values `forward` gets under the same keywords.

    Attributes:
        cost: A fetch of the `Loss` that training minimises.
    """

    kind_description = "a decoder"
    cost: Fetch


class TextDecoder(BaseDecoder):
    """A decoder whose outputs are tokens of a vocabulary.

    Attributes:
        vocabulary: The tokens.
        decoded: Gives the ids [batch, time] of the output, with padding.
        train_loss: Gives the `Loss` of the reference, without smoothing.
        runtime_loss: The same when the decoder reads its own output; may be `train_loss`.
        xents: Gives the cross-entropy [batch, time] of each reference token, and their mask.
        allows_empty: Whether a beam may answer an input with no token. Training turns it off if
            no training target is empty, and it is stored with the weights.
    """

    kind_description = "a decoder that outputs tokens"
    vocabulary: Vocabulary
    decoded: Fetch
    train_loss: Fetch
    runtime_loss: Fetch
    xents: Fetch | None = None
    allows_empty: bool = True


@dataclass(frozen=True)
class Trace:
    """One pass of an autoregressive decoder.

    Attributes:
        tokens: [batch, time], the tokens that it predicts.
        pad_id: The id that pads them.
        hidden: [batch, time, size], what the output layer reads to predict each token.
        exposed: Named values [batch, time, ...].
        positions: For a value whose last axis is an encoder's positions, their mask.
    """

    tokens: Tensor
    pad_id: int
    hidden: Tensor
    exposed: Mapping[str, Tensor] = field(default_factory=dict)
    positions: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def mask(self) -> Tensor:
        return self.tokens != self.pad_id


class Exposed(NamedTuple):
    """A value [batch, time, ...] that a part exposes by name, with its masks.

    `mask` covers the time axis. `positions` covers the last axis, if that is an encoder's time.
    """

    values: Tensor
    mask: Tensor
    positions: Tensor | None = None

    @classmethod
    def find(cls, value: Any, name: str, setting: Setting, others: Sequence[str] = ()) -> "Exposed":
        """What a part's value or a `Trace` exposes as `name`.

        An unknown name is an error at `setting`. Its hint lists the exposed names and `others`.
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
        """`values` with zeros at the padding. Unlike a product with the mask, this stops NaNs."""
        return torch.where(self.real(), values, 0)
