"""Exporting a model: write it to a scratch folder, verify it there, and move it into place."""

import json
import mmap
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner import secrets
from runner.config.printing import withhold_secrets
from runner.config.values import map_leaves
from runner.dataset import Dataset
from runner.decoders import AutoregressiveDecoder, PretrainedDecoder
from runner.errors import RunnerError
from runner.experiment import Experiment
from runner.export import _onnx
from runner.export._ctranslate2 import CTranslate2Exporter
from runner.export._program import ProgramExporter
from runner.export._transformers import EXAMPLES, MADE_UP_PROMPTS, TransformersExporter, unrounded
from runner.feeding import Corpus, Field, Tokens, corpus_for_scoring
from runner.inference import Predictor, decoder_of
from runner.pretrained import Prompt
from runner.runners import Runner
from runner.storage import why_unwritable, write_text

# An export is verified on at most this many examples.
_EXAMPLES = 200
FORMAT_VERSION = 1
_RECORD = "export.json"
# Shorter secrets are not searched for in the files, as they may be words of a vocabulary too.
_SHORTEST_SEARCHED_SECRET = 12

_Exporter = CTranslate2Exporter | ProgramExporter | TransformersExporter


@dataclass(frozen=True)
class Export:
    """An export that has been verified.

    Attributes:
        kind: "transformers", "peft", "ctranslate2", "torch.export" or "ONNX".
        examples: The number of examples on which it was compared with the model.
        source: Whether those were "given", of "validation" or "made-up".
        agreement: The share of them whose output is the same, each side using its own search.
        difference: The greatest difference in a score; for int8, the mean.
        left_out: What the run does to its inputs and outputs that the export does not.
        search: The search that it ships with, such as "a beam of 5", if it has one.
    """

    folder: Path
    kind: str
    source: str
    examples: int
    agreement: float
    difference: float
    left_out: list[str]
    search: str | None = None


def export(
    model: Experiment | Predictor | str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    series: str | None = None,
    int8: bool = False,
    adapter: bool = False,
    inputs: Mapping[str, str] | None = None,
    overwrite: bool = False,
) -> Export:
    """Write a model to a new folder, if the result gives our own outputs.

    Args:
        model: A run folder, or a trained experiment on the CPU.
        folder: Where it goes. A name that ends in .onnx gives one ONNX file.
        series: The output series whose model it is; by default the first runner's.
        int8: Store a Transformer's weights in 8 bits.
        adapter: Write a language model's adapter alone, and do not merge it into the base.
        inputs: A file for each input series, to verify on in place of the validation set.
        overwrite: Replace an earlier export there.
    """
    target = Path(folder)
    is_onnx = target.suffix.lower() == ".onnx"
    (_require_free_file if is_onnx else _require_free)(target, overwrite)
    if isinstance(model, Experiment):
        model = model.predictor
    on_cpu = ['device="cpu"']
    predictor = model if isinstance(model, Predictor) else Predictor.from_folder(model, on_cpu)
    built, hardware = predictor.assembly, predictor.assembly.hardware
    if built.replicas:
        raise RunnerError("an ensemble cannot be exported", "give one checkpoint")
    if hardware.device.type != "cpu":
        raise RunnerError(f"the model is on {hardware.device}", 'load it with device="cpu"')
    runner = predictor.runner(series)
    built.hardware = replace(hardware, dtype=torch.float32)
    try:
        with built.active("exporting"), built.blaming(None, "exporting", passing=OSError):
            exporter = _exporter(predictor, runner, int8, adapter, is_onnx)
            with ExitStack() as stack:
                if isinstance(decoder := decoder_of(runner), PretrainedDecoder):
                    stack.enter_context(unrounded(decoder, built.hardware, hardware))
                return _write(predictor, runner, exporter, target, inputs or {})
    finally:
        built.hardware = hardware


def _require_free(target: Path, overwrite: bool) -> None:
    if cause := why_unwritable(str(target), folder=True):
        raise RunnerError(f"cannot write '{target}': {cause}")
    if target.exists() and any(target.iterdir()):
        if not _exported_files(target):
            raise RunnerError(f"'{target}' is not empty, and holds no export")
        if not overwrite:
            raise RunnerError(f"'{target}' already holds an export", "replace it with --overwrite")


def _require_free_file(target: Path, overwrite: bool) -> None:
    if cause := why_unwritable(str(target)):
        raise RunnerError(f"cannot write '{target}': {cause}")
    if target.exists() and not _onnx.is_our_export(target):
        raise RunnerError(f"'{target}' exists, and is no export")
    if target.exists() and not overwrite:
        raise RunnerError(f"'{target}' is an export already", "replace it with --overwrite")


def _exported_files(target: Path) -> list[str]:
    """The files of an earlier export in this folder, according to its record."""
    try:
        return list(json.loads((target / _RECORD).read_bytes())["files"])
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return []


def _exporter(
    predictor: Predictor, runner: Runner, int8: bool, adapter: bool, is_onnx: bool
) -> _Exporter:
    predictor.assembly.graph.eval()
    decoder = decoder_of(runner)
    if is_onnx and isinstance(decoder, AutoregressiveDecoder):
        hint = "name a folder, to export it for transformers or CTranslate2"
        raise RunnerError(f"'{decoder.name}' searches for its output, which ONNX does not", hint)
    if isinstance(decoder, PretrainedDecoder):
        return TransformersExporter(predictor.assembly, runner, int8, adapter)
    if adapter:
        hint = "--adapter is for a PretrainedDecoder that was trained with one"
        raise RunnerError(f"'{decoder.name}' has no adapter", hint)
    kind = CTranslate2Exporter if isinstance(decoder, AutoregressiveDecoder) else ProgramExporter
    return (_onnx.OnnxExporter if is_onnx else kind)(predictor.assembly, runner, int8)


