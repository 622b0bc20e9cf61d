"""A run's outputs on its validation and test sets, kept for `runner compare`."""

import json
from typing import Any

import numpy as np

from runner._run_folder import OUTPUTS, RunFolder
from runner._storage import digest, write_text
from runner.dataset import Dataset
from runner.decoders import Decoder
from runner.experiment._inference import Outputs, can_evaluate
from runner.experiment._labels import as_trained_on
from runner.experiment._model import Model
from runner.experiment._preview import brief
from runner.feeding import Tokens
from runner.graph._walk import fields_of
from runner.runners import GreedyRunner, WordAlignmentRunner
from runner.vocabulary import END

_SHOWN, _MAPS = 100, 10
# An example of more numbers than this is not worth a place in a text file.
_LARGEST_ARRAY = 64


def keep_outputs(
    folder: RunFolder, model: Model, kind: str, dataset: Dataset, outputs: Outputs
) -> None:
    """All that the main evaluator saw, and the first examples of each series to be read by eye."""
    first = dataset.head(_SHOWN)
    inputs = {name: list(first.get_series(name)) for name in _read_series(model, dataset)}
    aligners = [each for each in model.runners if isinstance(each, WordAlignmentRunner)]
    aligners = [each for each in aligners if each.output_series in outputs]
    drawn = {each.output_series for each in aligners}
    kept = {
        "kind": kind,
        "dataset": dataset.name,
        "scored": _scored(model, dataset, outputs),
        "inputs": {name: list(map(brief, examples)) for name, examples in inputs.items()},
        "outputs": {
            name: list(map(brief, examples[:_SHOWN]))
            for name, examples in outputs.items()
            if name not in drawn
        },
        "maps": {each.output_series: _maps(model, each, inputs, outputs) for each in aligners},
    }
    (folder / OUTPUTS).mkdir(parents=True, exist_ok=True)
    write_text(folder / OUTPUTS / f"{kind}-{digest(dataset.name)[:8]}.json", json.dumps(kept))


def _read_series(model: Model, dataset: Dataset) -> list[str]:
    """Others may be costly, and no check has shown that they can be read."""
    read = [field.series for field in fields_of(each.fetch for each in model.runners)]
    read += [each.reference for each in model.evaluations if each.needs_references]
    wanted = {name for each in read if each in dataset for name in (each, *dataset.roots(each))}
    return [name for name in dataset.series if name in wanted]


def _scored(model: Model, dataset: Dataset, outputs: Outputs) -> dict[str, Any] | None:
    if not model.evaluations or not can_evaluate(main := model.evaluations[-1], dataset, outputs):
        return None
    try:
        hypotheses = outputs[main.output]
        references = list(dataset.get_series(main.reference)) if main.needs_references else None
        runners = {runner.output_series: runner for runner in model.runners}
        if references is not None and main.output in runners:
            hypotheses, references = as_trained_on(runners[main.output], hypotheses, references)
        return {
            "outputs": list(map(_plain, hypotheses)),
            "references": None if references is None else list(map(_plain, references)),
        }
    except _NotPlain:
        return None


class _NotPlain(Exception):
    """JSON would not give this example back."""


def _plain(example: Any) -> Any:
    if isinstance(example, np.generic | np.ndarray) and example.size <= _LARGEST_ARRAY:
        example = example.tolist()
    if isinstance(example, list):
        return list(map(_plain, example))
    if not isinstance(example, str | int | float):
        raise _NotPlain
    return example


def _maps(
    model: Model, runner: WordAlignmentRunner, inputs: Outputs, outputs: Outputs
) -> list[dict[str, Any]]:
    """Weights [source, target], with the tokens of both sides where their numbers agree."""
    decoder = runner.decoder
    assert isinstance(decoder, Decoder)
    fields = [each for each in fields_of([runner.attention]) if isinstance(each, Tokens)]
    greedy = [each for each in model.runners if isinstance(each, GreedyRunner)]
    texts = [outputs[each.output_series] for each in greedy if each.decoder is decoder]
    maps = []
    for index, weights in enumerate(outputs[runner.output_series][:_MAPS]):
        sources = [
            [field.vocabulary.words[id_] for id_ in field.encode([inputs[field.series][index]])[0]]
            for field in fields
        ]
        tokens = [each[index] for each in texts if isinstance(each[index], list)]
        words = decoder.vocabulary.words
        targets = [[words[id_] for id_ in decoder.vocabulary.encode(each)] for each in tokens]
        targets += [[*each, words[END]] for each in targets]
        if weights.ndim == 2:
            maps.append(
                {
                    "source": _labels(sources, weights.shape[0]),
                    "target": _labels(targets, weights.shape[1]),
                    "weights": weights.astype(float).round(3).tolist(),
                }
            )
    return maps


def _labels(candidates: list[list[str]], count: int) -> list[str]:
    numbers = [str(number + 1) for number in range(count)]
    return next((each for each in candidates if len(each) == count), numbers)
