"""Plain torch modules as parts."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from runner.arguments import NonEmpty, PositiveInt
from runner.errors import Setting, SettingError
from runner.feeding import Array, Field, Tokens
from runner.graph import Node, Part, SequencePart, States, VectorPart, vector_of
from runner.nn import lengths_of, run_layer
from runner.vocabulary import Vocabulary

# The length of the made-up sequences on which a module is tried.
_TRIED_LENGTH = 8

# A part's vector, the name of a series of arrays, or a field that says how to read a series.
ModuleInputs = Annotated[list[VectorPart | Field | str], NonEmpty()]


class VectorModule(VectorPart):
    """Any `nn.Module` that gives [batch, size], such as a `torch.nn.Sequential`.

    Args:
        module: It is called with the inputs, in their order.
        inputs: Parts that give vectors, names of series of arrays, or fields.
        size: The width of its result. It is found by trying, if the inputs' shapes are known.
    """

    def __init__(
        self, module: nn.Module, inputs: ModuleInputs, size: PositiveInt | None = None
    ) -> None:
        nodes = input_nodes(inputs)
        super().__init__(inputs=nodes)
        self.module = module
        tried = try_module(module, nodes)
        if size is None and tried is None:
            hint = "give size, or read the series through a feeding.Array that has a shape"
            raise SettingError("the width of this module's result cannot be known yet", hint=hint)
        self.size = size or _width(_first_tensor(tried), 2)
        self.size_source = Setting(self, "module" if size is None else "size")

    def forward(self, inputs: list[Any]) -> Tensor:
        result = _first_tensor(call_module(self.module, _arguments(inputs)))
        if _width(result, 2) != self.size:
            raise SettingError(f"the module gives width {result.shape[1]}, not {self.size}", "size")
        return result


class SequenceModule(SequencePart):
    """Any `nn.Module` from [batch, time, width] to [batch, time, size].

    It gets the padding mask if its `forward` has `mask`, `attention_mask` (True at real positions)
    or `src_key_padding_mask`, and one of torch's bidirectional layers gets a packed sequence.
    Any other whose result padding would change is called once for each length in the batch.

    Args:
        module: Of a tuple that it returns, as `torch.nn.LSTM` does, the first item counts.
        input_sequence: What it reads.
    """

    def __init__(self, module: nn.Module, input_sequence: SequencePart) -> None:
        super().__init__(sequence=input_sequence)
        self.module, self.input_sequence = module, input_sequence
        if any(getattr(each, "batch_first", True) is False for each in module.modules()):
            hint = "set batch_first=True"
            raise SettingError("this module would take the batch for time", "module", hint=hint)
        accepted = inspect.signature(module.forward).parameters
        masks = ("src_key_padding_mask", "attention_mask", "mask")
        self._mask_argument = next((name for name in masks if name in accepted), None)
        example = States(torch.zeros(2, 3, input_sequence.size), torch.ones(2, 3, dtype=torch.bool))
        self._sees_padding = False
        with _trying(module, [input_sequence]):
            self.size = _width(self._call(example), 3)
            if self._mask_argument is None and not isinstance(module, nn.RNNBase):
                self._sees_padding = _padding_changes_result(module, input_sequence.size)
        self.size_source = Setting(self, "module")

    def forward(self, sequence: States) -> States:
        values = self._call(sequence)
        # Fill rather than multiply by the mask: a module may give NaN for an empty example.
        return States(values.masked_fill(~sequence.mask[..., None], 0), sequence.mask)

    def _call(self, sequence: States) -> Tensor:
        name, mask = self._mask_argument, sequence.mask
        options = {} if name is None else {name: ~mask if "padding" in name else mask}
        # An exported program cannot loop over lengths. The export compares its results with ours,
        # so it notices if that changes them.
        if self._sees_padding and not torch.compiler.is_exporting():
            return _call_by_length(self.module, sequence, self.size)
        if not isinstance(self.module, nn.RNNBase):
            with _no_fast_path(self.module):
                values = _first_tensor(self.module(sequence.values.float(), **options))
        elif self.module.bidirectional:
            return _packed_call(self.module, sequence)
        else:
            values = _first_tensor(run_layer(self.module, sequence.values.float()))
        if values.shape[:2] != mask.shape:
            shapes = f"{list(sequence.values.shape)} into {list(values.shape)}"
            raise SettingError(f"the module must keep batch and time, and turns {shapes}", "module")
        return values


def _padding_changes_result(module: nn.Module, width: int) -> bool:
    # Use a separate generator, so that this trial does not change later parts' initial weights.
    values = torch.randn(2, 3, width, generator=torch.Generator().manual_seed(0))
    padded = nn.functional.pad(values, (0, 0, 0, _TRIED_LENGTH - 3))
    alone, with_padding = (_first_tensor(call_module(module, [each])) for each in (values, padded))
    return not torch.allclose(alone, with_padding[:, :3], atol=1e-5, equal_nan=True)


def _call_by_length(module: nn.Module, sequence: States, size: int) -> Tensor:
    """Call the module on the examples of each length in turn, so that it never gets padding."""
    lengths = lengths_of(sequence.mask).clamp(min=1)
    results = sequence.values.new_zeros(*sequence.mask.shape, size, dtype=torch.float32)
    for length in lengths.unique().tolist():
        rows = lengths == length
        values = sequence.values[rows, :length].float()
        results[rows, :length] = _first_tensor(call_module(module, [values])).float()
    return results


def _packed_call(layer: nn.RNNBase, sequence: States) -> Tensor:
    lengths = lengths_of(sequence.mask).clamp(min=1).cpu()
    packed = pack_padded_sequence(sequence.values.float(), lengths, True, enforce_sorted=False)
    states = run_layer(layer, packed)[0]
    return pad_packed_sequence(states, True, total_length=sequence.mask.shape[1])[0]


@contextmanager
def _no_fast_path(module: nn.Module) -> Iterator[None]:
    """Turn off the inference shortcut of torch's Transformer layers; it fails in CPU autocast."""
    if module.training:
        yield
        return
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


