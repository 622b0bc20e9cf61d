"""Requests that wait for the model. Those that arrive while it works make its next batch."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager

from runner.server._answering import Answer
from runner.server._limits import Refusal
from runner.server._request import Request

_LOGGER = logging.getLogger("runner.server")


class Queue:
    """`depth` counts the examples that wait or are being computed."""

    def __init__(self, answer: Callable[[Sequence[Request]], list[Answer]], limit: int) -> None:
        self._answer, self._limit = answer, limit
        self._waiting: list[tuple[Request, Future[Answer]]] = []
        self._changed = threading.Condition()
        self._is_open = False
        self.depth = 0

    def submit(self, request: Request) -> Future[Answer]:
        future: Future[Answer] = Future()
        with self._changed:
            if not self._is_open:
                raise RuntimeError("the application was not started: its lifespan must be run")
            if self.depth + _weight(request) > self._limit:
                raise Refusal("queue", f"it holds {self._limit:,} examples at most; try again", 429)
            self.depth += _weight(request)
            self._waiting.append((request, future))
            self._changed.notify()
        return future

    @contextmanager
    def working(self, context: AbstractContextManager[object]) -> Iterator[None]:
        """Answer in a thread, inside `context`. On the way out, those that wait are answered."""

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
            thread.join()

    def _take(self) -> list[tuple[Request, Future[Answer]]]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or not self._is_open)
            taken, self._waiting = self._waiting, []
        return taken

    def _serve(self, taken: list[tuple[Request, Future[Answer]]]) -> None:
        wanted = [each for each in taken if each[1].set_running_or_notify_cancel()]
        answers: Sequence[Answer]
        try:
            answers = self._answer([request for request, _ in wanted]) if wanted else []
        except Exception:  # Whatever it is, later requests must still be answered.
            _LOGGER.exception("the model failed")
            answers = [Refusal("model", "it failed; the server's log says why", 500)] * len(wanted)
        with self._changed:
            self.depth -= sum(_weight(request) for request, _ in taken)
        for (_, future), answer in zip(wanted, answers, strict=True):
            future.set_result(answer)


def _weight(request: Request) -> int:
    return max(request.size, 1)
