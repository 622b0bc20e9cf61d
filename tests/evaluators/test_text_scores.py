import logging
import math
from functools import cache

import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from runner import evaluators as ev
from runner.errors import SettingError

# A space is a token in character-level data.
SENTENCE = st.lists(st.sampled_from(["a", "A", "bc", " "]), max_size=9)
CORPUS = st.lists(st.tuples(SENTENCE, SENTENCE), min_size=1, max_size=4)
OUTPUTS = ["The dog bit the man.", "It wasn't surprising.", "The man had just bitten him."]
TARGETS = ["The dog bit the man.", "It was not unexpected.", "The man bit him first."]


def score(evaluator, pairs):
    return evaluator([pair[0] for pair in pairs], [pair[1] for pair in pairs])


def counts(output, reference, order):
    """Shared, produced and wanted n-grams, by crossing each match off a list."""
    ours = [output[i : i + order] for i in range(len(output) - order + 1)]
    theirs = [reference[i : i + order] for i in range(len(reference) - order + 1)]
    left = list(theirs)
    for ngram in ours:
        if ngram in left:
            left.remove(ngram)
    return len(theirs) - len(left), len(ours), len(theirs)


def pooled(pairs, orders):
    rows = [counts(*pair, order) for pair in pairs for order in orders]
    return [sum(column) for column in zip(*rows, strict=True)]


def f_score(precision, recall, beta=1):
    return precision and (1 + beta**2) * precision * recall / (beta**2 * precision + recall)


def distance(left, right, substitution):
    @cache
    def rest(i, j):
        if i == len(left) or j == len(right):
            return len(left) - i + len(right) - j
        both = rest(i + 1, j + 1) + substitution * (left[i] != right[j])
        return min(both, 1 + rest(i + 1, j), 1 + rest(i, j + 1))

    return rest(0, 0)


@given(CORPUS, st.integers(1, 5))
def test_bleu_equals_its_formula(pairs, n):
    matches, produced, wanted = pooled(pairs, [1])
    expected, logs, smoothing = 0, [], 1
    for order in range(1, n + 1):
        shared, total, _ = pooled(pairs, [order])
        smoothing *= 1 if shared else 2
        logs += [math.log((shared or 1 / smoothing) / total)] if total else []
    if matches:
        expected = 100 * math.exp(sum(logs) / len(logs) + min(0, 1 - wanted / produced))
    assert score(ev.BLEUEvaluator(n), pairs) == approx(expected)


def test_a_match_counts_no_more_often_than_either_side_has_it():
    assert ev.BLEU1(["the x y"], ["the the the"]) == approx(100 / 3)
    assert ev.BLEU1(["the the the"], ["the x y"]) == approx(100 / 3)
    assert ev.GLEUEvaluator(n=1)(["the x y"], ["the the the"]) == approx(1 / 3)


def test_deduplication_collapses_neighbours_in_the_output():
    assert ev.BLEUEvaluator(deduplicate=True)(["a a b b a c"], ["a b a c"]) == approx(100)
    assert ev.GLEUEvaluator(deduplicate=True)(["a a b b a c"], ["a b a c"]) == 1
    assert ev.GLEUEvaluator(n=1, deduplicate=True)(["a a"], ["a a"]) == 0.5


def test_examples_may_have_different_numbers_of_references():
    outputs = ["a b c d e", "f g h i", "j"]
    bleu = ev.BLEUEvaluator(multiple_references_separator="|")
    streams = [["a b c x", "f g h x y", "j k l"], ["y b c d e z", None, None]]
    expected = sacrebleu.corpus_bleu(outputs, streams, tokenize="none").score
    assert bleu(outputs, ["a b c x | y b c d e z", "f g h x y", "j k l |"]) == approx(expected)


def test_corpus_scores_are_those_of_sacrebleu():
    assert ev.DetokenizedBLEU(OUTPUTS, TARGETS) == sacrebleu.corpus_bleu(OUTPUTS, [TARGETS]).score
    assert ev.CorpusChrF(OUTPUTS, TARGETS) == sacrebleu.corpus_chrf(OUTPUTS, [TARGETS]).score
    plus = sacrebleu.corpus_chrf(OUTPUTS, [TARGETS], beta=1, word_order=2).score
    assert ev.CorpusChrFEvaluator(beta=1, word_order=2)(OUTPUTS, TARGETS) == plus
    plain = sacrebleu.corpus_bleu(OUTPUTS, [TARGETS], tokenize="none").score
    assert ev.SacreBLEU(OUTPUTS, TARGETS) == ev.BLEU(OUTPUTS, TARGETS) == plain