def input_nodes(inputs: Sequence[Part | Field | str]) -> list[Node]:
    """The graph nodes for a module's `inputs`. A series' name becomes an `Array` field."""
    return [Array(each) if isinstance(each, str) else each for each in inputs]


def _arguments(inputs: list[Any]) -> list[Tensor]:
    """The values of `input_nodes` as a module's arguments. A field's tuple gives several."""
    return [x for each in inputs for x in (each if isinstance(each, tuple) else [vector_of(each)])]


def call_module(
    module: nn.Module,
    arguments: Sequence[Any],
    keywords: Mapping[str, Any] | None = None,
    method: str | None = None,
) -> Any:
    """Call a user's module, or one of its methods, in a way that suits a batch of any size."""
    function, keywords = getattr(module, method) if method else module, keywords or {}
    first = next(iter([*arguments, *keywords.values()]))
    if not module.training or not isinstance(first, Tensor) or first.shape[:1] != (1,):
        with _no_fast_path(module):
            return function(*arguments, **keywords)
    # The last batch of an epoch may be one example, so batch norm must use running statistics.
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
    norms = [each.eval() for each in module.modules() if isinstance(each, kinds) and each.training]
    try:
        return function(*arguments, **keywords)
    finally:
        for norm in norms:
            norm.train()


def try_module(module: nn.Module, nodes: list[Node]) -> Any:
    """Call the module on zeros and return its result, or None if an input's shape is unknown.

    The call also gives lazy layers their shapes.
    """
    examples = list(map(_zeros_for, nodes))
    if all(each is not None for each in examples):
        with _trying(module, nodes):
            return call_module(module, examples)
    if any(map(nn.parameter.is_lazy, module.parameters())):
        hint = "read the series through a feeding.Array that has a shape"
        raise SettingError("lazy layers need the shapes of the inputs", "module", hint=hint)
    for index, node in enumerate(nodes):
        if isinstance(node, Tokens):
            _require_every_id(module, nodes, index, node.vocabulary)
    return None


def _require_every_id(
    module: nn.Module, nodes: list[Node], index: int, vocabulary: Vocabulary
) -> None:
    """Try the vocabulary's last id, which the few examples of a check would seldom contain."""

    def accepts(id_: int) -> bool:
        examples = [
            torch.full(
                (2, _TRIED_LENGTH), id_ if place == index else node.vocabulary.special.unknown
            )
            if isinstance(node, Tokens)
            else _zeros_for(node)
            for place, node in enumerate(nodes)
        ]
        if any(each is None for each in examples):
            return False
        with _trying(module, nodes):
            try:
                call_module(module, examples)
            except Exception:  # Any other mistake will show on real examples.
                return False
        return True

    count = len(vocabulary)
    if accepts(vocabulary.special.unknown) and not accepts(count - 1):
        message = f"the module cannot read all {count} ids of its input's vocabulary"
        hint = f"its embedding table needs {count} rows, the four special tokens included"
        raise SettingError(message, "module", hint=hint)


def _zeros_for(node: Node) -> Tensor | None:
    if isinstance(node, Part):
        return torch.zeros(2, *getattr(node, "shape", None) or [node.output_size])
    if isinstance(node, Array) and node.shape is not None:
        return torch.from_numpy(np.zeros((2, *node.shape), node.dtype))
    return None


@contextmanager
def _trying(module: nn.Module, nodes: Sequence[Node]) -> Iterator[None]:
    """Run a trial in evaluation mode, and report a torch error as a mistake in `module`."""
    module.eval()
    try:
        with torch.no_grad():
            yield
    except RuntimeError as error:
        parts = [node for node in nodes if isinstance(node, Part)]
        widths = ", ".join(f"'{part.name}' (width {part.output_size})" for part in parts)
        message = f"the module does not fit {widths or 'its inputs'}: {error}"
        raise SettingError(message, "module", related=[p.size_source for p in parts]) from error
    finally:
        module.train()


def _first_tensor(result: Any) -> Tensor:
    result = result[0] if isinstance(result, tuple) else result
    if not isinstance(result, Tensor):
        raise SettingError(f"the module must give a tensor, not {type(result).__name__}", "module")
    return result


def _width(result: Any, axes: int) -> int:
    if result.dim() != axes:
        wanted = "[batch, size]" if axes == 2 else "[batch, time, size]"
        raise SettingError(f"the module must give {wanted}, not {list(result.shape)}", "module")
    return result.shape[-1]
