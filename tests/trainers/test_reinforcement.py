import math
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

from runner.attention import Attention
from runner.dataset import Dataset
from runner.decoders import Decoder
from runner.encoders import SentenceEncoder
from runner.errors import SettingError
from runner.evaluators import WER, GLEUEvaluator
from runner.feeding._corpus import Corpus
from runner.graph import Graph
from runner.graph._graph import fields_of
from runner.runners import GreedyRunner
from runner.search._decoding import token_log_probs
from runner.trainers import (
    GenericTrainer,
    ReinforceObjective,
    SelfCriticalObjective,
    sentence_bleu,
    sentence_gleu,
)
from runner.vocabulary import END, PAD, Vocabulary
from tests.support import (
    VOCABULARY,
    adam,
    assert_padding_changes_nothing,
    compute,
    fit,
    reversal,
    sentences,
)

GLEU = GLEUEvaluator()


def model(length=3, vocabulary=VOCABULARY):
    encoder = SentenceEncoder(VOCABULARY, "source", 12, 12)
    options = {"embedding_size": 12, "rnn_size": 24, "attentions": [Attention(encoder)]}
    return Decoder([encoder], vocabulary, "target", length, **options)


def reward_after(objective, data, steps, rate):
    trainer = GenericTrainer([objective]).configure(optimizer=adam(rate), max_grad_norm=1.0)
    outputs, _ = fit(trainer, [GreedyRunner("out", objective.decoder)], data, data, steps)
    return GLEU(outputs["out"], data["target"])


@pytest.mark.parametrize(
    "make",
    [
        partial(ReinforceObjective, reward_function=GLEU, sample_size=4, subtract_baseline=True),
        partial(ReinforceObjective, reward_function=GLEU, sample_size=4, normalize=True, alpha=0.5),
        partial(SelfCriticalObjective, reward_function=sentence_gleu, sampled=True),
    ],
)
def test_the_reward_rises(make):
    data, objective = reversal(64, longest=1), make(model(1))
    before = reward_after(objective, data, 1, 0.0)
    assert reward_after(objective, data, 50, 1e-2) > before + 0.3


def test_an_error_rate_is_a_negative_reward():
    objective = ReinforceObjective(model(), WER, subtract_baseline=True)
    reward_after(objective, reversal(8), 1, 0.0)
    assert objective.baseline < 0


def test_the_self_critical_loss_favours_a_better_greedy_output():
    decoder, data = model(5), reversal(6, shortest=0)

    def sum_of_ids(references, outputs):
        return outputs.sum(axis=0)

    objective = SelfCriticalObjective(decoder, sum_of_ids)
    nodes = [objective.loss, decoder, decoder.decoded, decoder.targets]
    loss, decoding, greedy, targets = compute(nodes, data)
    with torch.no_grad():
        forced = (decoder.logits(decoding.force(targets))[..., 2:].argmax(2) + 2) * (targets != PAD)
        advantages = (greedy.sum(1) - forced.sum(1)) * ~decoding.empty
        expected = -(advantages * token_log_probs(decoding, greedy).sum(1)).sum()
    assert advantages.any()
    assert float(loss.total) == pytest.approx(float(expected), rel=1e-4)
    assert_padding_changes_nothing(objective.loss, data)
    with pytest.raises(SettingError, match="not an evaluator"):
        SelfCriticalObjective(decoder, GLEU)


def test_the_baseline_moves_only_in_training_and_can_be_restored():
    seen = []

    def reward(outputs, references):
        seen.extend(references)
        return len(references[0])

    decoder = model(5, Vocabulary(["a@@", "b"]))
    objective = ReinforceObjective(decoder, reward, subtract_baseline=True, sample_size=2)
    data = Dataset("d", {"source": ["a", "b"], "target": ["a@@ b", "b b b"]})
    batch = Corpus(data, fields_of([objective.loss])).take([0, 1])
    graph = Graph([objective.loss])
    with torch.no_grad():
        graph.eval()(batch, [objective.loss])
    assert seen == [["ab"], ["ab"], ["b"] * 3, ["b"] * 3]
    saved = objective.state_dict()
    with torch.autocast("cpu", torch.bfloat16):
        graph.train()(batch, [objective.loss])
    assert objective.baseline == 2
    objective.load_state_dict(saved)
    assert objective.baseline == 0


def test_ce_smoothing_adds_the_cost():
    decoder = model()
    objective = ReinforceObjective(decoder, GLEU, ce_smoothing=0.5, weight=3)
    terms = [(each.loss, each.weight) for each in GenericTrainer([objective]).objectives]
    assert terms == [(objective.loss, 3), (decoder.cost, 1.5)]


def test_a_resumed_run_keeps_the_baseline(project):
    project.append(
        "[rl]\nclass=trainers.rl_trainer.rl_objective\ndecoder=<decoder>\n"
        "reward_function=evaluators.ROUGE_1\nsubtract_baseline=True"
    )
    project.edit("CrossEntropyTrainer\ndecoders=[<decoder>]", "GenericTrainer\nobjectives=[<rl>]")
    project.experiment("max_steps=4", 'output="whole"').train()
    project.experiment("max_steps=2").train()
    project.experiment("max_steps=4").train(resume=True)
    torch.testing.assert_close(project.weights(), project.weights("whole"), rtol=0, atol=0)


def test_sentence_rewards_match_their_formulas():
    def ngrams(tokens, order):
        return Counter(tuple(tokens[i : i + order]) for i in range(len(tokens) - order + 1))

    def ids(texts):
        rows = [[*VOCABULARY.encode(each), END, 5, *[PAD] * 9][:11] for each in texts]
        return np.array(rows).T

    references = sentences(60, 1, longest=9)
    outputs = [*sentences(57, 2, shortest=0, longest=9), *references[57:]]
    bleus, gleus = [], []
    for reference, output in zip(references, outputs, strict=True):
        shared = [(ngrams(output, n) & ngrams(reference, n)).total() for n in range(1, 5)]
        made, wanted = ([ngrams(x, n).total() for n in range(1, 5)] for x in (output, reference))
        gleus.append(sum(shared) / max(sum(made), sum(wanted)))
        precision = math.prod((shared[n] + (n > 0)) / (made[n] + (n > 0) or 1) for n in range(4))
        bleus.append(precision**0.25 * min(1, math.exp(1 - len(reference) / (len(output) or 1))))
    assert sentence_bleu(ids(references), ids(outputs)) == pytest.approx(bleus, abs=1e-5)
    assert sentence_gleu(ids(references), ids(outputs)) == pytest.approx(gleus, abs=1e-5)


@pytest.mark.parametrize("make", [ReinforceObjective, SelfCriticalObjective])
def test_searching_first_cuts_no_gradient_under_autocast(make):
    loss = make(model(), GLEU if make is ReinforceObjective else sentence_gleu).loss
    graph = Graph([loss])
    batch = Corpus(Dataset("d", reversal(8)), fields_of([loss])).take(range(8))
    with torch.autocast("cpu", torch.bfloat16):
        (value,) = graph(batch, [loss])
    value.total.backward()
    assert [name for name, each in graph.named_parameters() if each.grad is None] == []
