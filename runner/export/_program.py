"""Writing a classifier or a labeler as a program of `torch.export`, and comparing the two."""

import contextlib
import io
import logging
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields as attributes_of
from functools import partial
from itertools import islice, starmap
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from runner.assembly import Assembly
from runner.decoders import (
    Classifier,
    EmbeddingsLabeler,
    SequenceLabeler,
    SequenceRegressor,
    only_labels,
)
from runner.encoders import Noise
from runner.errors import RunnerError, Setting, SettingError
from runner.feeding import AsGiven, Batch, Corpus, Field, LoaderCorpus
from runner.graph import Fetch, Graph, Node, Part, PartError, fields_of, parts_of
from runner.nn import map_tensors
from runner.runners import ModuleRunner, Runner
from runner.vocabulary import Columns, Subwords, Vocabulary

_FILE = "model.pt2"
_TOLERANCE = 1e-3
_LOADED_BATCHES = 6
_DIFFERS = "its outputs change with padding or batch size; a module that looks ahead needs `mask`"


class TensorModule(nn.Module):
    """The graph as a function of plain tensors."""

    def __init__(self, graph: Graph, node: Node, example: Batch) -> None:
        super().__init__()
        self._parts = nn.ModuleList(parts_of([node]))
        self._run, self._node, self._fields = graph.forward, [node], fields_of([node])
        self._sizes = [len(x) if isinstance(x := example[f], tuple) else 0 for f in self._fields]

    def flat(self, batch: Batch) -> tuple[Tensor, ...]:
        values = (batch[field] for field in self._fields)
        return tuple(x for each in values for x in (each if isinstance(each, tuple) else [each]))

    def forward(self, *tensors: Tensor) -> Any:
        given = iter(tensors)
        values = [tuple(next(given) for _ in range(n)) if n else next(given) for n in self._sizes]
        batch = Batch(dict(zip(self._fields, values, strict=True)), np.zeros(0), {})
        found: list[Tensor] = []
        with _StandIns() if torch.compiler.is_exporting() else contextlib.nullcontext():
            map_tensors(found.append, self._run(batch, self._node))  # type: ignore[arg-type]
        return found[0] if isinstance(self._node[0], Fetch) else found


