"""How prompts, answers and conversations become the tokens of a pretrained model, and back."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from runner.feeding import ExampleError, Field, padded
from runner.vocabulary import SpecialIds, Vocabulary
from runner.writers import ExactText


class Contexts(NamedTuple):
    """What comes before each answer, as [batch, time] with padding on the right.

    `trained` marks tokens that are learnt too, such as the assistant's earlier turns.
    """

    ids: Tensor
    mask: Tensor
    trained: Tensor


class Tokenization(Vocabulary):
    """A pretrained model's tokenizer and chat template, as a vocabulary.

    Padding and the start symbol are one id past the model's last, since any real token may occur
    in a text. Many models even use their end token as their padding.

    Args:
        size: How many tokens the model scores.
        stop_ids: The tokens at which the model's own settings end a generation.
        limit: The most positions that the model can read.
        uses_chat: Whether a prompt that is a plain string is a user's turn in the chat template.

    Attributes:
        other_ends: Tokens that end a generation, besides the one that is trained.
    """

    segments = True

    def __init__(
        self,
        tokenizer: Any,
        size: int,
        stop_ids: Sequence[int],
        limit: int,
        is_encoder_decoder: bool,
        uses_chat: bool,
    ) -> None:
        super().__init__([])
        self.tokenizer, self.limit = tokenizer, limit
        self.is_encoder_decoder, self.uses_chat = is_encoder_decoder, uses_chat
        self.words = [each or "" for each in tokenizer.convert_ids_to_tokens(list(range(size)))]
        end = tokenizer.eos_token_id
        self.special = SpecialIds(pad=size, start=size, end=end, unknown=size)
        self.other_ends = tuple(each for each in stop_ids if each != end)

    def prompt_ids(self, prompt: Any) -> list[int]:
        """The tokens after which the model answers."""
        if self.uses_chat:
            turn = [{"role": "user", "content": _text(prompt)}]
            text = self.tokenizer.apply_chat_template(
                turn, add_generation_prompt=True, tokenize=False
            )
            return self.tokenizer.encode(text, add_special_tokens=False)
        return self.tokenizer.encode(_text(prompt)) or self.start_ids()

    def start_ids(self) -> list[int]:
        """What a plain text follows."""
        start = self.tokenizer.bos_token_id
        return [self.special.end if start is None else start]

    def answer_ids(self, answer: Any) -> list[int]:
        """The tokens of an answer, with the token that ends it."""
        ids = self.tokenizer.encode(_text(answer), add_special_tokens=False)
        return [*ids, self.special.end]

    def decode(self, ids: Iterable[int]) -> Any:
        """The text, exactly, of the ids that come before the first end token."""
        indices = list(ids)
        if self.special.end in indices:
            indices = indices[: indices.index(self.special.end)]
        text = self.tokenizer.decode(
            indices, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return ExactText(text)


def _text(example: Any) -> str:
    return example if isinstance(example, str) else " ".join(example)


@dataclass(frozen=True)
class _TextField(Field):
    tokenization: Tokenization

    @property
    def reads_exact_text(self) -> bool:
        return True

    def encode(self, examples: list[Any]) -> list[np.ndarray]:
        encoded = []
        for index, example in enumerate(examples):
            try:
                encoded.append(np.array(self._ids(example), np.int32))
            except (TypeError, ValueError) as error:
                raise ExampleError(str(error), index) from None
        return encoded

    def _ids(self, example: Any) -> list[int]:
        raise NotImplementedError


@dataclass(frozen=True)
class Context(_TextField):
    """What the model reads before a given answer. It is cut at its end, if it is too long.

    An encoded example holds a trained token as `~id`, which is negative.

    Args:
        holds_answer: The series is that of the answers: whole conversations, or plain texts.
    """

    holds_answer: bool

    @property
    def is_input(self) -> bool:
        return not self.holds_answer

    def _ids(self, example: Any) -> list[int]:
        words = self.tokenization
        return words.start_ids() if self.holds_answer else words.prompt_ids(example)

    def collate(self, encoded: list[np.ndarray]) -> tuple[Tensor, ...]:
        marked, mask = padded([self._fitted(each) for each in encoded], 0)
        return torch.where(marked < 0, ~marked, marked), mask, marked < 0

    def length(self, encoded: np.ndarray) -> int:
        return len(self._fitted(encoded))

    def _fitted(self, encoded: np.ndarray) -> np.ndarray:
        return encoded[: self.tokenization.limit]


@dataclass(frozen=True)
class Prompt(Context):
    """What the model reads before it writes. One that leaves no room loses its beginning."""

    def _ids(self, example: Any) -> list[int]:
        return self.tokenization.prompt_ids(example)

    def is_cut(self, encoded: np.ndarray) -> bool:
        return self.length(encoded) < len(encoded)

    def _fitted(self, encoded: np.ndarray) -> np.ndarray:
        limit = self.tokenization.limit
        if self.tokenization.is_encoder_decoder:
            return encoded[:limit]
        return encoded if len(encoded) < limit else encoded[-(limit - limit // 4) :]


@dataclass(frozen=True)
class Answers(_TextField):
    """Answers as padded ids [batch, time]. One that is cut loses its end token too."""

    max_length: int | None = None

    def _ids(self, example: Any) -> list[int]:
        return self.tokenization.answer_ids(example)

    def collate(self, encoded: list[np.ndarray]) -> Tensor:
        cut = [each[: self.max_length] for each in encoded]
        return padded(cut, self.tokenization.special.pad)[0]

    def length(self, encoded: np.ndarray) -> int:
        return len(encoded[: self.max_length])
