"""Several requests through the model as one dataset."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from runner import secrets
from runner.config.withholding import withhold_secrets
from runner.dataset import Dataset
from runner.dataset._series import InMemory
from runner.errors import RunnerError
from runner.experiment._check_data import alignment_problems
from runner.experiment._inference import Inference, RunnerResult, output_series
from runner.experiment._inputs import dataset_of_inputs
from runner.experiment._limits import Cut
from runner.experiment._trained import Trained, as_text
from runner.feeding import Array, ExampleError
from runner.server._inputs import Inputs
from runner.server._limits import Refusal, require_short
from runner.server._request import Request

Answer = dict[str, list[Any]] | Refusal
# It is told after each batch how many examples are done, and may end the work by raising.
Progress = Callable[[int], None]


class Answerer:
    def __init__(self, trained: Trained, inputs: Inputs, max_length: int) -> None:
        self._trained, self._model, self._inputs = trained, trained.model, inputs
        self._max_length, self._batches = max_length, count()
        self._secrets = withhold_secrets(self._model.builder.document).secrets.values()

    def __call__(self, requests: Sequence[Request], progress: Progress) -> list[Answer]:
        """One request's fault is no other's: a batch that fails is halved until it is found."""
        try:
            # With one purpose, and so one seed, a sampling runner would repeat itself.
            with self._model.active(f"serving batch {next(self._batches)}"):
                return self._together(requests, progress)
        except (RunnerError, Refusal) as error:
            if len(requests) == 1:
                return [error if isinstance(error, Refusal) else self._refusal(requests[0], error)]
        half = len(requests) // 2
        return [*self(requests[:half], progress), *self(requests[half:], progress)]

    def _together(self, requests: Sequence[Request], progress: Progress) -> list[Answer]:
        datasets = list(map(self._preprocessed, requests))
        with self._model.blaming(None, "preprocessing"):
            joined = {
                name: [example for each in datasets for example in each.get_series(name)]
                for name in self._inputs.read
            }
        for name, examples in joined.items():
            self._require_short(name, examples)
        for field in self._inputs.fields:
            if isinstance(field, Array) and field.shape is None:
                # No request may decide the shape for another, now or later.
                field._first_shape.clear()
                if len(requests) > 1 and len(set(map(_shape, joined[field.series]))) > 1:
                    raise RunnerError("their shapes differ")
        # With a label, an error can say which example it is about.
        series = {name: InMemory(examples, f"<{name}>") for name, examples in joined.items()}
        dataset = Dataset("input", series, self._trained.pipeline.batching)
        inference = Inference(self._model, dataset, with_losses=False)
        if problems := list(alignment_problems(self._model, inference.corpus, training=False)):
            raise RunnerError(problems[0].message)
        results = inference.run(progress=progress, int8=self._trained.int8, trained=True)
        answers: list[Answer] = []
        start = 0
        for request, own in zip(requests, datasets, strict=True):
            part = slice(start, start := start + request.size)
            answer = self._answer(request, own, results, part)
            if warnings := _warnings(inference.cuts, part):
                answer["warnings"] = warnings
            answers.append(answer)
        return answers

    def _require_short(self, name: str, examples: list[Any]) -> None:
        """Preprocessing can make many frames of an example that looked short."""
        for index, each in enumerate(examples):
            if isinstance(each, np.ndarray) and each.ndim:
                require_short(f"{name}[{index}]", len(each), self._max_length)

    def _preprocessed(self, request: Request) -> Dataset:
        with self._model.blaming(None, "preprocessing"):
            pipeline, runners = self._trained.pipeline, self._model.runners
            dataset = dataset_of_inputs(pipeline, runners, request.series, {})
            if len(dataset) != request.size:
                raise RunnerError(f"its reader makes {len(dataset)} examples of {request.size}")
            return dataset

    def _answer(
        self, request: Request, dataset: Dataset, results: list[RunnerResult], part: slice
    ) -> dict[str, list[Any]]:
        own = [replace(each, outputs=each.outputs[part]) for each in results]
        return {
            name: [_as_json(as_text(each) if request.is_raw else each) for each in outputs]
            for name, outputs in output_series(self._model, dataset, own).items()
        }

    def _refusal(self, request: Request, error: RunnerError) -> Refusal:
        """The message alone: a diagnostic's places are paths of the server's."""
        first = error.diagnostics[0]
        message = secrets.hide(first.message, self._secrets)
        if first.location and (name := first.location.file.strip("<>")) in self._inputs.known:
            return Refusal(f"{name}[{first.location.line - 1}]", message)
        for field in (each for each in self._inputs.fields if each.series in request.series):
            try:
                field.encode(request.series[field.series])
            except ExampleError as fault:
                return Refusal(f"{field.series}[{fault.index}]", fault.diagnostics[0].message)
        return Refusal(", ".join(request.series), message)


def _warnings(cuts: list[Cut], part: slice) -> list[str]:
    """One for each example of a request that the model has not read to its end."""
    return [
        f"{cut.field.series}[{index - part.start}] is {cut.outcome}, being longer than {cut.limit}"
        for cut in cuts
        for index in cut.indices
        if part.start <= index < part.stop
    ]


def _shape(example: Any) -> tuple[int, ...]:
    if isinstance(example, list):
        return len(example), *(_shape(example[0]) if example else ())
    return tuple(getattr(example, "shape", ()))


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, float):
        return value if np.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)
