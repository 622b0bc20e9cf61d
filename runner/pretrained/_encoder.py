"""Tokenizes text in which the template's control tokens count, and those in the data do not."""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from runner.pretrained._chat import any_of

Spans = Sequence[tuple[int, int]]


class Encoder:
    """Data is passed through `quoted` before a template sees it, and `encode` spells it out.

    Args:
        frame: The tokens that open and close turns. They and the special tokens are always quoted.
        markup: The template's other tokens, such as `<think>`. The assistant may write them.
    """

    def __init__(self, tokenizer: Any, frame: list[str], markup: list[str]) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._unknown = tokenizer.unk_token_id
        added = self._backend.get_added_tokens_decoder()
        control = [each.content for each in added.values() if each.special] + frame
        guarded = {*control, *markup}
        self._tokens = {index: each for index, each in added.items() if each.content in guarded}
        self._ids = {each.content: index for index, each in self._tokens.items()}
        self._control, self._guarded = any_of(control), any_of(list(guarded))
        # No data can hold this text, and it never reaches the model.
        self._key = f"@{secrets.token_hex(12)}"
        self._quote = re.compile(rf"{self._key}q(\d+)@")

    def quoted(self, data: Any, with_markup: bool = False) -> Any:
        """The same strings, lists and dicts with a placeholder for each control token."""
        if isinstance(data, str):
            data.encode()  # Half a surrogate pair raises here, where its example is known.
            pattern = self._guarded if with_markup else self._control
            return pattern.sub(lambda found: f"{self._key}q{self._ids[found[0]]}@", data)
        if isinstance(data, Mapping):
            return {self.quoted(key): self.quoted(each, with_markup) for key, each in data.items()}
        if isinstance(data, list | tuple):
            return [self.quoted(each, with_markup) for each in data]
        return data

    def unquoted(self, text: str) -> str:
        return self._quote.sub(lambda found: self._tokens[int(found[1])].content, text)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """The ids of each text, without any that the tokenizer would put around it."""
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [
            self.encode_marked(text, ()) if self._key in text else encoding.ids
            for text, encoding in zip(texts, encodings, strict=True)
        ]

    def encode_marked(self, text: str, spans: Spans) -> list[int]:
        """The ids of a text, as `~id` for the tokens within these spans of characters."""
        has_quotes = self._key in text
        backend, real_ids = self._spelling if has_quotes else (self._backend, {})
        if has_quotes:
            spans = [
                (len(self._aliased(text[:start])), len(self._aliased(text[:end])))
                for start, end in spans
            ]
            text = self._aliased(text)
        encoding = backend.encode(text, add_special_tokens=False)
        starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
        inside = np.zeros(len(starts), bool)
        for start, end in spans:
            inside |= (ends > start) & (starts < end)
        if not has_quotes:
            ids = np.array(encoding.ids, np.int64)
            return np.where(inside, ~ids, ids).tolist()
        return [
            ~each if is_inside else each
            for index, is_inside in zip(encoding.ids, inside, strict=True)
            for each in ([real_ids[index]] if index in real_ids else self._as_text(index))
        ]

    def decode(self, rows: list[list[int]]) -> list[str]:
        return self._backend.decode_batch(rows, skip_special_tokens=False)

    def _as_text(self, index: int) -> list[int]:
        """A unigram model, such as T5's, also has the control tokens among its ordinary pieces."""
        if index not in self._tokens or index == self._unknown:
            return [index]
        letters = self._tokens[index].content
        return [piece.id for each in letters for piece in self._backend.model.tokenize(each)]

    def _aliased(self, text: str) -> str:
        return self.unquoted(self._guarded.sub(lambda found: self._alias(found[0]), text))

    def _alias(self, token: str) -> str:
        return f"{self._key}c{self._ids[token]}@"

    @cached_property
    def _spelling(self) -> tuple[Any, dict[int, int]]:
        """A copy of the tokenizer that knows control tokens only by aliases, and their real ids.

        Cutting the text at control tokens would not do: SentencePiece adds a space to each piece.
        """
        from tokenizers import AddedToken, Tokenizer

        copy = Tokenizer.from_str(self._backend.to_str())
        copy.add_special_tokens([each.content for each in self._tokens.values()])
        copy.encode_special_tokens = True
        aliases = {
            index: AddedToken(
                self._alias(each.content),
                lstrip=each.lstrip,
                rstrip=each.rstrip,
                normalized=each.normalized,
            )
            for index, each in self._tokens.items()
        }
        copy.add_tokens(list(aliases.values()))
        ids = copy.get_vocab()
        return copy, {ids[each.content]: index for index, each in aliases.items()}