class ProgramExporter:
    """Writes a model that does not search as a `torch.export` program, and verifies the result."""

    kind = "torch.export"
    search = None
    left_out: tuple[str, ...] = ()

    def __init__(self, model: Assembly, runner: Runner, int8: bool) -> None:
        self._model, self._decoder = model, runner.decoder
        decoder = runner.decoder
        if isinstance(decoder, Classifier):
            self._node = decoder.logits
        elif isinstance(decoder, SequenceLabeler | EmbeddingsLabeler):
            self._node = Fetch(partial(only_labels, field=decoder.targets), logits=decoder.logits)
        elif isinstance(runner, ModuleRunner):
            self._node = runner.prediction
        elif isinstance(decoder, SequenceRegressor):
            self._node = decoder.predictions
        else:
            message = f"'{decoder.name}' cannot be exported: it is a {type(decoder).__name__}"
            hint = "Transformers, classifiers, labelers, regressors and plain modules can be"
            raise SettingError(message, Setting(decoder), hint=hint)
        if int8:
            raise RunnerError(f"int8 is for Transformers, and '{decoder.name}' is not one")
        self.fields = fields_of([self._node])
        if noise := [part for part in parts_of([self._node]) if isinstance(part, Noise)]:
            hint = "its outputs could not be compared; export the generator with torch itself"
            raise SettingError(
                "a model that draws noise cannot be exported", Setting(noise[0]), hint=hint
            )

    def write(self, folder: Path, corpus: Corpus) -> dict[str, Any]:
        """Write the program and its vocabularies, and return what `export.json` tells its user."""
        batches = self._traceable(corpus)
        try:
            program = self._traced(self._node, batches)
        except Exception as error:
            raise self._refusal(error, batches) from error
        program.example_inputs = None  # Keep the user's data out of the file.
        for module in program.graph_module.modules():
            for node in getattr(module, "graph", torch.fx.Graph()).nodes:
                node.meta.pop("stack_trace", None)  # It quotes the user's paths and source lines.
        with silenced():
            torch.export.save(program, folder / _FILE)
        for part in parts_of([self._node]):
            part.save_assets(folder / f"part-{self._model.graph.parts.index(part)}")
        described, traced = enumerate(self.fields), _traced_inputs(program)
        return {
            "inputs": [
                described_field(field, folder, n) | {"tensors": _tensors(batches[0][field], traced)}
                for n, field in described
            ],
            "labels": self._labels(),
        }

    def verify(self, folder: Path, corpus: Corpus) -> tuple[int, float, float]:
        """The number of examples, the share of equal outputs, and the difference in scores."""
        batches = batches_of(corpus)
        loaded = self._loaded(folder)
        ours, same, difference = TensorModule(self._model.graph, self._node, batches[0]), [], 0.0
        for batch in batches:
            with torch.no_grad():
                expected, found = ours(*ours.flat(batch)), loaded(*ours.flat(batch))
            found, expected = _unsqueezed(found, expected).float(), expected.float()
            if found.shape != expected.shape or not torch.allclose(
                found, expected, rtol=_TOLERANCE, atol=_TOLERANCE
            ):
                raise self._refusal(ValueError("its outputs are not the model's"), batches)
            difference = max(difference, float((found - expected).abs().max()))
            equal = found.argmax(-1, keepdim=True) == expected.argmax(-1, keepdim=True)
            same += equal.expand_as(found).reshape(len(batch), -1).all(dim=1).tolist()
        return min(len(corpus), len(same)), sum(same) / len(same), difference

    def _loaded(self, folder: Path) -> Callable[..., Tensor]:
        with silenced():
            return torch.export.load(folder / _FILE).module()

    def _labels(self) -> list[str] | None:
        labels = getattr(self._decoder, "vocabulary", None)
        return labels and labels.words

    def _traceable(self, corpus: Corpus) -> list[Batch]:
        batches = batches_of(corpus)
        for field in (key for key, each in batches[0].lengths.items() if each.max() < 2):
            message = f"no example of '{field.series}' is long enough to trace the model on"
            raise RunnerError(message, "give others with --input, one of at least 2 positions")
        return batches

    def _traced(self, node: Node, batches: Sequence[Batch]) -> torch.export.ExportedProgram:
        """Trace on the first batch, and test on the others that no size has become fixed."""
        module = TensorModule(self._model.graph, node, batches[0])
        example, dynamic = module.flat(batches[0]), torch.export.Dim.AUTO
        shapes = tuple(dict.fromkeys(range(each.dim()), dynamic) for each in example)
        with silenced(), torch.no_grad():
            program = torch.export.export(module, example, dynamic_shapes=(shapes,))
            _put_back(program)
            runnable = program.module(check_guards=False)  # A loaded program has no guards either.
            for batch in batches[1:]:
                inputs = module.flat(batch)
                found, expected = runnable(*inputs), module(*inputs)
                found = _unsqueezed(found, expected)
                torch.testing.assert_close(
                    found, expected, rtol=_TOLERANCE, atol=_TOLERANCE, msg=_DIFFERS
                )
        return program

    def _refusal(self, error: Exception, batches: Sequence[Batch]) -> SettingError:
        """An error that names the part at fault. To find it, the parts are traced one by one."""
        part: Part = self._decoder
        if not isinstance(error, PartError):
            for each in parts_of([self._node]):
                try:
                    if fields_of([each]):
                        self._traced(each, batches)
                except Exception as failure:
                    part, error = each, failure
                    break
        if isinstance(error, PartError):
            part, error = error.part, error.__cause__ or error  # type: ignore[assignment]
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
        return SettingError(f"'{part.name}' cannot be exported: {reason}", Setting(part))


def batches_of(corpus: Corpus) -> list[Batch]:
    """Batches of several sizes. The first is traced, and holds the longest examples.

    torch would take an axis of size 0 or 1 for a constant, so the first has no such axis.
    """
    if isinstance(corpus, LoaderCorpus):
        # The last batch is often the only one of another size.
        own = [*islice(corpus.batches(), _LOADED_BATCHES), *deque(corpus.batches(), maxlen=1)]
        return sorted([*own, *_resized(corpus)], key=lambda batch: len(batch) == 1)
    count, longest = len(corpus), corpus.rehearsal_examples()
    others = [range(start, min(start + 32, count)) for start in range(1, count, 32)]
    return [corpus.take(each) for each in ([*longest, 0], [0], *others)]


def _unsqueezed(found: Any, expected: Any) -> Any:
    """A module may squeeze a single example's batch axis away, which only the decoder puts back."""
    is_squeezed = isinstance(found, Tensor) and expected.shape == (1, *found.shape)
    return found[None] if is_squeezed else found