def _write(
    predictor: Predictor,
    runner: Runner,
    exporter: _Exporter,
    target: Path,
    inputs: Mapping[str, str],
) -> Export:
    corpus, source = _examples(predictor, runner, exporter.fields, inputs)
    left_out = [*_left_out(predictor, runner, exporter.fields), *exporter.left_out]
    nearest = next(each for each in target.absolute().parents if each.is_dir())
    with tempfile.TemporaryDirectory(prefix=".", dir=nearest) as name:
        scratch = Path(name)
        usage = exporter.write(scratch, corpus)
        verified = exporter.verify(scratch, corpus)
        result = Export(target, exporter.kind, source, *verified, left_out, exporter.search)
        record: dict[str, Any] = {"format": FORMAT_VERSION, "kind": result.kind, **usage}
        record["left_out"] = left_out
        figures = "source", "examples", "search", "agreement", "difference"
        record["verified"] = {name: getattr(result, name) for name in figures}
        record["files"] = sorted(each.name for each in scratch.iterdir())
        known = withhold_secrets(predictor.assembly.builder.document).secrets
        _require_no_secret(scratch, known)
        # A user's own field is described by its attributes, and one of them may be a token.
        if "inputs" in record:
            record["inputs"] = [_without_secrets(each, known) for each in record["inputs"]]
        if isinstance(exporter, _onnx.OnnxExporter):
            _onnx.add_record(scratch / _onnx.FILE, record)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(scratch / _onnx.FILE, target)
            return result
        _replace(scratch, target, json.dumps(record, indent=1) + "\n")
    return result


def _examples(
    predictor: Predictor, runner: Runner, fields: Sequence[Field], files: Mapping[str, str]
) -> tuple[Corpus, str]:
    """The examples to verify on, and where they are from: "given", "validation" or "made-up"."""
    source = "given" if files else "validation"
    if files:
        dataset = predictor.dataset([runner], {}, files)
    else:
        try:
            dataset = predictor.stored_dataset(None)
        except RunnerError:
            dataset = Dataset("none", {})
        if dataset.makes_batches:
            return corpus_for_scoring(
                dataset, fields, predictor.assembly.batching(dataset).batch_size
            ), source
        if not len(dataset) or any(field.series not in dataset for field in fields):
            dataset, source = _made_up(fields), "made-up"
    is_language_model = isinstance(decoder_of(runner), PretrainedDecoder)
    count = min(EXAMPLES if is_language_model else _EXAMPLES, len(dataset))
    if not count:
        raise RunnerError("there is no example to verify the export on")
    return Corpus(dataset.subset(n * len(dataset) // count for n in range(count)), fields), source


def _made_up(fields: Sequence[Field]) -> Dataset:
    """Random sequences of each field's own tokens, or a few prompts for a language model."""
    if all(isinstance(field, Prompt) for field in fields):
        return Dataset("made up", {field.series: list(MADE_UP_PROMPTS) for field in fields})
    random = np.random.default_rng(0)
    lengths, series = random.integers(1, 20, _EXAMPLES), {}
    for field in fields:
        if not isinstance(field, Tokens):
            message = "the run has no validation set that can be read, to verify the export on"
            raise RunnerError(message, f"name other examples with --input {field.series}=PATH")
        vocabulary = field.vocabulary
        words = np.setdiff1d(np.arange(len(vocabulary)), astuple(vocabulary.special))
        draws = (random.choice(words, length) for length in lengths)
        series[field.series] = list(map(vocabulary.decode, draws))
    return Dataset("made up", series)


def _without_secrets(described: dict[str, Any], known: Mapping[str, str]) -> dict[str, Any]:
    def hide(_: object, leaf: Any) -> Any:
        if not isinstance(leaf, str):
            return leaf
        return secrets.HIDDEN if leaf in known.values() else secrets.hide(leaf, known.values())

    return map_leaves(described, hide)


def _require_no_secret(folder: Path, known: Mapping[str, str]) -> None:
    """Search the files for secrets, since a user's own part may save anything it holds."""
    searched = {name: x for name, x in known.items() if len(x) >= _SHORTEST_SEARCHED_SECRET}
    for path in (each for each in folder.rglob("*") if each.is_file() and each.stat().st_size):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            for name, text in searched.items():
                if data.find(os.fsencode(text)) >= 0:
                    message = (
                        f"the export's {path.relative_to(folder)} would hold the secret {name}"
                    )
                    raise RunnerError(message, "keep it out of what the part saves")


def _replace(scratch: Path, target: Path, record: str) -> None:
    """Move the new files in. Only the files of an earlier export are deleted."""
    target.mkdir(parents=True, exist_ok=True)
    earlier = _exported_files(target)
    for path in [each for each in target.iterdir() if each.name in earlier]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for path in scratch.iterdir():
        shutil.move(path, target / path.name)
    write_text(target / _RECORD, record)


def _left_out(predictor: Predictor, runner: Runner, fields: list[Any]) -> list[str]:
    """The run's preprocessing and postprocessing, which no export includes."""
    pipeline, names = predictor.pipeline, dict.fromkeys(field.series for field in fields)
    derived = [name for name in names if name in pipeline and not pipeline.is_plain(name)]
    steps = [f"making series '{name}' from {', '.join(pipeline.roots(name))}" for name in derived]
    after = [runner.output_series] * (runner.postprocess is not None)
    after += [name for name, _ in predictor.assembly.main.postprocess or ()]
    return steps + [f"postprocessing '{name}'" for name in after]
