"""Requests wait for the model here, and go through it together as one dataset."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from runner import secrets
from runner.checking.data import alignment_problems
from runner.config.printing import withhold_secrets
from runner.dataset import Dataset, InMemory
from runner.errors import RunnerError
from runner.feeding import Array, ExampleError
from runner.inference import Predictor, as_text, dataset_of_inputs
from runner.running.dataset_run import DatasetRun, RunnerResult, output_series
from runner.running.limits import Cut
from runner.server._request import Inputs, Refusal, Request, require_short

Answer = dict[str, list[Any]] | Refusal
# It is told after each batch how many examples are done, and may end the work by raising.
Progress = Callable[[int], None]

_LOGGER = logging.getLogger("runner.server")
# How long a server that is stopping waits for the model to end its batch.
_LAST_BATCH_SECONDS = 2


class Answerer:
    def __init__(self, predictor: Predictor, inputs: Inputs, max_length: int) -> None:
        self._predictor, self._assembly, self._inputs = predictor, predictor.assembly, inputs
        self._max_length, self._batches = max_length, count()
        self._secrets = withhold_secrets(self._assembly.builder.document).secrets.values()

    def __call__(self, requests: Sequence[Request], progress: Progress) -> list[Answer]:
        """One request's fault is no other's: a batch that fails is halved until it is found."""
        try:
            # With one purpose, and so one seed, a sampling runner would repeat itself.
            with self._assembly.active(f"serving batch {next(self._batches)}"):
                return self._together(requests, progress)
        except (RunnerError, Refusal) as error:
            if len(requests) == 1:
                return [error if isinstance(error, Refusal) else self._refusal(requests[0], error)]
        half = len(requests) // 2
        return [*self(requests[:half], progress), *self(requests[half:], progress)]

    def _together(self, requests: Sequence[Request], progress: Progress) -> list[Answer]:
        datasets = list(map(self._preprocessed, requests))
        with self._assembly.blaming(None, "preprocessing"):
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
        dataset = Dataset("input", series, self._predictor.pipeline.batching)
        dataset_run = DatasetRun(self._assembly, dataset, with_losses=False)
        if problems := list(alignment_problems(self._assembly, dataset_run.corpus, training=False)):
            raise RunnerError(problems[0].message)
        results = dataset_run.run(progress=progress, int8=self._predictor.int8, trained=True)
        answers: list[Answer] = []
        start = 0
        for request, own in zip(requests, datasets, strict=True):
            part = slice(start, start := start + request.size)
            answer = self._answer(request, own, results, part)
            if warnings := _warnings(dataset_run.cuts, part):
                answer["warnings"] = warnings
            answers.append(answer)
        return answers

    def _require_short(self, name: str, examples: list[Any]) -> None:
        """Preprocessing can make many frames of an example that looked short."""
        for index, each in enumerate(examples):
            if isinstance(each, np.ndarray) and each.ndim:
                require_short(f"{name}[{index}]", len(each), self._max_length)

    def _preprocessed(self, request: Request) -> Dataset:
        with self._assembly.blaming(None, "preprocessing"):
            pipeline, runners = self._predictor.pipeline, self._assembly.runners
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
            for name, outputs in output_series(self._assembly, dataset, own).items()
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


class _Abandoned(BaseException):
    """Ends work that is not wanted. An `Exception` would be taken for a fault of the model."""


class Queue:
    """`depth` counts the examples that wait or are being computed, and are still wanted."""

    def __init__(
        self, answer: Callable[[Sequence[Request], Progress], list[Answer]], limit: int
    ) -> None:
        self._answer, self._limit = answer, limit
        self._wanted: dict[Future[Answer], Request] = {}
        self._changed = threading.Condition()
        self._is_open = False
        self.depth = 0

    @contextmanager
    def holding(self, request: Request) -> Iterator[Future[Answer]]:
        """Keep a place for the request. Leaving before its answer has come drops its work."""
        future: Future[Answer] = Future()
        with self._changed:
            if not self._is_open:
                raise RuntimeError("the application was not started: its lifespan must be run")
            if self.depth + _weight(request) > self._limit:
                raise Refusal("queue", f"it holds {self._limit:,} examples at most; try again", 429)
            self.depth += _weight(request)
            self._wanted[future] = request
            self._changed.notify()
        try:
            yield future
        finally:
            self._remove(future)

    @contextmanager
    def working(self, context: AbstractContextManager[object]) -> Iterator[None]:
        """Answer in a thread, inside `context`."""

        def work() -> None:
            with context:
                while taken := self._take():
                    self._serve(taken)

        self._is_open = True
        thread = threading.Thread(target=work, name="model", daemon=True)
        thread.start()
        try:
            yield
        finally:
            with self._changed:
                self._is_open = False
                self._changed.notify()
            thread.join(_LAST_BATCH_SECONDS)

    def _take(self) -> dict[Future[Answer], Request]:
        with self._changed:
            self._changed.wait_for(lambda: self._wanted or not self._is_open)
            return dict(self._wanted) if self._is_open else {}

    def _serve(self, taken: dict[Future[Answer], Request]) -> None:
        total = sum(request.size for request in taken.values())

        def give_up_if_cheaper(done: int) -> None:
            """Starting again with the clients that remain can be less work than going on."""
            remaining = sum(taken[future].size for future in taken if future in self._wanted)
            if remaining < total - done or not self._is_open:
                raise _Abandoned

        answers: Sequence[Answer]
        try:
            answers = self._answer(list(taken.values()), give_up_if_cheaper)
        except _Abandoned:
            return  # The requests that are still wanted have kept their places.
        except Exception:  # Whatever it is, later requests must still be answered.
            _LOGGER.exception("the model failed")
            answers = [Refusal("model", "it failed; the server's log says why", 500)] * len(taken)
        for future, answer in zip(taken, answers, strict=True):
            self._remove(future)
            if future.set_running_or_notify_cancel():
                future.set_result(answer)

    def _remove(self, future: Future[Answer]) -> None:
        with self._changed:
            if (request := self._wanted.pop(future, None)) is not None:
                self.depth -= _weight(request)


def _weight(request: Request) -> int:
    return max(request.size, 1)
