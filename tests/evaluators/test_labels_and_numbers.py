import math

import numpy as np
import pytest
from pytest import approx

from runner import evaluators as ev


def test_accuracy_pools_tokens_and_cuts_each_pair_to_the_shorter():
    assert ev.Accuracy(["a b c d", "x"], ["a z c", "x y y"]) == 3 / 4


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


@pytest.mark.parametrize(
    ("output", "reference", "expected"),
    [
        ("B I O B", "B I O B", 1),
        ("B I B O", "B I B I", 1 / 2),
        ("B O O O", "B O B B", 1 / 2),
        ("I I <unk> B", "B I O B", 2 / 3),
        ("O O", "O O", 0),
        ("B-PER I-PER B-LOC", "B-PER I-PER B-ORG", 1 / 2),
        ("B-PER I-LOC", "B-PER I-PER", 0),
    ],
)
def test_span_f1(output, reference, expected):
    assert ev.BIOF1Score([output], [reference]) == approx(expected)
    assert ev.BIOF1Score([output, "B"], [reference, "B"]) == approx((expected + 1) / 2)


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
        (ev.BIOF1Score, ["B"], ["NOUN"], "expected B, I and O tags, but reference 1 has 'NOUN'"),
        (ev.WER, ["a"], ["a", "b"], "the numbers of outputs and references differ: 1 and 2"),
        (ev.WER, ["a"], None, "this evaluator needs references, and there are none"),
    ],
)
def test_the_wrong_kind_of_data_is_named(evaluator, outputs, references, message):
    with pytest.raises(ValueError) as caught:
        evaluator(outputs, references)
    assert str(caught.value) == message
