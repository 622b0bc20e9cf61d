"""What a search needs to know of a model."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from runner.nn import map_tensors, shift_right
from runner.vocabulary import END, PAD, START

_STEP_LIMIT: ContextVar[int | None] = ContextVar("step_limit", default=None)
_TRAINING_IS_OVER = ContextVar("training_is_over", default=False)


@contextmanager
def step_limit(steps: int | None) -> Iterator[None]:
    """End every search after this many steps at the latest, as a rehearsal may."""
    token = _STEP_LIMIT.set(steps)
    try:
        yield
    finally:
        _STEP_LIMIT.reset(token)


def limited(max_steps: int) -> int:
    return min(max_steps, _STEP_LIMIT.get() or max_steps)


@contextmanager
def after_training(is_over: bool = True) -> Iterator[None]:
    """Promise that no tensor which a search makes, or a part caches, will meet a backward pass."""
    token = _TRAINING_IS_OVER.set(is_over)
    try:
        yield
    finally:
        _TRAINING_IS_OVER.reset(token)


def searching() -> AbstractContextManager[Any]:
    """No gradients. Inference mode saves a fifth of a small step."""
    return torch.inference_mode() if _TRAINING_IS_OVER.get() else torch.no_grad()


class Stepper(Protocol):
    """A model that reads tokens and scores the next ones."""

    def step(self, memory: Any, state: Any, tokens: Tensor) -> tuple[Any, Any]:
        """Read tokens [rows, time]; give what `logits` takes, for each position, and the state.

        `memory` and `state` are trees of batch-first tensors. The state may have several
        consecutive rows for each row of the memory.
        """

    def logits(self, hidden: Any) -> Tensor:
        """Scores [rows, time, vocabulary] of the next token."""


@dataclass(frozen=True)
class Decoding:
    """A stepper at the start of a batch.

    Attributes:
        stepper: The model.
        memory: What is computed once for each example, such as attention keys.
        state: What changes with each token.
        empty: [batch]; the examples that have no input, and so get no output.
        banned: Tokens that a search never chooses.
        allows_empty: Whether a beam may end at once for an example that has an input.
    """

    stepper: Stepper
    memory: Any
    state: Any
    empty: Tensor
    banned: tuple[int, ...] = (PAD, START)
    allows_empty: bool = True

    def force(self, targets: Tensor) -> Any:
        """The stepper's `hidden` before each of the padded `targets` [rows, time]."""
        inputs = shift_right(targets, START)
        return self.stepper.step(self.memory, self.state, inputs.masked_fill(inputs == END, PAD))[0]

    def read(self, tokens: Tensor) -> tuple[Tensor, "Decoding"]:
        """Read one token a row; give the stepper's own logits [rows, vocabulary] of the next."""
        hidden, state = self.stepper.step(self.memory, self.state, tokens[:, None])
        return self.stepper.logits(hidden)[:, 0], replace(self, state=state)

    def advance(self, tokens: Tensor, first: bool) -> tuple[Tensor, "Decoding"]:
        """Read one token a row; give log-probabilities [rows, vocabulary] of those allowed next."""
        logits, following = self.read(tokens)
        log_probs = _log_softmax(logits)
        for token in self.banned:
            log_probs[:, token] = -math.inf
        if first:
            only_end = torch.full_like(log_probs[0], -math.inf)
            only_end[END] = 0.0
            log_probs = torch.where(self.empty[:, None], only_end, log_probs)
        return log_probs, following

    def select(self, rows: Tensor, examples: Tensor | None = None) -> "Decoding":
        """Keep these rows of the state and, if given, these examples of the memory."""
        state = map_tensors(lambda tensor: tensor.index_select(0, rows), self.state)
        if examples is None:
            return replace(self, state=state)
        kept = self.memory, self.empty
        memory, empty = map_tensors(lambda tensor: tensor.index_select(0, examples), kept)
        return replace(self, state=state, memory=memory, empty=empty)


class Hypotheses(NamedTuple):
    """Tokens [batch, rank, time], with PAD after END, and scores [batch, rank], best first."""

    tokens: Tensor
    scores: Tensor


def token_log_probs(decoding: Decoding, targets: Tensor) -> Tensor:
    """The log-probability of each of `targets` [batch, time], and 0 at padding."""
    log_probs = _log_softmax(decoding.stepper.logits(decoding.force(targets)))
    return log_probs.gather(2, targets[..., None])[..., 0].masked_fill(targets == PAD, 0.0)


def ensemble(members: Sequence[Decoding]) -> Decoding:
    """One decoding whose probabilities are the mean of the members'."""
    if len(members) == 1:
        return members[0]
    return replace(
        members[0],
        stepper=_Ensemble([member.stepper for member in members]),
        memory=[member.memory for member in members],
        state=[member.state for member in members],
        allows_empty=any(member.allows_empty for member in members),
    )


class _Ensemble:
    def __init__(self, steppers: list[Stepper]) -> None:
        self._steppers = steppers

    def step(self, memory: Any, state: Any, tokens: Tensor) -> tuple[Any, Any]:
        members = zip(self._steppers, memory, state, strict=True)
        hidden, states = zip(*(each.step(m, s, tokens) for each, m, s in members), strict=True)
        return hidden, list(states)

    def logits(self, hidden: Any) -> Tensor:
        members = zip(self._steppers, hidden, strict=True)
        return torch.stack([_log_softmax(each.logits(h)) for each, h in members]).logsumexp(dim=0)


def _log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(dim=-1, dtype=torch.promote_types(logits.dtype, torch.float32))
