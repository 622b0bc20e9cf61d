import copy

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from runner.dataset import Dataset
from runner.decoders import Classifier, EmbeddingsLabeler, SequenceLabeler, SequenceRegressor
from runner.encoders import (
    AttentiveEncoder,
    EmbeddedSequence,
    RecurrentEncoder,
    SentenceEncoder,
    SequenceSplitter,
    StatefulFiller,
    TemporalFiller,
    TransformerEncoder,
)
from runner.errors import RunnerError, SettingError
from runner.evaluators import MSE
from runner.feeding._corpus import Corpus
from runner.graph import Graph
from runner.graph._graph import fields_of
from runner.runners import (
    GreedyRunner,
    LabelRunner,
    LogitsRunner,
    PerplexityRunner,
    RegressionRunner,
    XentRunner,
)
from runner.trainers import CrossEntropyTrainer
from runner.vocabulary import UNKNOWN, Vocabulary, labels
from tests.support import (
    LETTERS,
    VOCABULARY,
    accuracy_after_training,
    adam,
    assert_padding_changes_nothing,
    compute,
    fit,
    sentences,
)


def task(answer, count, seed=0, **lengths):
    source = sentences(count, seed, **lengths)
    return {"source": source, "target": list(map(answer, source))}


def first(tokens):
    return tokens[:1] or ["a"]


def following(tokens):
    return [*tokens[1:], "a"][: len(tokens)]


def count_of_a(tokens):
    return [str(tokens.count("a"))]


def encoder(**options):
    return RecurrentEncoder(EmbeddedSequence(VOCABULARY, "source", 16, **options), [16])


def classifier():
    return Classifier([encoder(), encoder()], VOCABULARY, "target", [16], dropout=0.0)


def labeler(*encoders, **options):
    return SequenceLabeler(VOCABULARY, "target", list(encoders) or [encoder()], **options)


def embeddings_labeler(**options):
    states = encoder(add_start_symbol=True)
    return EmbeddingsLabeler([states], states.input_sequence, "target", hidden_dim=24, **options)


def singular():
    return SequenceLabeler(
        VOCABULARY, "target", encoder=SentenceEncoder(VOCABULARY, "source", 9, 16)
    )


def regressor(**options):
    return SequenceRegressor([encoder()], "target", [16], **options)


def outputs(runner, data):
    return runner.outputs(*compute([runner.fetch], data))


LABELLING = [
    (classifier, first),
    (labeler, following),
    (embeddings_labeler, following),
    (singular, following),
]


@pytest.mark.parametrize(("make", "answer"), LABELLING)
def test_learns(make, answer):
    decoder = make()
    data = task(answer, 300, longest=3), task(answer, 50, 1, longest=3)
    assert accuracy_after_training(decoder, LabelRunner("out", decoder), *data, 130, 3e-2) > 0.9


def test_regressor_learns_and_logs_the_error_of_its_outputs():
    decoder, test = regressor(), task(count_of_a, 50, 1)
    trainer = CrossEntropyTrainer([decoder]).configure(optimizer=adam())
    found, metrics = fit(
        trainer, [RegressionRunner("out", decoder)], task(count_of_a, 300), test, 70
    )
    errors = [(x - float(y)) ** 2 for (x,), (y,) in zip(found["out"], test["target"], strict=True)]
    assert metrics["out/mse"] == pytest.approx(sum(errors) / 50, rel=1e-4)
    assert metrics["out/mse"] < 0.05


@pytest.mark.parametrize(("make", "answer"), [*LABELLING, (regressor, count_of_a)])
def test_padding_and_precision_change_little(make, answer):
    cost, data = make().cost, task(answer, 8)
    data["source"][3], data["target"][3] = [], answer([])
    assert_padding_changes_nothing(cost, data)
    (exact,) = compute([cost], data)
    with torch.autocast("cpu", torch.bfloat16):
        (reduced,) = compute([cost], data)
    assert float(reduced.total) == pytest.approx(float(exact.total), rel=0.05)