@pytest.mark.parametrize(
    "options",
    [
        {"lowercase": True},
        {"tokenize": "char"},
        {"tokenize": "intl"},
        {"smooth_method": "floor", "smooth_value": 0.2},
        {"smooth_method": "add-k", "smooth_value": 1.0},
        {"smooth_method": "none"},
    ],
)
def test_options_reach_sacrebleu(options):
    outputs, targets = ["The dog, bit a man"], ["the dog, bit one man"]
    expected = sacrebleu.corpus_bleu(outputs, [targets], **{"tokenize": "none", **options}).score
    assert ev.SacreBLEUEvaluator(**options)(outputs, targets) == expected
    assert expected != ev.SacreBLEU(outputs, targets)


def test_effective_order_lets_short_outputs_score():
    assert ev.SacreBLEU(["a b"], ["a b"]) == 0
    assert ev.SacreBLEUEvaluator(use_effective_order=True)(["a b"], ["a b"]) == approx(100)


def test_the_signature_is_there_before_any_score():
    expected = f"nrefs:1|case:mixed|eff:no|tok:13a|smooth:exp|version:{sacrebleu.__version__}"
    assert ev.SacreBLEUEvaluator(tokenize="13a").signature == expected
    assert ev.DetokenizedBLEU.signature == expected


def test_tokenized_text_gives_a_warning_only_on_request(caplog):
    corpus = [["a", "b", "."]] * 120
    with caplog.at_level(logging.WARNING):
        for evaluator in (ev.BLEU, ev.SacreBLEU, ev.DetokenizedBLEU, ev.CorpusChrF, ev.TER):
            evaluator(corpus, corpus)
        assert not caplog.records
        ev.SacreBLEUEvaluator(force=False)(corpus, corpus)
        assert "tokenized" in caplog.text


def test_arguments_that_would_do_nothing_are_refused():
    with pytest.raises(SettingError, match="smooth_value has no effect"):
        ev.SacreBLEUEvaluator(smooth_value=0.1)
    with pytest.raises(SettingError, match="one character"):
        ev.ChrFEvaluator(ignored_symbols=["<unk>"])


@given(CORPUS, st.integers(1, 5))
def test_gleu_equals_its_formula(pairs, n):
    shared, produced, wanted = pooled(pairs, range(1, n + 1))
    expected = shared and min(shared / produced, shared / wanted)
    assert score(ev.GLEUEvaluator(n), pairs) == approx(expected)


@given(CORPUS, st.sampled_from([0.5, 1, 3]), st.sampled_from(["", " A"]))
def test_chrf_equals_its_formula(pairs, beta, ignored):
    expected = []
    for pair in pairs:
        output, reference = ([c for c in " ".join(side) if c not in ignored] for side in pair)
        rows = [row for n in range(1, 7) if all((row := counts(output, reference, n))[1:])]
        precision = sum(shared / produced / len(rows) for shared, produced, _ in rows)
        recall = sum(shared / wanted / len(rows) for shared, _, wanted in rows)
        expected.append(f_score(precision, recall, beta) if output or reference else 1)
    chrf = ev.ChrFEvaluator(beta=beta, ignored_symbols=list(ignored))
    assert score(chrf, pairs) == approx(sum(expected) / len(pairs))


@given(CORPUS)
def test_rouge_equals_its_formula(pairs):
    def subsequence(output, reference):
        common = (len(output) + len(reference) - distance(output, reference, 2)) / 2
        return common, len(output), len(reference)

    for evaluator, rows in [
        (ev.ROUGE_1, [counts(*pair, 1) for pair in pairs]),
        (ev.ROUGE_2, [counts(*pair, 2) for pair in pairs]),
        (ev.ROUGE_L, [subsequence(*pair) for pair in pairs]),
    ]:
        total = sum(f_score(shared / a, shared / b) for shared, a, b in rows if shared)
        assert score(evaluator, pairs) == approx(total / len(pairs))


@given(CORPUS)
def test_wer_is_all_edits_over_all_reference_tokens(pairs):
    edits = sum(distance(*pair, 1) for pair in pairs)
    assert score(ev.WER, pairs) == approx(edits / (sum(len(pair[1]) for pair in pairs) or 1))


def test_ter_counts_a_shift_once_and_averages_over_examples():
    # The example in Snover et al. (2006): a shift, two substitutions and an insertion.
    output = "this week the saudis denied information published in the new york times"
    target = "saudi arabia denied this week information published in the american new york times"
    assert ev.TER([output], [target]) == approx(4 / 13)
    assert ev.TER(["c d a b", "A", "", "x y", ""], ["a b c d", "a", "a b", "", ""]) == 3.25 / 5


def test_edit_distance_compares_characters():
    assert ev.EditDistance([["ab", "c"], ["x"]], [["ab", "d"], ["x"]]) == approx(0.25 / 2)
