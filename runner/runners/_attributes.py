"""The tensors of a part that a runner can name, and their examples without padding."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from runner.decoders import AutoregressiveDecoder, Exposed, TextDecoder
from runner.decoders._trace import Trace
from runner.errors import Setting
from runner.graph import Fetch, Grid, Part, States
from runner.search import Decoding
from runner.vocabulary import PAD

_PASSES = ("train", "runtime")
_OF_A_PASS = ("logits", "logprobs", "output_states", "mask")
# Neural Monkey kept these as [time, batch, ...], and old files say so.
TIME_MAJOR = ("decoded", *(f"{each}_{name}" for each in _PASSES for name in _OF_A_PASS))


class Padded(NamedTuple):
    """Values [batch, ...], and for each of the next few axes a mask [batch, length]."""

    values: Tensor
    masks: tuple[Tensor, ...] = ()

    @classmethod
    def of(cls, exposed: Exposed) -> "Padded":
        values, mask, positions = exposed
        return cls(values, (mask,) if positions is None else (mask, positions))

    def examples(self) -> list[np.ndarray]:
        values = self.values.detach().cpu()
        if values.dtype in (torch.bfloat16, torch.float16):
            values = values.float()
        masks = [mask.cpu().numpy() for mask in self.masks]
        return [
            row[np.ix_(*(mask[index] for mask in masks))] if masks else np.array(row)
            for index, row in enumerate(values.numpy())
        ]


def attribute_of(part: Part, name: str, setting: Setting) -> Fetch:
    """A fetch of `Padded`. A name that the part turns out to lack is blamed on `setting`."""
    if isinstance(part, TextDecoder) and name == "decoded":
        return Fetch(lambda ids: Padded(ids, (ids != PAD,)), ids=part.decoded)
    if not isinstance(part, AutoregressiveDecoder):
        others = ["decoded"] if isinstance(part, TextDecoder) else []
        return Fetch(partial(_of_value, name, setting, others), value=part)
    trace = part.train_trace if name.startswith("train_") else part.runtime_trace
    return Fetch(partial(_of_trace, name, setting), decoding=part, trace=trace)


def _of_value(name: str, setting: Setting, others: list[str], value: Any) -> Padded:
    known: dict[str, Padded] = {}
    output = value if isinstance(value, Tensor) else getattr(value, "output", None)
    if isinstance(output, Tensor):
        known["output"] = Padded(output)
    if isinstance(value, States):
        known["temporal_states"] = Padded(value.values, (value.mask,))
        known["temporal_mask"] = Padded(value.mask, (value.mask,))
        known["lengths"] = Padded(value.mask.sum(dim=1))
    if isinstance(value, Grid):
        masks = value.mask.any(dim=2), value.mask.any(dim=1)
        known["spatial_states"] = Padded(value.values, masks)
        known["spatial_mask"] = Padded(value.mask, masks)
    if name in known:
        return known[name]
    return Padded.of(Exposed.find(value, name, setting, [*known, *others]))


def _of_trace(name: str, setting: Setting, decoding: Decoding, trace: Trace) -> Padded:
    prefix, _, rest = name.partition("_")
    if name not in (*TIME_MAJOR, "train_xents"):
        exposed = rest if prefix in _PASSES and name not in trace.exposed else name
        others = [*TIME_MAJOR, "train_xents"]
        return Padded.of(Exposed.find(trace, exposed, setting, others))
    values = trace.mask if rest == "mask" else trace.hidden
    if rest in ("logits", "logprobs", "xents"):
        values = decoding.stepper.logits(values).float()
    if rest in ("logprobs", "xents"):
        values = values.log_softmax(dim=2)
    if rest == "xents":
        values = -values.gather(2, trace.tokens[..., None])[..., 0]
    return Padded(values, (trace.mask,))
