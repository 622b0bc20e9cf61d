"""A plain torch module as the whole model, with a plain torch loss or one of its own."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.arguments import NonEmpty
from runner.decoders._base import BaseDecoder
from runner.encoders import ModuleInputs, call_module, try_module
from runner.errors import Setting, SettingError, did_you_mean
from runner.feeding import AsGiven, Batch, Field
from runner.graph import Fetch, Given, Loss, Node, Part, VectorPart, vector_of
from runner.monitoring import record
from runner.nn import map_tensors

# A key or an attribute of what a module returns, or a place in its tuple.
Member = str | int
_Keywords = Annotated[dict[str, VectorPart | Field | str], NonEmpty()]

# These losses take class numbers even when the targets have the shape of the output.
_CLASS_LOSSES = (nn.MultiLabelMarginLoss,)
# The targets of these losses are classes or their probabilities, and never quantities.
_CLASSIFYING_MODULES = (nn.CrossEntropyLoss, nn.NLLLoss, nn.BCEWithLogitsLoss)
_CLASSIFYING_FUNCTIONS = (
    nn.functional.cross_entropy,
    nn.functional.nll_loss,
    nn.functional.binary_cross_entropy_with_logits,
)


class ModuleDecoder(BaseDecoder):
    """Any `nn.Module`. It may return a tensor, a tuple, a dict or a dataclass.

    Args:
        module: It is called with the inputs.
        inputs: Names of series, parts that give vectors, or fields: a list for its arguments in
            order, or a dict by keyword.
        data_id: The targets, if the loss has any. For one of torch's losses, or if they are read
            from text, they get the output's shape where they fit it. Others are passed as they are.
        loss: A module or function of the output and the targets, such as
            `torch.nn.CrossEntropyLoss`. It is taken as a mean over examples, unless its
            `reduction` is "sum". Or the member of the output that is the loss. Without it, the
            module returns its own loss, alone or as "loss".
        output: The member that the loss and the runners take: a key, or a place from 0.
        loss_inputs: The loss's arguments in place of those two: members, and `data_id` for the
            targets.
        method: The method to call in place of `forward`.

    Attributes:
        terms: Gives a dict with the `Loss` of each single number among the members of the output
            and of the loss's result. The loss itself is "loss".
    """

    kind_description = "a ModuleDecoder"

    def __init__(
        self,
        module: nn.Module,
        inputs: ModuleInputs | _Keywords,
        data_id: str | Field | None = None,
        loss: Callable[..., Any] | Member | None = None,
        output: Member | None = None,
        loss_inputs: Annotated[list[Member], NonEmpty()] | None = None,
        method: str | None = None,
    ) -> None:
        self._require_consistent(module, inputs, data_id, loss, loss_inputs, method)
        given: dict[Any, Any] = inputs if isinstance(inputs, dict) else dict(enumerate(inputs))
        nodes = {
            key: AsGiven(each) if isinstance(each, str) else each for key, each in given.items()
        }
        function = getattr(module, method or "forward")
        # Labels that the module can do without are left out when it predicts.
        labels = [key for key in given if given[key] == data_id and _is_optional(function, key)]
        needed = {key: node for key, node in nodes.items() if key not in labels}
        super().__init__(inputs=list(needed.values()))
        self.module, self.loss = module, loss() if isinstance(loss, type) else loss
        self.data_id = data_id.series if isinstance(data_id, Field) else data_id
        self.output, self.loss_inputs, self.method = output, loss_inputs, method
        self._keys, self._labelled_keys, self._needs_floats = list(needed), list(nodes), False
        if isinstance(inputs, list) and method is None:
            try_module(module, list(nodes.values()))

        self.has_torchs_loss = getattr(self.loss, "__module__", "").startswith("torch.")
        self._adapts = self.has_torchs_loss and loss_inputs is None and isinstance(data_id, str)
        self._targets = (
            _Targets(data_id, adapts=self._adapts) if isinstance(data_id, str) else data_id
        )
        result: Node = Fetch(self._with_labels, inputs=list(nodes.values())) if labels else self
        targets = self._targets if callable(self.loss) else None
        self.terms = Fetch(self._terms, result=result, targets=targets, batch=Given.BATCH)
        self.cost = Fetch(self._cost, terms=self.terms)

    @staticmethod
    def _require_consistent(
        module: nn.Module, inputs: Any, data_id: Any, loss: Any, loss_inputs: Any, method: Any
    ) -> None:
        if method is not None and not callable(getattr(module, method, None)):
            hint = did_you_mean(method, [name for name in vars(type(module)) if name[0] != "_"])
            raise SettingError(f"the module has no method '{method}'", "method", hint=hint)
        if loss_inputs is not None and not callable(loss):
            raise SettingError("there is no loss function to give these to", "loss_inputs")
        if isinstance(inputs, dict):
            try:
                inspect.signature(getattr(module, method or "forward")).bind(**inputs)
            except TypeError as error:
                raise SettingError(f"these do not fit the module: {error}", "inputs") from None

    def tolerates_rounding(self, field: Field) -> bool:
        loss = self.loss
        classifies = isinstance(loss, _CLASSIFYING_MODULES) or loss in _CLASSIFYING_FUNCTIONS
        return classifies and field is self._targets

    def forward(self, inputs: list[Any]) -> Any:
        result, first = self._call(self._keys, inputs), inputs[0] if inputs else None
        # A module that ends in `squeeze()` loses the batch axis of a single example.
        is_flat = self._adapts and isinstance(result, Tensor) and result.dim() == 1
        if is_flat and isinstance(first, Tensor) and first.shape[:1] == (1,) != result.shape:
            return result[None]
        return result

    def prediction(self, result: Any, member: Member | None, setting: Setting) -> Any:
        """That member of a result; by default its logits, or its first that is no single number."""
        member = self.output if member is None else member
        if member is not None:
            return _member(result, member, setting)
        members = _members(result)
        many = (each for each in members.values() if isinstance(each, Tensor) and each.dim())
        return members.get("logits", next(many, members.get("loss", result)))

    def _with_labels(self, inputs: list[Any]) -> Any:
        return self._call(self._labelled_keys, inputs)

    def _call(self, keys: list[Any], values: list[Any]) -> Any:
        """Whole numbers stay whole, as an embedding needs, unless the module refuses them."""
        nodes = dict(zip(self._keys, self.edges["inputs"], strict=True))  # type: ignore[arg-type]
        arguments: list[Any] = []
        keywords = {}
        for key, value in zip(keys, values, strict=True):
            node = nodes.get(key)
            value = vector_of(value) if isinstance(node, Part) else value
            if isinstance(key, str):
                keywords[key] = value
            else:
                # One of our fields may give several tensors, such as frames and their mask.
                is_several = isinstance(value, tuple) and not isinstance(node, AsGiven)
                arguments += value if is_several else [value]
        if not self._needs_floats:
            try:
                return call_module(self.module, arguments, keywords, self.method)
            except RuntimeError as error:
                whole = [x for x in values if isinstance(x, Tensor) and not x.is_floating_point()]
                if not whole or not all(isinstance(x, AsGiven | Part) for x in nodes.values()):
                    raise
                refusal = error
        try:
            arguments, keywords = map_tensors(Tensor.float, (arguments, keywords))
            result = call_module(self.module, arguments, keywords, self.method)
        except Exception:
            if self._needs_floats:
                raise
            raise refusal from None
        self._needs_floats = True
        return result

    def _terms(self, result: Any, targets: Any, batch: Batch) -> dict[str, Loss]:
        result = map_tensors(lambda x: x.float() if x.is_floating_point() else x, result)
        numbers = _single_numbers(result)
        value = numbers.pop("loss", None)
        if callable(self.loss):
            # Some losses, such as BCELoss, refuse to run in reduced precision.
            device = next(self.module.parameters(), torch.empty(0)).device
            with torch.autocast(device.type, enabled=False):
                value = self.loss(*self._loss_arguments(result, targets))
            if not isinstance(value, Tensor):
                numbers |= _single_numbers(value)
                value = _member(value, 0 if type(value) is tuple else "loss", Setting(self, "loss"))
        elif self.loss is not None:
            value = _member(result, self.loss, Setting(self, "loss"))
        elif isinstance(result, Tensor) and not result.dim():
            value = result
        count = len(batch)
        terms = {
            name: Loss(each * count, count) for name, each in numbers.items() if each is not value
        }
        if value is None:
            return terms
        is_sum = getattr(self.loss, "reduction", None) == "sum"
        return {"loss": Loss(value if is_sum else value.mean() * count, count), **terms}

    def _cost(self, terms: dict[str, Loss]) -> Loss:
        if "loss" not in terms:
            hint = 'give a loss function, or name the member that is the loss, as in loss="total"'
            raise SettingError("the module returns no loss", Setting(self, "loss"), hint=hint)
        for name, term in terms.items():
            if name != "loss":
                record(f"{self.name}/{name}", term.total / term.size)
        return terms["loss"]

    def _loss_arguments(self, result: Any, targets: Any) -> list[Any]:
        if self.loss_inputs is not None:
            return [
                targets
                if each == self.data_id
                else _member(result, each, Setting(self, "loss_inputs", (n,)))
                for n, each in enumerate(self.loss_inputs)
            ]
        if self.output is not None or self._adapts:
            result = self.prediction(result, None, Setting(self, "output"))
        if self._targets is None:
            return [result]
        # A user's loss may squeeze or permute by itself, and other shapes would then broadcast.
        is_text = isinstance(self._targets, _Targets) and self._targets.is_text
        if (self._adapts or is_text) and isinstance(result, Tensor):
            return [result, self._shaped(targets, result)]
        return [result, targets]

    def _shaped(self, targets: Any, output: Tensor) -> Any:
        """The targets with the shape and the type that torch's own losses need."""
        if not isinstance(targets, Tensor):
            return targets
        if targets.numel() == output.numel() and not isinstance(self.loss, _CLASS_LOSSES):
            # Axes may be joined or split. In another order, the wrong numbers would be compared.
            ends, others = ({1, *accumulate(each.shape, mul)} for each in (targets, output))
            if not (ends <= others or others <= ends):
                shapes = f"{list(output.shape)}, and targets {list(targets.shape)}"
                hint = "put the axes of both in the same order"
                raise SettingError(f"outputs have shape {shapes}", "data_id", hint=hint)
            return targets.float().reshape(output.shape)
        if targets.is_floating_point():
            shapes = f"{list(output.shape[1:])}, and targets of shape {list(targets.shape[1:])}"
            raise SettingError(f"outputs have shape {shapes} are not class numbers", "data_id")
        return targets[:, 0] if targets.shape[1:] == (1,) else targets


