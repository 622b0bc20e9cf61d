"""Checks that training can change what it must in a pretrained language model."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from runner.decoders import PretrainedDecoder
from runner.errors import Problem, Setting
from runner.feeding import Arrays, Corpus
from runner.pretrained import Answers, Context
from runner.training.plan import TrainingPlan

# A row of embeddings that is this near to zero or to the mean of all rows, as a share of a
# typical row's distance, has never been trained. That is how new and reserved tokens start.
_UNLEARNT = 0.02
_SAMPLED_ROWS = 2000
# Adding less than this share of a number to it changes nothing in float32.
_FLOAT32_STEP = 2.0**-25


def pretrained_weight_problems(plan: TrainingPlan) -> Iterator[Problem]:
    for part in plan.assembly.graph.parts:
        if isinstance(part, PretrainedDecoder) and plan.planned_steps != 0:
            for corpus in plan.corpora.values():
                yield from _frozen_token_problems(part, corpus)
            yield from _rounding_problems(plan, part)


def _frozen_token_problems(decoder: PretrainedDecoder, corpus: Corpus) -> Iterator[Problem]:
    """Tokens of the training data that the model does not know, and could not learn either."""
    tokenizer, model = decoder.tokenization.tokenizer, decoder.model
    added = np.array(sorted(tokenizer.added_tokens_decoder), np.int64)
    layers = (Context, model.get_input_embeddings()), (Answers, model.get_output_embeddings())
    for kind, layer in layers:
        unlearnt = [each for each in added.tolist() if each >= decoder.pad_id]
        unlearnt += _unlearnt_rows(decoder, layer, added[added < decoder.pad_id].tolist())
        # An answer's tokens are read too, once they are written.
        kinds = (Context, Answers) if kind is Context else (Answers,)
        if found := _first_use(corpus, decoder, kinds, unlearnt):
            token_id, series, index = found
            token = tokenizer.convert_ids_to_tokens(token_id)
            state = "missing" if token_id >= decoder.pad_id else "frozen"
            hint = f'add new_tokens=["{token}"] to [{decoder.name}], and any others like it'
            if token_id in decoder.new_ids:
                hint = "leave the embeddings out of `freeze`"
            yield Problem(
                f"the model has never learnt the token '{token}', and its embedding is {state}",
                Setting(decoder, remark="the model is named here"),
                hint,
                location=corpus.dataset.locate(series, index),
            )
            return


@torch.no_grad()
def _unlearnt_rows(decoder: PretrainedDecoder, layer: Any, ids: list[int]) -> list[int]:
    """Those of these tokens whose row in the layer is untrained, and will stay so."""
    trained = [name for name, each in layer.named_parameters() if each.requires_grad]
    if not ids or any("trainable_tokens" not in name for name in trained):
        return []
    own = decoder.tuned_ids if trained else ()
    weight, config = layer.weight, decoder.model.config.get_text_config()
    if layer is decoder.model.get_input_embeddings() or getattr(
        config, "tie_word_embeddings", False
    ):
        # The padding's embedding is zero on purpose, and often serves as the end token too.
        ids = [each for each in ids if each != getattr(config, "pad_token_id", None)]
    sample = weight[:: max(1, len(weight) // _SAMPLED_ROWS)].float()
    mean = weight.mean(dim=0, dtype=torch.float32)
    typical = (sample - mean).norm(dim=1).median()
    rows = weight[ids].float()
    nearest = torch.minimum(rows.norm(dim=1), (rows - mean).norm(dim=1))
    is_blank = (nearest < _UNLEARNT * typical).tolist()
    return [
        each
        for each, blank in zip(ids, is_blank, strict=True)
        if (blank or each in decoder.new_ids) and each not in own
    ]


def _first_use(
    corpus: Corpus, decoder: PretrainedDecoder, kinds: tuple[type, ...], ids: list[int]
) -> tuple[int, str, int] | None:
    """The first of these tokens in the decoder's fields, with its series and its example."""
    fields = [
        field
        for field in corpus.fields
        if isinstance(field, kinds) and getattr(field, "tokenization") is decoder.tokenization  # noqa: B009
    ]
    if not ids or not fields:
        return None
    wanted = set(ids)
    for window in corpus.kept():
        for field in fields:
            column = window.columns[field]
            assert isinstance(column, Arrays)
            for row, index in zip(window.rows, window.indices.tolist(), strict=True):
                marked = column.arrays[row]
                if used := wanted.intersection(np.where(marked < 0, ~marked, marked).tolist()):
                    return min(used), field.series, index
    return None


@torch.no_grad()
def _rounding_problems(plan: TrainingPlan, decoder: PretrainedDecoder) -> Iterator[Problem]:
    """Trained weights are float32, so only a rate that is a slip of the exponent is too small."""
    own = set(map(id, decoder.parameters()))
    for trainer, parameters in plan.parameters.items():
        rate = trainer.optimizer.keywords.get("lr") if trainer.optimizer else None
        if not isinstance(rate, float) or not 0 < rate < 1e-7 or trainer.learning_rates:
            continue
        weights = [each for each in parameters.values() if id(each) in own]
        stuck = sum(int((each.abs() * _FLOAT32_STEP > rate).sum()) for each in weights)
        if stuck > 0.9 * sum(each.numel() for each in weights):
            message = f"updates of about {rate:g} would be rounded away, even in float32"
            hint = "whole models are usually tuned at about 1e-5"
            yield Problem(message, Setting(trainer.optimizer, "lr"), hint)