def _resized(corpus: LoaderCorpus) -> list[Batch]:
    """The first examples in batches of 1 and 3. A loader's one size would hide a fixed axis."""
    batches = []
    for size in 1, 3:
        # Ragged items may have no way to be batched, which is why their loader takes one at a time.
        with contextlib.suppress(Exception):
            if loaded := corpus.loading.first_examples(size):
                batches.append(corpus.batch(loaded, np.arange(loaded.size)))
    return batches


def _traced_inputs(program: torch.export.ExportedProgram) -> Iterator[Tensor]:
    values = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
    return (values[str(name)] for name in program.graph_signature.user_inputs)


def _tensors(collated: Any, traced: Iterator[Tensor]) -> list[dict[str, Any]]:
    """The type and shape of a field's tensors. An axis that is fixed is given as a number."""

    def axis(number: int, size: Any) -> int | str:
        return int(str(size)) if str(size).isdigit() else "any" if number else "batch"

    own = islice(traced, len(collated) if isinstance(collated, tuple) else 1)
    return [
        {
            "dtype": str(x.dtype).removeprefix("torch."),
            "shape": list(starmap(axis, enumerate(x.shape))),
        }
        for x in own
    ]


def described_field(field: Field, folder: Path, number: int) -> dict[str, Any]:
    """A field's settings for `export.json`. Its vocabulary is written to a file of its own."""
    described: dict[str, Any] = {
        "field": "Array" if type(field) is AsGiven else type(field).__name__
    }
    for name in (each.name for each in attributes_of(field) if each.init):
        value = getattr(field, name)
        if isinstance(value, Vocabulary):
            described[name] = f"vocabulary-{number}.json"
            value.save(folder / described[name])
            if isinstance(value, Columns) and field.series in value.categories:
                known = value.categories[field.series]
                described["ids"] = {each: value.id_of(field.series, each) for each in known}
                described["other_id"] = value.id_of(field.series, None)
            if isinstance(value, Subwords):
                described["sentencepiece"] = f"vocabulary-{number}.spm"
                (folder / described["sentencepiece"]).write_bytes(value.model)
        elif isinstance(value, str | int | tuple | None):
            described[name] = value
    return described


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """When tracing fails, torch prints the graph so far; the user needs only the cause."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


# torch unrolls a GRU or an LSTM to find its output shapes, which would fix the program to the
# length that was traced. So operators with the same signatures and declared shapes stand in for
# them during tracing, and the real ones are put back afterwards.

_OPTIONS = "Tensor[] params, bool has_biases, int num_layers, float dropout, bool train, "
_OPTIONS += "bool bidirectional, bool batch_first"


def _shapes(inputs: Tensor, state: Tensor | list[Tensor], *options: Any) -> tuple[Tensor, ...]:
    states = state if isinstance(state, list) else [state]
    *_, bidirectional, batch_first = options
    rows, steps = inputs.shape[:2] if batch_first else inputs.shape[1::-1]
    outputs = inputs.new_empty(steps, rows, states[0].shape[2] * (1 + bidirectional))
    return outputs.transpose(0, 1) if batch_first else outputs, *map(torch.empty_like, states)


def _stand_in(name: str, state: str, results: str) -> Any:
    schema = f"(Tensor input, {state} hx, {_OPTIONS}) -> ({results})"
    torch.library.define(f"runner::{name}", schema)
    torch.library.register_fake(f"runner::{name}", _shapes)
    return getattr(torch.ops.runner, name).default


_GRU = _stand_in("gru", "Tensor", "Tensor, Tensor")
_LSTM = _stand_in("lstm", "Tensor[]", "Tensor, Tensor, Tensor")


class _StandIns(TorchFunctionMode):
    """While it is active, calls of `torch.gru` and `torch.lstm` go to their stand-ins."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # The overload for packed sequences has other arguments, and is left alone.
        if function in (torch.gru, torch.lstm) and isinstance(args[3], bool):
            function = _GRU if function is torch.gru else _LSTM
        return function(*args, **(kwargs or {}))


def _put_back(program: torch.export.ExportedProgram) -> None:
    """Leave only torch's own operators in the program."""
    originals = {_GRU: torch.ops.aten.gru.input, _LSTM: torch.ops.aten.lstm.input}
    for node in list(program.graph.nodes):
        if node.op == "call_function" and node.target in originals:
            node.target = originals[node.target]
    program.graph_module.recompile()
