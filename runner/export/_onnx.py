"""Writing a model that does not search as one ONNX file, and comparing it in onnxruntime."""

import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from runner.errors import SettingError, require
from runner.export._program import ProgramExporter, TensorModule, described_field, silenced
from runner.feeding import Batch, Corpus

FILE = "model.onnx"
# The key under which the file holds what a folder has in `export.json`.
RECORD_KEY = "runner"


class OnnxExporter(ProgramExporter):
    """The file has an input for each tensor of each series, and the output `output`."""

    kind = "ONNX"

    def write(self, folder: Path, corpus: Corpus) -> dict[str, Any]:
        for package in "onnx", "onnxruntime", "onnxscript":
            require(package, "onnx")
        batches = self._traceable(corpus)
        module = TensorModule(self._model.graph, self._node, batches[0]).eval()
        names = self._input_names(batches[0])
        # torch has two exporters. The older one keeps recurrent layers free in their length.
        for exporter in self._by_export, self._by_tracing:
            try:
                with silenced(), torch.no_grad():
                    exporter(module, batches, names, folder / FILE)
                    self.verify(folder, corpus)
                break
            except Exception as error:
                if exporter == self._by_tracing:
                    if isinstance(error, SettingError):  # `verify` has already named the part.
                        raise
                    raise self._refusal(error, batches) from error
        return {"inputs": self._described_inputs(), "labels": self._labels()}

    def _loaded(self, folder: Path) -> Callable[..., Tensor]:
        runtime = require("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, self._model.hardware.threads
        session = runtime.InferenceSession(folder / FILE, options, ["CPUExecutionProvider"])
        used = {each.name for each in session.get_inputs()}

        def run(*tensors: Tensor) -> Tensor:
            named = zip(self._names, tensors, strict=True)
            given = {name: tensor.numpy() for name, tensor in named if name in used}
            return torch.from_numpy(session.run(None, given)[0])

        return run

    def _input_names(self, batch: Batch) -> list[str]:
        self._names: list[str] = []
        for field in self.fields:
            for _ in batch[field] if isinstance(batch[field], tuple) else [batch[field]]:
                repeats = sum(name.partition("#")[0] == field.series for name in self._names)
                self._names.append(f"{field.series}#{repeats}" if repeats else field.series)
        return self._names

    def _by_export(
        self, module: TensorModule, batches: Sequence[Batch], names: list[str], path: Path
    ) -> None:
        program = self._traced(self._node, batches)
        written = torch.onnx.export(
            program, input_names=names, output_names=["output"], verbose=False
        )
        assert written is not None
        written.save(path, external_data=False)

    def _by_tracing(
        self, module: TensorModule, batches: Sequence[Batch], names: list[str], path: Path
    ) -> None:
        example = module.flat(batches[0])
        axes = {
            name: {axis: f"{name}_{axis}" if axis else "batch" for axis in range(tensor.dim())}
            for name, tensor in zip(names, example, strict=True)
        }
        axes["output"] = {x: f"output_{x}" if x else "batch" for x in range(module(*example).dim())}
        options = {"input_names": names, "output_names": ["output"], "dynamic_axes": axes}
        with _FreeUnflatten():
            torch.onnx.export(module, example, path, dynamo=False, **options)  # type: ignore[arg-type]

    def _described_inputs(self) -> list[dict[str, Any]]:
        """There is no folder to hold the vocabularies, so they are part of the description."""
        with tempfile.TemporaryDirectory() as folder:
            described = [described_field(x, Path(folder), n) for n, x in enumerate(self.fields)]
            for each in described:
                each.pop("sentencepiece", None)
                if "vocabulary" in each:
                    each["vocabulary"] = json.loads(Path(folder, each["vocabulary"]).read_bytes())
        return described


class _FreeUnflatten(TorchFunctionMode):
    """The older exporter takes the sizes after `unflatten` for constants, but not a `reshape`'s."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (Tensor.unflatten, torch.unflatten) and len(args) == 3:
            tensor, axis, sizes = args
            axis %= tensor.dim()
            return tensor.reshape(*tensor.shape[:axis], *sizes, *tensor.shape[axis + 1 :])
        return function(*args, **(kwargs or {}))


def add_record(path: Path, record: dict[str, Any]) -> None:
    """Put the record in the file's metadata, and take out the paths of the user's code."""
    onnx = require("onnx", "onnx")
    model = onnx.load(path)
    graph = model.graph
    nodes = [*graph.node, *(node for function in model.functions for node in function.node)]
    for each in model, graph, *nodes, *graph.input, *graph.output, *graph.value_info:
        each.ClearField("doc_string")
        each.ClearField("metadata_props")
    onnx.helper.set_model_props(model, {RECORD_KEY: json.dumps(record)})
    onnx.save(model, path)


def is_our_export(path: Path) -> bool:
    try:
        return any(
            each.key == RECORD_KEY for each in require("onnx", "onnx").load(path).metadata_props
        )
    except Exception:  # It may be any file at all.
        return False
