import logging
import math

import jiwer
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from nltk import edit_distance
from nltk.translate.gleu_score import corpus_gleu
from pytest import approx
from rouge_score.rouge_scorer import RougeScorer

from runner import evaluators as ev
from runner.errors import SettingError

# A space is a token in character-level data.
SENTENCE = st.lists(st.sampled_from(["a", "A", "bc", " "]), max_size=9)
CORPUS = st.lists(st.tuples(SENTENCE, SENTENCE), min_size=1, max_size=4)
WORDS = ["the", "The", "dog", "dog's", "(dog)", "3.5", "a_b", "well-fed", ".", "“no”", "—"]
LINE = st.lists(st.sampled_from(WORDS), min_size=1, max_size=9).map(" ".join)
ENGLISH = st.lists(st.tuples(LINE | st.just(""), LINE), min_size=1, max_size=4)
OUTPUTS = ["The dog bit the man.", "It wasn't surprising.", "The man had just bitten him."]
TARGETS = ["The dog bit the man.", "It was not unexpected.", "The man bit him first."]


def score(evaluator, pairs):
    return evaluator(*sides(pairs))


def counts(output, reference, order):
    """Count the n-grams in both texts, in the output, and in the reference, in a naive way."""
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


def sides(pairs):
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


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


@given(ENGLISH, st.integers(1, 5))
def test_bleu_of_tokens_is_that_of_sacrebleu(pairs, n):
    outputs, references = sides(pairs)
    metric = sacrebleu.BLEU(tokenize="none", max_ngram_order=n, effective_order=True)
    expected = metric.corpus_score(outputs, [references]).score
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
    bleu = ev.SacreBLEUEvaluator(multiple_references_separator="|")
    assert bleu(outputs, ["a b c x|y b c d e z", "f g h x y", "j k l |"]) == approx(expected)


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
        {"smooth_method": "floor"},
        {"smooth_method": "add-k"},
        {"smooth_method": "none"},
        {"tokenize": "13a"},
        {"tokenize": "zh"},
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
def test_gleu_is_that_of_nltk(pairs, n):
    outputs, references = sides(pairs)
    expected = corpus_gleu([[each] for each in references], outputs, max_len=n)
    assert score(ev.GLEUEvaluator(n), pairs) == approx(expected)


@given(ENGLISH)
def test_chrf_is_that_of_sacrebleu(pairs):
    outputs, references = sides(pairs)
    expected = sacrebleu.corpus_chrf(outputs, [references], beta=3).score
    assert ev.ChrF3(outputs, references) == approx(expected / 100)
    bare = [[line.replace("o", "") for line in side] for side in (outputs, references)]
    expected = sacrebleu.corpus_chrf(bare[0], [bare[1]], char_order=3, beta=0.5).score
    assert score(ev.ChrFEvaluator(3, 0.5, ["o"]), pairs) == approx(expected / 100)


@given(ENGLISH)
def test_rouge_of_english_is_that_of_rouge_score(pairs):
    for name, evaluator in ("rouge1", ev.ROUGE_1), ("rouge2", ev.ROUGE_2), ("rougeL", ev.ROUGE_L):
        scores = [RougeScorer([name]).score(target, output)[name] for output, target in pairs]
        assert score(evaluator, pairs) == approx(sum(each.fmeasure for each in scores) / len(pairs))


@pytest.mark.parametrize(
    ("output", "reference", "expected"),
    [
        ("Привет, мир!", "привет друг", 1 / 2),
        ("žlutý kůň", "zlutý ku\u030an\u030c", 1 / 2),
        ("किताब पानी", "किताब पान", 1 / 2),
        ("我喜欢猫。", "我喜欢狗", 3 / 4),
        ("GPUを使う", "gpu を 買う", 3 / 4),
    ],
)
def test_rouge_keeps_other_scripts(output, reference, expected):
    assert ev.ROUGE_1([output], [reference]) == ev.ROUGE_L([output], [reference]) == expected


@given(ENGLISH)
def test_wer_is_that_of_jiwer(pairs):
    outputs, references = sides(pairs)
    assert ev.WER(outputs, references) == approx(jiwer.wer(references, outputs))


@given(ENGLISH, st.booleans())
def test_ter_is_that_of_sacrebleu(pairs, cased):
    outputs, references = sides(pairs)
    expected = sacrebleu.TER(case_sensitive=cased).corpus_score(outputs, [references]).score
    assert score(ev.TER if cased else ev.TEREvaluator("", False), pairs) == approx(expected / 100)


def test_ter_counts_a_shift_once():
    # The example in Snover et al. (2006): a shift, two substitutions and an insertion.
    output = "this week the saudis denied information published in the new york times"
    target = "saudi arabia denied this week information published in the american new york times"
    assert ev.TER([output], [target]) == approx(4 / 13)


@given(ENGLISH)
def test_edit_distance_counts_the_character_edits_that_nltk_does(pairs):
    expected = [edit_distance(*pair) / max(map(len, pair)) for pair in pairs]
    assert score(ev.EditDistance, pairs) == approx(sum(expected) / len(pairs))


def test_edit_distance_holds_for_long_text():
    reference = list("ACGT" * 100)
    assert ev.EditDistance([reference[1:]], [reference]) == approx(2 / 799)
