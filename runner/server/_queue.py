"""Requests that wait for the model. Those that arrive while it works make its next batch."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager

from runner.server._answering import Answer, Progress
from runner.server._limits import Refusal
from runner.server._request import Request

_LOGGER = logging.getLogger("runner.server")
# How long a server that is stopping waits for the model to end its batch.
_LAST_BATCH_SECONDS = 2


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
