"""A Hugging Face encoder with its tokenizer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from torch import Tensor

from runner._extras import require
from runner._storage import write_text
from runner.arguments import Fraction, PositiveInt
from runner.errors import Setting, SettingError
from runner.feeding import ExampleError, Field
from runner.feeding._padding import padded
from runner.graph import Encoded, SequencePart, VectorPart
from runner.nn import Dropout

# Marks a run folder's copy, which has the tokenizer and the architecture but no weights.
_WITHOUT_WEIGHTS = "weights-are-in-the-run"


@dataclass(frozen=True)
class _Pieces(Field):
    """An example is its number of words, each word's first piece or -1, and the pieces' ids."""

    tokenizer: Any
    limit: int
    cuts: bool

    def encode(self, examples: list[Any]) -> list[np.ndarray]:
        sentences = [each.split() if isinstance(each, str) else each for each in examples]
        for index, words in enumerate(sentences):
            if not isinstance(words, list | tuple) or not all(isinstance(w, str) for w in words):
                raise ExampleError(f"expected text, found {type(words).__name__}", index)
        options = {"truncation": True, "max_length": self.limit} if self.cuts else {}
        found = self.tokenizer(
            [list(each) or [""] for each in sentences],
            is_split_into_words=True,
            verbose=False,
            **options,
        )
        arrays = []
        for index, (words, ids) in enumerate(zip(sentences, found["input_ids"], strict=True)):
            if len(ids) > self.limit:
                message = f"it has {len(ids)} pieces, and the model reads at most {self.limit}"
                raise ExampleError(message, index, hint=f"set max_length={self.limit} to cut it")
            first = {word: at for at, word in reversed(list(enumerate(found.word_ids(index))))}
            starts = [first.get(word, -1) for word in range(len(words))]
            arrays.append(np.array([len(words), *starts, *ids], np.int32))
        return arrays

    def collate(self, encoded: list[np.ndarray]) -> tuple[Tensor, ...]:
        """The pieces and their mask, and the words' first pieces and their mask."""
        pieces = [each[1 + each[0] :] for each in encoded]
        starts = [each[1 : 1 + each[0]] for each in encoded]
        return (*padded(pieces, self.tokenizer.pad_token_id or 0), *padded(starts, -1))

    def length(self, encoded: np.ndarray) -> int:
        return int(encoded[0])


class PretrainedEncoder(SequencePart, VectorPart):
    """A Hugging Face encoder. It gives one state for each word: that of its first piece.

    Args:
        model: A name on the Hugging Face hub, or a folder. Code that comes with it is never run.
        data_id: A series of words. Its own tokenizer splits them further.
        trainable: Whether to tune it. The trainer's `learning_rates` can give it its own rate.
        pooling: Its vector is the mean of all pieces' states, or the first piece's (`[CLS]`).
        max_length: Cut examples to this many pieces; the words beyond get zeros. Without it, an
            example that is too long for the model is an error.
        dropout: Applies to its results.
    """

    def __init__(
        self,
        model: str,
        data_id: str,
        trainable: bool = True,
        pooling: Literal["mean", "first"] = "mean",
        max_length: PositiveInt | None = None,
        dropout: Fraction = 0.0,
    ) -> None:
        is_copy = Path(model, _WITHOUT_WEIGHTS).exists()
        tokenizer, network = _load(model, is_copy)
        positions = getattr(network.config, "max_position_embeddings", tokenizer.model_max_length)
        limit = min(tokenizer.model_max_length, positions)
        if (
            max_length is not None
            and not tokenizer.num_special_tokens_to_add() < max_length <= limit
        ):
            least = tokenizer.num_special_tokens_to_add() + 1
            raise SettingError(f"this model reads from {least} to {limit} pieces", "max_length")
        super().__init__(pieces=_Pieces(data_id, tokenizer, max_length or limit, bool(max_length)))
        if getattr(network, "pooler", None) is not None:
            network.pooler = None  # Nothing reads it.
        self.model, self._tokenizer = network.requires_grad_(trainable), tokenizer
        self.data_id, self.trainable, self.pooling = data_id, trainable, pooling
        self.needs_weights = is_copy
        self.size, self.size_source = network.config.hidden_size, Setting(self, "model")
        self.dropout = Dropout(dropout)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.model.train(mode and self.trainable)
        return self

    def forward(self, pieces: tuple[Tensor, ...]) -> Encoded:
        ids, real, starts, words = pieces
        states = self.model(input_ids=ids, attention_mask=real.long()).last_hidden_state
        if self.pooling == "first":
            output = states[:, 0]
        else:
            output = (states * real[..., None]).sum(dim=1) / real.sum(1, keepdim=True).clamp(min=1)
        aligned = states.gather(1, starts.clamp(min=0)[..., None].expand(-1, -1, self.size))
        return Encoded(
            self.dropout(aligned * (starts >= 0)[..., None]), words, self.dropout(output)
        )

    def save_assets(self, folder: Path) -> str:
        self._tokenizer.save_pretrained(folder)
        self.model.config.save_pretrained(folder)
        write_text(folder / _WITHOUT_WEIGHTS, "")
        return "model"


def _load(model: str, is_copy: bool) -> tuple[Any, Any]:
    transformers = require("transformers", "transformers")
    options = {"trust_remote_code": False}
    try:
        config = transformers.AutoConfig.from_pretrained(model, **options)
        if config.is_encoder_decoder:
            raise SettingError(f"'{model}' is an encoder with a decoder, not an encoder", "model")
        # Byte-level tokenizers need the space before a word, which splitting took away.
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            model, add_prefix_space=True, **options
        )
        if is_copy:
            return tokenizer, transformers.AutoModel.from_config(config, **options).float()
        return tokenizer, transformers.AutoModel.from_pretrained(model, **options).float()
    except SettingError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise SettingError(f"cannot load '{model}': {cause}", "model") from error
