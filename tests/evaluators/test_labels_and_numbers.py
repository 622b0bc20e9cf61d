import math

import numpy as np
import pytest
import seqeval.metrics
import sklearn.metrics
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from runner import evaluators as ev


def tagged(*tags):
    """Outputs and references of equal lengths. Their tags may come in an illegal order."""
    sentence = st.lists(st.tuples(*[st.sampled_from(tags)] * 2), min_size=1, max_size=8)
    return st.lists(sentence, min_size=1, max_size=4).map(
        lambda corpus: [[[pair[side] for pair in each] for each in corpus] for side in (0, 1)]
    )


@given(tagged("a", "b"))
def test_accuracies_are_those_of_scikit_learn(corpus):
    tokens = [[token for each in side for token in each] for side in corpus]
    assert ev.Accuracy(*corpus) == approx(sklearn.metrics.accuracy_score(*tokens))
    lines = [list(map(" ".join, side)) for side in corpus]
    assert ev.AccuracySeqLevel(*corpus) == approx(sklearn.metrics.accuracy_score(*lines))
    assert ev.SequenceError(*corpus) == approx(sklearn.metrics.zero_one_loss(*lines))


def test_accuracy_counts_missing_and_extra_tokens_as_wrong():
    assert ev.Accuracy(["a b c d", "x", ""], ["a z c", "x y y", "w"]) == 3 / 8
    masked = ev.AccuracyEvaluator(mask_symbol="<pad>")
    assert masked(["a", "a b c"], ["a <pad> b", "a <pad>"]) == 2 / 4


def test_accuracy_skips_masked_references_only():
    accuracy = ev.AccuracyEvaluator(mask_symbol="<pad>")
    assert accuracy(["a b <pad> d"], ["<pad> b c <pad>"]) == 1 / 2


def test_exact_match_and_its_complement():
    outputs, references = ["a b", "a", "a c", ""], ["a b", "a b", "a b", "a"]
    assert ev.AccuracySeqLevel(outputs, references) == 1 / 4
    assert ev.SequenceError(outputs, references) == 3 / 4


def test_a_label_with_a_space_matches_its_string():
    assert ev.AccuracySeqLevel([["play music"]], ["play music"]) == 1
    assert ev.AccuracySeqLevel([["play music"]], [["play", "music"]]) == 0


@given(
    tagged("O", "B", "I")
    | tagged("O", "B-PER", "I-PER", "B-creative-work", "I-creative-work")
    | tagged("O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in ("PER", "LOC")))
)
def test_entity_f1_is_that_of_seqeval(corpus):
    outputs, references = corpus
    expected = seqeval.metrics.f1_score(references, outputs, zero_division=0)
    assert ev.BIOF1Score(outputs, references) == approx(expected)


@pytest.mark.parametrize(
    "reference",
    ["I-A I-A B-A O I-B", "B-A I-A B-A O B-B", "B-A E-A S-A O S-B", "B-A L-A U-A O U-B"],
)
def test_every_tagging_scheme_names_the_same_entities(reference):
    assert ev.BIOF1Score([reference, "O O"], [reference, "O O"]) == 1
    assert ev.BIOF1Score(["B-A I-A B-A O B-B"], [reference]) == 1
    assert ev.BIOF1Score(["B-A I-A <unk>", "B-A"], [reference, "O"]) == approx(2 / 5)


def test_errors_and_perplexity_are_those_of_scikit_learn():
    random = np.random.default_rng(0)
    outputs, references = random.normal(size=(2, 20, 3))
    expected = sklearn.metrics.mean_squared_error(references, outputs)
    assert ev.MSE(outputs, references) == approx(expected)
    assert ev.PairwiseMSE(outputs, references) == approx(expected)
    assert ev.AverageEvaluator()(outputs) == approx(outputs.mean())
    chances, labels = random.dirichlet(np.ones(3), size=20), np.arange(20) % 3
    xents = np.split(-np.log(chances[np.arange(20), labels]), [3, 15])
    assert ev.Perplexity(xents) == approx(math.exp(sklearn.metrics.log_loss(labels, chances)))


def test_squared_errors_by_element_and_by_example():
    outputs, references = [[1, 2, 3], np.array([[5.0]])], [np.array([1, 0, 0]), 1]
    assert ev.MSE(outputs, references) == (4 + 9 + 16) / 4
    assert ev.PairwiseMSE(outputs, references) == approx((13 / 3 + 16) / 2)
    assert ev.MeanSquaredErrorEvaluator(mask_symbol=0)(outputs, references) == 16 / 2


def test_numbers_may_be_read_as_text():
    assert ev.MSE([[1.0, 2.0], [0.0]], ["1.5 2", ["-1e0"]]) == approx(1.25 / 3)


def test_perplexity_of_a_uniform_choice_is_the_number_of_choices():
    assert ev.Perplexity([[math.log(50)] * 3, [math.log(50)]], None) == approx(50)


def test_perplexity_weighs_tokens_equally_and_counts_certain_ones():
    assert ev.Perplexity([[0.0, 0.0], [math.log(8)]], ["a b", "c"]) == approx(2)


def test_a_diverged_model_gives_a_perplexity_and_no_error():
    assert ev.Perplexity([[1e4]], None) == math.inf
    assert math.isnan(ev.Perplexity([[math.nan]], None))


def test_average():
    assert ev.AverageEvaluator()([1, np.float32(2), [3.0, 6.0]], None) == 3


@pytest.mark.parametrize(
    ("evaluator", "outputs", "references", "message"),
    [
        (ev.MSE, [[1], [2]], [[1], ["cat"]], "expected numbers, but reference 2 is ['cat']"),
        (ev.MSE, [None], [1], "expected numbers, but output 1 is None"),
        (ev.MSE, [[1, 2]], [[1]], "output 1 and its reference differ in size: 2 and 1 numbers"),
        (ev.Perplexity, ["a\x1b"], None, "expected numbers, but output 1 is 'a\\x1b'"),
        (ev.BLEU, [[0.5]], ["a"], "expected text, but output 1 is [0.5]"),
        (ev.Accuracy, ["a"], [0.5], "expected text, but reference 1 is 0.5"),
        (ev.ChrF3, [{"a": 1}], ["a"], "expected text, but output 1 is {'a': 1}"),
        (ev.MSE, [[]], [[1]], "output 1 and its reference differ in size: 0 and 1 numbers"),
        (
            ev.BIOF1Score,
            ["B"],
            ["NOUN"],
            "expected tags such as B-PER, I-PER and O, but reference 1 has 'NOUN'",
        ),
        (ev.WER, ["a"], ["a", "b"], "the numbers of outputs and references differ: 1 and 2"),
        (ev.WER, ["a"], None, "this evaluator needs references, and there are none"),
    ],
)
def test_the_wrong_kind_of_data_is_named(evaluator, outputs, references, message):
    with pytest.raises(ValueError) as caught:
        evaluator(outputs, references)
    assert str(caught.value) == message