def _is_optional(function: Callable[..., Any], key: str | int) -> bool:
    parameter = inspect.signature(function).parameters.get(str(key))
    return parameter is not None and parameter.default is not parameter.empty


def _members(result: Any) -> dict[Member, Any]:
    """The members of what a module or a loss returned, by name or else by place."""
    if isinstance(result, Mapping):
        return dict(result)
    if dataclasses.is_dataclass(result):
        return {each.name: getattr(result, each.name) for each in dataclasses.fields(result)}
    if isinstance(result, tuple | list):
        return dict(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    return {}


def _member(result: Any, key: Member, setting: Setting) -> Any:
    members = _members(result)
    if key in members:
        return members[key]
    if isinstance(key, int) and -len(members) <= key < len(members):
        return list(members.values())[key]
    known = ", ".join(map(repr, members)) or "none"
    hint = did_you_mean(str(key), map(str, members)) or f"its members are: {known}"
    raise SettingError(f"the {type(result).__name__} has no member {key!r}", setting, hint=hint)


def _single_numbers(result: Any) -> dict[str, Any]:
    return {
        key if isinstance(key, str) else f"term{key}": each
        for key, each in _members(result).items()
        if isinstance(each, float) or (isinstance(each, Tensor) and not each.dim())
    }


@dataclass(frozen=True)
class _Targets(AsGiven):
    """Targets of the type that the data has.

    Attributes:
        adapts: The loss is one of torch's, which needs class numbers whole and quantities not.
            The shape of the output then decides which they are. So it does for numerals in text.
    """

    adapts: bool = False
    _read_text: list[bool] = field(default_factory=list, init=False, compare=False, repr=False)

    @property
    def is_text(self) -> bool:
        return bool(self._read_text)

    def encode(self, examples: list[Any]) -> list[np.ndarray]:
        first = examples[0] if examples else None
        if isinstance(first[0] if isinstance(first, list) and first else first, str):
            self._read_text[:] = [True]
        return super().encode(examples)

    def adopt(self, collated: Any) -> Any:
        """Give whole numbers an integer type here, since a test on a GPU would have to wait."""
        values = super().adopt(collated)
        if not isinstance(values, Tensor) or not (self.adapts or self.is_text):
            return values
        integers = values.long()
        return integers if torch.equal(integers.to(values.dtype), values) else values

    def extremes(self, encoded: np.ndarray) -> tuple[float, ...]:
        numbers = encoded.astype(np.float32)
        fraction = np.abs(numbers - numbers.round())
        return numbers.max(initial=0), -numbers.min(initial=0), fraction.max(initial=0)
