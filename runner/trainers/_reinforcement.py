"""Objectives that raise a reward of the decoder's own outputs."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from runner.arguments import NonNegativeFloat, PositiveFloat, PositiveInt
from runner.decoders import AutoregressiveDecoder
from runner.errors import Problem, Setting, SettingError
from runner.evaluators import Evaluator, GLEUEvaluator
from runner.graph import Fetch, Loss
from runner.search import Decoding, sample, token_log_probs
from runner.trainers._objectives import CostObjective, Objective, Weight
from runner.vocabulary import SpecialIds, Vocabulary


class ReinforceObjective(Objective):
    """REINFORCE: for each example, the sum over samples of -(reward - baseline) * log p.

    Args:
        decoder: What draws the samples.
        reward_function: An evaluator, which gets one sample and its reference, with `@@ ` removed.
            From a pretrained model it gets exact texts. If lower is better for it, the reward is
            its negative.
        subtract_baseline: Use the mean of all rewards so far as the baseline, and not 0.
        normalize: Replace log p by the softmax of `alpha` * log p over an example's samples,
            as minimum risk training does.
        temperature: Divides the logits while samples are drawn.
        ce_smoothing: Add the decoder's cost, times this.
        alpha: See `normalize`.
        sample_size: How many samples an example gets.
        weight: Multiplies it all; None means 1.
    """

    _label = "reinforce"

    def __init__(
        self,
        decoder: AutoregressiveDecoder,
        reward_function: Evaluator | Callable[[list[Any], list[Any]], float],
        subtract_baseline: bool = False,
        normalize: bool = False,
        temperature: PositiveFloat = 1.0,
        ce_smoothing: NonNegativeFloat = 0.0,
        alpha: PositiveFloat = 1.0,
        sample_size: PositiveInt = 1,
        weight: Weight | None = None,
    ) -> None:
        loss = Fetch(self._loss, decoding=decoder, targets=decoder.targets)
        super().__init__(decoder, loss, weight)
        if normalize and sample_size == 1:
            message = "normalised over one sample, the reward has no gradient"
            raise SettingError(message, "normalize", hint="set sample_size to 2 or more")
        if alpha != 1 and not normalize:
            message = "this has no effect without normalize=True"
            decoder.warnings.append(Problem(message, Setting(self, "alpha"), severity="warning"))
        self._decoder, self.reward_function = decoder, reward_function
        self.subtract_baseline, self.normalize = subtract_baseline, normalize
        self.temperature, self.alpha, self.sample_size = temperature, alpha, sample_size
        self._reward_sum, self._reward_count = 0.0, 0
        if ce_smoothing:
            # The cost is a mean over tokens and ours one over examples, so it is a separate term.
            self.companions = [CostObjective(decoder, ce_smoothing * self.weight)]

    @property
    def baseline(self) -> float:
        """What is subtracted from each reward."""
        return self._reward_sum / max(self._reward_count, 1)

    def state_dict(self) -> dict[str, Any]:
        return {"reward_sum": self._reward_sum, "reward_count": self._reward_count}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.subtract_baseline:
            self._reward_sum, self._reward_count = state["reward_sum"], state["reward_count"]

    def _loss(self, decoding: Decoding, targets: Tensor) -> Loss:
        rows = torch.arange(len(targets), device=targets.device).repeat_interleave(self.sample_size)
        decoding = decoding.select(rows, rows)
        samples = sample(decoding, self._decoder.max_output_len, self.temperature).tokens[:, 0]
        rewards = list(map(self._reward, samples.tolist(), targets[rows].tolist()))
        if self.subtract_baseline and torch.is_grad_enabled():
            self._record(rewards)
        # An empty input always gets an empty output, so there is nothing to learn from it.
        advantages = (torch.tensor(rewards, device=rows.device) - self.baseline) * ~decoding.empty
        if self.normalize:
            log_probs = token_log_probs(decoding, samples).sum(dim=1).view(len(targets), -1)
            total = -((self.alpha * log_probs).softmax(dim=1).flatten() * advantages).sum()
        else:
            total = _weighted_xent(self._decoder, decoding, samples, advantages)
        return Loss(total, len(targets))

    def _reward(self, output: list[int], reference: list[int]) -> float:
        score = float(self.reward_function([self._words(output)], [self._words(reference)]))
        return -score if getattr(self.reward_function, "higher_is_better", True) is False else score

    def _words(self, ids: list[int]) -> Any:
        tokens = self._decoder.vocabulary.decode(
            [id_ for id_ in ids if id_ != self._decoder.pad_id]
        )
        if isinstance(tokens, str):  # A pretrained model's text stays exact, as in a validation.
            return tokens
        return " ".join(tokens).replace("@@ ", "").split()

    def _record(self, rewards: list[float]) -> None:
        """Add the rewards of all workers to the baseline."""
        sums = torch.tensor([sum(rewards), len(rewards)], dtype=torch.float64)
        if distributed.is_available() and distributed.is_initialized():
            distributed.all_reduce(sums)
        self._reward_sum += float(sums[0])
        self._reward_count += int(sums[1])


class SelfCriticalObjective(Objective):
    """The mean cross-entropy of the decoder's own output, weighted by that output's advantage.

    By default the output is the greedy one, and its advantage is its reward less that of the
    likeliest tokens under teacher forcing. That never explores, so it needs a `CostObjective`
    beside it.

    Args:
        decoder: What it trains.
        reward_function: Maps references and outputs, as NumPy ids [time, batch], to [batch];
            such as `sentence_bleu` or `sentence_gleu`.
        weight: None means 1.
        sampled: Draw the output, and subtract the reward of the greedy one, as Rennie et al.
            (2017) do. This raises the reward by itself.
    """

    _label = "self_critical"

    def __init__(
        self,
        decoder: AutoregressiveDecoder,
        reward_function: Callable[[np.ndarray, np.ndarray], np.ndarray],
        weight: Weight | None = None,
        sampled: bool = False,
    ) -> None:
        if isinstance(reward_function, Evaluator):
            message = "this needs a function of ids, not an evaluator"
            hint = "use trainers.sentence_bleu or trainers.sentence_gleu"
            raise SettingError(message, "reward_function", hint=hint)
        loss = Fetch(self._loss, decoding=decoder, targets=decoder.targets, greedy=decoder.decoded)
        super().__init__(decoder, loss, weight)
        if reward_function in (sentence_bleu, sentence_gleu):
            reward_function = partial(reward_function, special=decoder.vocabulary.special)
        self._decoder, self.reward_function, self.sampled = decoder, reward_function, sampled

    def _loss(self, decoding: Decoding, targets: Tensor, greedy: Tensor) -> Loss:
        if self.sampled:
            outputs, rivals = sample(decoding, self._decoder.max_output_len).tokens[:, 0], greedy
        else:
            outputs, rivals = greedy, self._forced(decoding, targets)
        advantages = self._rewards(targets, outputs) - self._rewards(targets, rivals)
        total = _weighted_xent(self._decoder, decoding, outputs, advantages * ~decoding.empty)
        return Loss(total, (outputs != self._decoder.pad_id).sum())

    @torch.no_grad()
    def _forced(self, decoding: Decoding, targets: Tensor) -> Tensor:
        """The likeliest token at each position while the decoder reads the reference."""
        logits = self._decoder.logits(decoding.force(targets))
        logits[..., list(decoding.banned)] = -math.inf
        return logits.argmax(dim=2).masked_fill(
            targets == self._decoder.pad_id, self._decoder.pad_id
        )

    def _rewards(self, targets: Tensor, outputs: Tensor) -> Tensor:
        given = self.reward_function(targets.T.numpy(force=True), outputs.T.numpy(force=True))
        rewards = torch.as_tensor(given, dtype=torch.float32, device=targets.device)
        if rewards.shape != (len(targets),):
            message = f"this gives shape {list(rewards.shape)} for {len(targets)} examples"
            raise SettingError(message, Setting(self, "reward_function"))
        return rewards


def _weighted_xent(
    decoder: AutoregressiveDecoder, decoding: Decoding, outputs: Tensor, weights: Tensor
) -> Tensor:
    scales = weights[:, None] * (outputs != decoder.pad_id)
    return decoder.cross_entropy(decoding.force(outputs), outputs, scales)


def sentence_bleu(
    references: np.ndarray, hypotheses: np.ndarray, special: SpecialIds = Vocabulary.special
) -> np.ndarray:
    """The BLEU of each column of ids [time, batch], from 0 to 1, with add-one smoothing.

    Args:
        references: The ids of the references. Each column is read up to `</s>`.
        hypotheses: The ids of the outputs, likewise.
        special: The vocabulary's special ids. `SelfCriticalObjective` passes its decoder's.
    """
    from sacrebleu.metrics import BLEU

    metric = BLEU(tokenize="none", smooth_method="add-k", smooth_value=1, effective_order=True)
    scores = [
        metric.sentence_score(" ".join(output), [" ".join(reference)]).score / 100
        for reference, output in _pairs(references, hypotheses, special)
    ]
    return np.array(scores, np.float32)


def sentence_gleu(
    references: np.ndarray, hypotheses: np.ndarray, special: SpecialIds = Vocabulary.special
) -> np.ndarray:
    """The lesser of 1- to 4-gram precision and recall for each column of ids [time, batch].

    Args:
        references: The ids of the references. Each column is read up to `</s>`.
        hypotheses: The ids of the outputs, likewise.
        special: The vocabulary's special ids. `SelfCriticalObjective` passes its decoder's.
    """
    gleu = GLEUEvaluator()
    scores = [
        gleu([output], [reference]) for reference, output in _pairs(references, hypotheses, special)
    ]
    return np.array(scores, np.float32)


def _pairs(
    references: np.ndarray, hypotheses: np.ndarray, special: SpecialIds
) -> Iterator[tuple[list[str], list[str]]]:
    """Each reference and its output, with the ids written as words."""

    def words(column: list[int]) -> list[str]:
        ids = takewhile(lambda id_: id_ != special.end, column)
        return [str(id_) for id_ in ids if id_ != special.pad]

    return zip(map(words, references.T.tolist()), map(words, hypotheses.T.tolist()), strict=True)
