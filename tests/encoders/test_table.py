import math
import random

import numpy as np
import pytest
import torch
from sklearn.utils.class_weight import compute_class_weight

from runner import vocabulary
from runner.dataset import Dataset
from runner.decoders import Classifier, SequenceRegressor
from runner.encoders import BagEncoder, TableEncoder
from runner.errors import SettingError
from runner.feeding import Corpus
from runner.graph import Graph, fields_of
from runner.run_folder.weights import Weights
from runner.runners import GreedyRunner, ProbabilityRunner, RegressionRunner
from runner.schedules import LinearDecay
from runner.trainers import CrossEntropyTrainer
from tests.support import adam, assert_padding_changes_nothing, compute, fit, sentences


def houses(count, seed):
    """Prices of about a million that follow a wave, a category and whether a cell is empty."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        area, town, has_gap = draw.uniform(0, 6e5), draw.choice("ab"), draw.random() < 0.2
        wave = 2 if has_gap else math.sin(area / 1e5)
        rows.append(["" if has_gap else str(area), town, 1e6 + 1e5 * (wave + (town == "a"))])
    return dict(zip(["area", "town", "price"], map(list, zip(*rows, strict=True)), strict=True))


def encoder_of(data, **options):
    columns = vocabulary.columns([Dataset("train", data)], ["area"], ["town"], **options)
    return TableEncoder(columns)


def trained(decoder, runners, train, test, steps=200):
    trainer = CrossEntropyTrainer([decoder])
    trainer.configure(optimizer=adam(), schedule=LinearDecay(10))
    return fit(trainer, runners, train, test, steps)


def test_it_learns_from_unscaled_numbers_with_gaps():
    train, test = houses(600, 0), houses(100, 1)
    decoder = SequenceRegressor([encoder_of(train, bins=16)], "price", [32])
    outputs, metrics = trained(decoder, [RegressionRunner("price", decoder)], train, test)
    error = np.mean((np.ravel(outputs["price"]) - test["price"]) ** 2)
    assert error < 0.01 * np.var(test["price"])
    assert metrics["price/mse"] == pytest.approx(error, rel=1e-3)
    assert float(decoder.scaling.mean) == pytest.approx(np.mean(train["price"]))


def test_a_vector_is_interpolated_between_the_edges():
    encoder = encoder_of({"area": ["0", "10", "100"], "town": ["a"] * 3})
    torch.nn.init.normal_(encoder.numbers.weight)
    areas = ["0", "10", "100", "2.5", "55", "-7", "1e30", "NA"]
    (vectors,) = compute([encoder], {"area": areas, "town": ["a"] * 8})
    low, middle, high, *others = vectors
    expected = [0.75 * low + 0.25 * middle, (middle + high) / 2, low, high, middle]
    torch.testing.assert_close(torch.stack(others), torch.stack(expected))


def test_categories_are_read_alike_and_unseen_ones_are_neutral():
    encoder = encoder_of({"area": [1, 2] * 3, "town": ["1", "1", "?", "", "New York", "New York"]})
    towns = ["1.0", 1, "NA", None, ["New", "York"], " New  York", "Oslo", "Rome"]
    (vectors,) = compute([encoder], {"area": [1] * 8, "town": towns})
    assert torch.equal(vectors[::2], vectors[1::2]) and len(vectors.unique(dim=0)) == 4
    assert not vectors[-1].any()


def test_a_common_value_leaves_bins_for_the_others_and_they_are_stored(tmp_path):
    data = {"area": [0] * 9000 + list(range(1, 1001)), "town": ["a"] * 10_000}
    columns = encoder_of(data, bins=10).vocabulary
    assert len(columns.edges["area"]) >= 10
    columns.save(tmp_path / "columns.json")
    loaded = vocabulary.load(str(tmp_path / "columns.json"))
    assert (loaded.fingerprint, loaded.edges) == (columns.fingerprint, columns.edges)


def test_a_word_among_numbers_is_an_error():
    with pytest.raises(
        SettingError, match="column 'area' of 'train': expected a number, found 'big'"
    ):
        encoder_of({"area": ["1", "big"], "town": ["a", "a"]})


def test_weights_of_format_1_have_unscaled_targets():
    data = houses(20, 0)
    decoder = SequenceRegressor([encoder_of(data)], "price")
    graph = Graph([decoder.cost])
    (before,) = compute([decoder], data, graph=graph)
    stored = {k: v.clone() for k, v in Weights.of(graph).tensors.items() if "scaling" not in k}
    corpus = Corpus(Dataset("train", data), fields_of([decoder.cost]))
    decoder.learn_from(corpus)
    assert not torch.equal(compute([decoder], data, graph=graph)[0], before)
    Weights(stored, {}, format=1).load_into(graph)
    decoder.learn_from(corpus)  # Loaded weights keep their scale.
    assert torch.equal(compute([decoder], data, graph=graph)[0], before)


def bag_classifier(data, **options):
    learnt = [Dataset("train", data)]
    encoder = BagEncoder(vocabulary.from_dataset(learnt, ["text"]), "text", 16, token_dropout=0)
    return Classifier([encoder], vocabulary.labels(learnt, ["label"]), "label", **options)


def test_several_labels_are_learnt():
    def task(count):
        texts = sentences(count, count)
        return {"text": texts, "label": [[f"has {x}" for x in "ab" if x in each] for each in texts]}

    decoder, test = bag_classifier(task(300), multi_label=True), task(40)
    assert_padding_changes_nothing(decoder.cost, test)
    runners = [GreedyRunner("label", decoder), ProbabilityRunner("sure", decoder)]
    outputs, _ = trained(decoder, runners, task(300), test)
    assert outputs["label"] == test["label"] and [] in test["label"]
    assert [[x for x in each if each[x] > 0.5] for each in outputs["sure"]] == test["label"]


@pytest.mark.parametrize("weights", ["balanced", {"yes": 3}])
def test_class_weights_are_those_of_torch_and_scikit_learn(weights):
    data = {"text": sentences(12), "label": ["yes", "no", "no", "no"] * 3}
    decoder = bag_classifier(data, class_weights=weights)
    decoder.learn_from(Corpus(Dataset("train", data), fields_of([decoder.cost])))
    logits, cost, plain = compute([decoder, decoder.cost, decoder.train_loss], data)
    targets = torch.tensor([label == "yes" for label in data["label"]]).long()
    balanced = compute_class_weight("balanced", classes=np.arange(2), y=targets.numpy())
    by_class = torch.tensor([1, 1, *balanced]).float()[[0, 2, 3]]  # <unk> comes first.
    expected = torch.nn.functional.cross_entropy(logits[:, 3:], targets + 1, by_class)
    torch.testing.assert_close(cost.total / cost.size, expected)
    unweighted = torch.nn.functional.cross_entropy(logits[:, 3:], targets + 1)
    torch.testing.assert_close(plain.total / plain.size, unweighted)
