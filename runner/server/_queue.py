"""Requests wait for the model here, and go through it together as one dataset."""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from runner import secrets
from runner.config.printing import withhold_secrets
from runner.conversing import Replier, language_model_of
from runner.errors import RunnerError
from runner.feeding import ExampleError
from runner.inference import Predictor, Progress
from runner.server._chat_request import MOST_REPLIES
from runner.server._completions import Completion, complete
from runner.server._request import Refusal, Request, ServedInputs, require_short
from runner.writers import as_text

Answer = dict[str, list[Any]] | Refusal
Job = Request | Completion

_LOGGER = logging.getLogger("runner.server")
# How long a server that is stopping waits for the model to end its batch.
_LAST_BATCH_SECONDS = 2


class Answerer:
    """Gives each of several requests its answer as JSON values, or the reason for refusing it."""

    def __init__(self, predictor: Predictor, inputs: ServedInputs, max_length: int) -> None:
        self._predictor, self._inputs, self._max_length = predictor, inputs, max_length
        self._secrets = withhold_secrets(predictor.assembly.builder.document).secrets.values()

    def __call__(self, requests: Sequence[Request], progress: Progress) -> list[Answer]:
        """A batch that fails is halved again and again, so that only the bad request is refused."""
        try:
            return self._together(requests, progress)
        except (RunnerError, Refusal) as error:
            if len(requests) == 1:
                return [error if isinstance(error, Refusal) else self._refusal(requests[0], error)]
        half = len(requests) // 2
        return [*self(requests[:half], progress), *self(requests[half:], progress)]

    def _together(self, requests: Sequence[Request], progress: Progress) -> list[Answer]:
        given = [request.series for request in requests]
        with self._asking_at_each_token(progress) as told:
            results = self._predictor.run_together(given, self._require_short, told)
        answers: list[Answer] = []
        for request, (outputs, warnings) in zip(requests, results, strict=True):
            answer = {
                name: [_as_json(as_text(each) if request.is_raw else each) for each in series]
                for name, series in outputs.items()
            }
            answers.append(answer | {"warnings": warnings} if warnings else answer)
        return answers

    @contextmanager
    def _asking_at_each_token(self, progress: Progress) -> Iterator[Progress]:
        """A language model's batch can take minutes, so `progress` is also called within one."""
        done = 0

        def tell(count: int) -> None:
            nonlocal done
            progress(done := count)

        if (decoder := language_model_of(self._predictor)) is None:
            yield progress
            return
        with decoder.model.register_forward_pre_hook(lambda *_: progress(done)):
            yield tell

    def _require_short(self, name: str, examples: list[Any]) -> None:
        """Preprocessing can make many frames of an example that looked short."""
        for index, each in enumerate(examples):
            if isinstance(each, np.ndarray) and each.ndim:
                require_short(f"{name}[{index}]", len(each), self._max_length)

    def _refusal(self, request: Request, error: RunnerError) -> Refusal:
        """Name the example at fault. The error's location is left out: it is a server's path."""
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
    """Ends work that no client wants. An `Exception` would be reported as the model's failure."""


class Queue:
    """The requests that wait for the model, and the thread that answers them.

    `depth` counts the examples that wait or are being computed, and whose client is still there.
    """

    def __init__(self, answer: Answerer, replier: Replier | None, limit: int) -> None:
        self._answer, self._replier, self._limit = answer, replier, limit
        self._wanted: dict[Future[Answer], Job] = {}
        self._changed = threading.Condition()
        self._is_open = False
        self.depth = 0

    @contextmanager
    def holding(self, request: Job) -> Iterator[Future[Answer]]:
        """Queue a request. If the block is left before the answer comes, its work is dropped."""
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
        """Run the model's thread for the length of the block. The thread enters `context`."""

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

    def _take(self) -> dict[Future[Answer], Job]:
        """The oldest job, and those of its kind that can share its batch."""
        with self._changed:
            self._changed.wait_for(lambda: self._wanted or not self._is_open)
            if not self._is_open:
                return {}
            kind = type(next(iter(self._wanted.values())))
            taken, size = {}, 0
            for future, job in self._wanted.items():
                if isinstance(job, kind):
                    size += job.size
                    if kind is Completion and size > MOST_REPLIES:
                        break
                    taken[future] = job
            return taken

    def _serve(self, taken: dict[Future[Answer], Job]) -> None:
        total = sum(request.size for request in taken.values())

        def give_up_if_cheaper(done: int) -> None:
            """Once clients have left, starting again without them can be less work."""
            remaining = sum(taken[future].size for future in taken if future in self._wanted)
            if remaining < total - done or not self._is_open:
                raise _Abandoned

        answers: Sequence[Answer]
        jobs: list[Any] = list(taken.values())
        try:
            if self._replier is not None and isinstance(jobs[0], Completion):
                complete(self._replier, jobs)  # Each job hands on its own pieces as they come.
                answers = [{}] * len(jobs)
            else:
                answers = self._answer(jobs, give_up_if_cheaper)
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


def _weight(request: Job) -> int:
    return max(request.size, 1)