@pytest.mark.parametrize(("make", "answer"), LABELLING[:3])
def test_an_ensemble_averages_probabilities(make, answer):
    decoder = make()
    graph = Graph([decoder.logits])
    other = graph.replica()
    for parameter in other.parameters():
        parameter.detach().normal_(std=0.3)
    batch = Corpus(Dataset("d", task(answer, 4)), fields_of([decoder])).take(range(4))
    (together,) = graph(batch, [decoder.logits], [other])
    (one,) = graph(batch, [decoder.logits])
    graph.load_state_dict(copy.deepcopy(other.state_dict()))
    (two,) = graph(batch, [decoder.logits])
    assert_close(together.exp(), (one.softmax(-1) + two.softmax(-1)) / 2)


@pytest.mark.parametrize("make", [classifier, labeler])
def test_reserved_symbols_are_never_predicted(make):
    decoder = make()
    decoder.output.bias.detach()[:5] = torch.tensor([900.0, 900, 900, 0, 90])
    assert outputs(GreedyRunner("out", decoder), {"source": [["b"]]}) == [["a"]]


@pytest.mark.parametrize(("label", "message"), [([], "no label"), (["</s>"], "reserved")])
def test_a_classifier_refuses_examples_without_a_label(label, message):
    with pytest.raises(SettingError, match=f"example 2 .*{message}"):
        compute([classifier().cost], {"source": [["a"], ["b"]], "target": [["a"], label]})


def test_labels_have_no_length_are_never_hidden_and_are_counted_if_unknown():
    rare = Vocabulary(LETTERS, singletons=LETTERS, unk_sample_prob=0.9)
    fields = [
        Classifier([encoder()], rare, "target").targets,
        SequenceLabeler(rare, "target", [encoder()]).targets,
    ]
    corpus = Corpus(Dataset("d", {"target": [["a"], ["z"], ["b"]]}), fields)
    batch = next(corpus.windows()).collate(fields, noise=lambda *_: pytest.fail("hidden"))
    assert batch[fields[0]].tolist() == [4, UNKNOWN, 5]
    assert list(batch.lengths) == fields[1:]
    assert [(x.unknown, x.first_unknown) for x in corpus.statistics().values()] == [(1, 1)] * 2


def test_logits_runner():
    decoder, data = classifier(), {"source": [["a", "b"]]}

    def numbers(**options):
        ((token,),) = outputs(LogitsRunner("out", decoder, **options), data)
        return torch.tensor([float(each) for each in token.split(",")])

    assert_close(numbers(), numbers(normalize=False).softmax(0))
    assert len(numbers()) == len(VOCABULARY)
    assert numbers(pick_value="b") == numbers(pick_index=5) == numbers()[5]
    for options in {"pick_value": "z"}, {"pick_index": 10}, {"pick_value": "a", "pick_index": 0}:
        with pytest.raises(SettingError):
            numbers(**options)


FRAMED = {"add_start_symbol": True, "add_end_symbol": True, "max_length": 4}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[0, 4, 5, 0, 0], [0, 4, 0, 6, 7]]),
        ({"add_start_symbol": True, "add_end_symbol": True}, [[1, 4, 5, 2, 0], [1, 4, 0, 6, 7]]),
        ({"max_output_len": 1}, [[0, 4, 0, 0, 0], [0, 4, 0, 0, 0]]),
    ],
)
def test_labels_follow_the_symbols_and_the_cut_of_the_input(options, expected):
    decoder = labeler(encoder(**FRAMED), **options)
    decoder.output.bias.detach()[UNKNOWN] = -99
    data = {"source": ["a b", "a b c d e f"], "target": ["a b", "a <pad> c d e f"]}
    targets, logits, cost = compute([decoder.targets, decoder.logits, decoder.cost], data)
    assert targets.tolist() == expected
    naive = -logits.log_softmax(2).gather(2, targets[..., None])[targets != 0]
    assert (float(cost.total), cost.size) == (pytest.approx(float(naive.sum())), len(naive))
    xents = outputs(XentRunner("x", decoder), data)
    assert [*xents[0], *xents[1]] == pytest.approx(naive[:, 0].tolist())
    perplexities = [float(torch.tensor(each).mean().exp()) for each in xents]
    assert outputs(PerplexityRunner("p", decoder), data) == pytest.approx(perplexities)

    short, long = outputs(LabelRunner("out", decoder), data)
    assert len(short) == 2
    assert long == [*VOCABULARY.decode(logits[1, 1:, 3:].argmax(1) + 3), "<unk>", "<unk>"]


def crossing():
    own, other = (EmbeddedSequence(VOCABULARY, each, 8) for each in ("source", "other"))
    return TransformerEncoder(own, 8, 1, 2, input_for_cross_attention=other, n_cross_att_heads=2)


