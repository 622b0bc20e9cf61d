"""Runners that give a model's tensors as arrays."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from runner.arguments import Count
from runner.attention import BaseAttention
from runner.decoders import AutoregressiveDecoder, Decoder, Exposed, TextDecoder, Trace
from runner.errors import Setting, SettingError
from runner.graph import Fetch, Grid, Part, States
from runner.runners._base import Runner
from runner.search import Decoding

_PASSES = ("train", "runtime")
_PASS_VALUES = ("logits", "logprobs", "output_states", "mask")
# Neural Monkey kept these as [time, batch, ...], so its files give them a batch axis of 1.
TIME_MAJOR = ("decoded", *(f"{each}_{name}" for each in _PASSES for name in _PASS_VALUES))


class Padded(NamedTuple):
    """Padded values [batch, ...], with a mask [batch, length] for each padded axis after that."""

    values: Tensor
    masks: tuple[Tensor, ...] = ()

    @classmethod
    def of(cls, exposed: Exposed) -> "Padded":
        values, mask, positions = exposed
        return cls(values, (mask,) if positions is None else (mask, positions))

    def examples(self) -> list[np.ndarray]:
        """An array for each example, without its padding."""
        values = self.values.detach().cpu()
        if values.dtype in (torch.bfloat16, torch.float16):
            values = values.float()
        masks = [mask.cpu().numpy() for mask in self.masks]
        return [
            row[np.ix_(*(mask[index] for mask in masks))] if masks else np.array(row)
            for index, row in enumerate(values.numpy())
        ]


class TensorRunner(Runner):
    """For each example a dict of arrays without padding, with keys like `encoder.output`.

    Args:
        output_series: The name of the series that it makes.
        modelparts: The part of each tensor.
        tensors: The name of each: an attribute, or a value that its part exposes.
        batch_dims: May be left out. Old files give 0, or 1 for a decoder's time-major tensors.
        tensors_by_name: Must be empty: there are no TensorFlow names.
        batch_dims_by_name: Must be empty too.
        select_session: Which model of an ensemble, from 0. Otherwise an ensemble's arrays have
            a first axis for its models.
        single_tensor: Give the only array itself, without a dict.
    """

    def __init__(
        self,
        output_series: str,
        modelparts: list[Part],
        tensors: list[str],
        batch_dims: list[Count] | None = None,
        tensors_by_name: list[str] | None = None,
        batch_dims_by_name: list[Count] | None = None,
        select_session: Count | None = None,
        single_tensor: bool = False,
    ) -> None:
        if tensors_by_name or batch_dims_by_name:
            raise SettingError(
                "there is no TensorFlow graph in which to look up a tensor",
                "tensors_by_name" if tensors_by_name else "batch_dims_by_name",
                hint="name a part in modelparts, and its attribute or exposed value in tensors",
            )
        _require_parallel(modelparts, tensors, batch_dims)
        if single_tensor and len(tensors) > 1:
            raise SettingError(f"this needs one tensor, not {len(tensors)}", "single_tensor")
        self.modelparts, self.tensors = modelparts, tensors
        self.select_session, self.single_tensor = select_session, single_tensor
        fetches = [
            attribute_of(part, name, self._setting(index))
            for index, (part, name) in enumerate(zip(modelparts, tensors, strict=True))
        ]
        fetch = Fetch.across_models(self._select, models=fetches)
        super().__init__(output_series, modelparts[0], fetch)

    def outputs(self, value: list[list[Padded]]) -> list[Any]:
        columns = [_examples(models) for models in zip(*value, strict=True)]
        if self.single_tensor:
            return columns[0]
        named = zip(self.modelparts, self.tensors, strict=True)
        keys = [f"{part.name}.{name}" for part, name in named]
        return [dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)]

    def _setting(self, index: int) -> Setting:
        return Setting(self, "tensors", (index,))

    def _select(self, models: list[list[Padded]]) -> list[list[Padded]]:
        if self.select_session is None:
            return models
        if self.select_session >= len(models):
            raise SettingError(
                f"there is no model {self.select_session} among the {len(models)} being run",
                Setting(self, "select_session"),
                hint="the models of an ensemble count from 0",
            )
        return [models[self.select_session]]


class RepresentationRunner(TensorRunner):
    """One array for each example, without padding.

    Args:
        output_series: The name of the series that it makes.
        encoder: Any part.
        attribute: One of its attributes, or a value that it exposes.
        select_session: Which model of an ensemble, from 0; otherwise all, on a first axis.
    """

    def __init__(
        self,
        output_series: str,
        encoder: Part,
        attribute: str = "output",
        select_session: Count | None = None,
    ) -> None:
        super().__init__(
            output_series, [encoder], [attribute], select_session=select_session, single_tensor=True
        )

    def _setting(self, index: int) -> Setting:
        return Setting(self, "attribute")


class WordAlignmentRunner(Runner):
    """An attention's weights [source, target] for the greedy output, `</s>` included.

    An ensemble gives the mean of its models' weights.

    Args:
        output_series: The name of the series that it makes.
        attention: One of the decoder's, or one that a hierarchical attention of it combines.
        decoder: What writes the output.
    """

    def __init__(self, output_series: str, attention: BaseAttention, decoder: Decoder) -> None:
        if attention not in decoder.weight_names():
            raise SettingError(
                f"'{decoder.name}' does not use '{attention.name}'",
                "attention",
                related=[Setting(decoder, "attentions", remark="its attentions are listed here")],
            )
        fetch = Fetch.across_models(self._weights, traces=decoder.runtime_trace)
        super().__init__(output_series, decoder, fetch)
        self.attention, self._names = attention, decoder.weight_names

    def outputs(self, value: Padded) -> list[np.ndarray]:
        return [each.T for each in value.examples()]

    def _weights(self, traces: list[Trace]) -> Padded:
        name = self._names()[self.attention]
        found = [Exposed.find(each, name, Setting(self, "attention")) for each in traces]
        mean = sum(each.values.float() for each in found) / len(found)
        return Padded.of(found[0]._replace(values=mean))  # type: ignore[arg-type]


def attribute_of(part: Part, name: str, setting: Setting) -> Fetch:
    """A fetch of the part's value `name`, as `Padded`. An unknown name is an error at `setting`."""
    if isinstance(part, TextDecoder) and name == "decoded":
        return Fetch(
            lambda ids: Padded(ids, (ids != part.vocabulary.special.pad,)), ids=part.decoded
        )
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


def _examples(models: tuple[Padded, ...]) -> list[np.ndarray]:
    if len(models) == 1:
        return models[0].examples()
    return [np.stack(each) for each in zip(*(model.examples() for model in models), strict=True)]


def _require_parallel(parts: list[Part], names: list[str], axes: list[int] | None) -> None:
    if not names:
        raise SettingError("this must name at least one tensor", "tensors")
    for argument, items in ("modelparts", parts), ("batch_dims", axes):
        if items is not None and len(items) != len(names):
            raise SettingError(
                f"{len(names)} tensors need as many {argument}, not {len(items)}",
                argument,
                related=[Setting(None, "tensors", remark="the tensors are listed here")],
            )
    for index, (part, name, axis) in enumerate(zip(parts, names, axes or (), strict=False)):
        time_major = isinstance(part, AutoregressiveDecoder) and name in TIME_MAJOR
        if axis > time_major:
            raise SettingError(
                f"axis {axis} of '{name}' is not its batch axis",
                Setting(None, "batch_dims", (index,)),
                hint="batch_dims may be left out",
            )