@pytest.mark.parametrize(
    ("make", "per_token"),
    [
        (lambda: encoder(**FRAMED), 1),
        (lambda: SequenceSplitter(encoder(**FRAMED), 2), 2),
        (lambda: RecurrentEncoder(TemporalFiller("frames", 1), [4]), 1),
        (crossing, 1),
    ],
)
def test_the_check_compares_labels_with_tokens(make, per_token):
    def train(tokens):
        decoder = labeler(make())
        data = {"source": ["a", "a b", "a b c"] * 2, "other": ["a b c d"] * 6}
        data["frames"] = [[0.0], [0.0, 1.0], [0.0, 1.0, 2.0]] * 2
        data["target"] = [["a"] * per_token * each for each in (1, 2, 3, 1, tokens, 3)]
        return fit(CrossEntropyTrainer([decoder]), [LabelRunner("out", decoder)], data, data, 1)[0]

    assert [len(each) / per_token for each in train(2)["out"]] == [1, 2, 3] * 2
    with pytest.raises(RunnerError, match="example 5 of 'train'"):
        train(1)


def test_encoders_that_cannot_be_labelled_are_refused():
    with pytest.raises(SettingError, match="a state for each token"):
        labeler(AttentiveEncoder(encoder(), 4, 2))
    with pytest.raises(SettingError, match="1 and 2 states"):
        labeler(encoder(), SequenceSplitter(encoder(), 2))
    with pytest.raises(SettingError, match="not both"):
        labeler(encoder(), encoder=encoder())


def test_the_singular_encoder_is_read_with_its_embeddings():
    assert singular().output.in_features == 2 * 16 + 9


@pytest.mark.parametrize("trains", [True, False])
def test_train_embeddings_decides_the_gradient_of_words_that_are_not_read(trains):
    decoder = embeddings_labeler(train_embeddings=trains)
    data = Dataset("d", {"source": ["a"], "target": ["b"]})
    batch = Corpus(data, fields_of([decoder.cost])).take([0])
    Graph([decoder.cost])(batch, [decoder.cost])[0].total.backward()
    assert bool(decoder.embedded_sequence.tables[0].weight.grad[5].any()) == trains


def test_regression_targets():
    assert compute([regressor().targets], {"target": ["1.5", [3]]})[0].tolist() == [[1.5], [3]]
    assert compute([regressor(dimension=2).targets], {"target": ["1 2"]})[0].tolist() == [[1, 2]]
    for bad in "", "many", "nan", "1 234", "1,5", "12 kg", [1, 2]:
        with pytest.raises(SettingError, match="example 2"):
            compute([regressor().targets], {"target": ["1", bad]})


def test_a_regressor_keeps_its_precision_under_bfloat16():
    decoder = SequenceRegressor([StatefulFiller(1, "year")], "target", [8])
    data, nodes = {"year": [2017.0, 2019.0], "target": [1234.5, 1236.5]}, [decoder, decoder.cost]
    exact, exact_cost = compute(nodes, data)
    with torch.autocast("cpu", torch.bfloat16):
        found, cost = compute(nodes, data)
    assert torch.equal(found, exact) and torch.equal(cost.total, exact_cost.total)
    assert found[0] != found[1]


@pytest.mark.parametrize("tags", [[1, -100], ["1", -100], np.array([1, -100]), "1 -100"])
def test_minus_100_is_ignored_however_it_is_written(tags):
    data = {"source": ["a b"], "target": [tags]}
    vocabulary = labels([Dataset("d", data)], ["target"])
    assert vocabulary.words[4:] == ["1"]
    decoder = SequenceLabeler(vocabulary, "target", [encoder()])
    assert compute([decoder.targets], data)[0].tolist() == [[4, 0]]


def test_a_regressor_can_be_validated_by_its_squared_error():
    decoder, data = regressor(), task(count_of_a, 40)
    main = {"val_dataset": Dataset("validation", data), "evaluation": [("out", "target", MSE)]}
    trainer, runner = CrossEntropyTrainer([decoder]), RegressionRunner("out", decoder)
    metrics = fit(trainer, [runner], data, data, 1, **main)[1]
    assert metrics["out/MeanSquaredError"] == pytest.approx(metrics["out/mse"], rel=1e-4)
