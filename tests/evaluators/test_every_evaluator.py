import inspect
import math
import subprocess
import sys

import numpy as np
import pytest

from runner import evaluators as ev
from runner.evaluators._base import PreparedEvaluator, subset_scorer

EXPORTED = {name: getattr(ev, name) for name in ev.__all__}
# Those of scikit-learn compare whole labels or need several examples, and have their own tests.
READY = {
    name: each
    for name, each in EXPORTED.items()
    if isinstance(each, ev.Evaluator) and not isinstance(each, PreparedEvaluator)
}
ALL = {**READY, "GLEU": ev.GLEUEvaluator(), "Average": ev.AverageEvaluator()}
NUMERIC = {"MSE", "PairwiseMSE", "Perplexity", "Average"}


def examples(name):
    """A reference, and a worse output than the reference itself."""
    return ("1 2 3 4 5", "2 2 9 4 7") if name in NUMERIC else ("B I O B I", "B O O B B")


def test_logged_names():
    assert {name: each.name for name, each in ALL.items() if each.name != name} == {
        "BLEU": "BLEU-4",
        "BLEU1": "BLEU-1",
        "BLEU4": "BLEU-4",
        "SacreBLEU": "BLEU",
        "DetokenizedBLEU": "sacreBLEU",
        "GLEU": "GLEU-4",
        "ChrF3": "ChrF-3",
        "CorpusChrF": "chrF",
        "ROUGE_1": "ROUGE-1",
        "ROUGE_2": "ROUGE-2",
        "ROUGE_L": "ROUGE-L",
        "EditDistance": "Edit distance",
        "BIOF1Score": "F1 measure",
        "MSE": "MeanSquaredError",
        "PairwiseMSE": "PairwiseMeanSquaredError",
    }


@pytest.mark.parametrize("name", [name for name in EXPORTED if inspect.isclass(EXPORTED[name])])
def test_every_class_takes_its_sections_name(name):
    kind = EXPORTED[name]
    assert inspect.signature(kind).parameters["name"].annotation is str
    required = {ev.RougeEvaluator: ["1"], ev.ScikitLearnEvaluator: [max]}
    assert kind(*required.get(kind, []), name="mine").name == "mine"


@pytest.mark.parametrize("name", ALL)
def test_the_declared_direction_is_the_real_one(name):
    evaluator, (right, wrong) = ALL[name], examples(name)
    rises = evaluator([right], [right]) > evaluator([wrong], [right])
    assert evaluator.higher_is_better is (None if name == "Average" else rises)
    assert evaluator.needs_references is (name not in ("Average", "Perplexity"))


@pytest.mark.parametrize("name", ALL)
def test_strings_score_as_their_tokens(name):
    evaluator, (right, wrong) = ALL[name], examples(name)
    expected = evaluator([wrong.split()], [right.split()])
    assert evaluator([wrong], [right]) == expected
    assert evaluator([tuple(wrong.split())], [right]) == expected


@pytest.mark.parametrize("name", ALL)
def test_empty_data_gives_a_plain_finite_number(name):
    full = examples(name)[0].split()
    pairs = [([], []), ([[]], [[]]), ([""], [""]), ([full], [[]])]
    for pair in pairs if name in NUMERIC else [*pairs, ([[]], [full])]:
        score = ALL[name](*pair)
        assert type(score) is float and math.isfinite(score)


@pytest.mark.parametrize("name", ALL)
def test_a_bootstrap_draw_scores_as_those_examples_do(name):
    right, wrong = examples(name)
    outputs, references = [wrong, right, right[:3]], [right, right, wrong[:3]]
    drawn = [2, 0, 0]
    expected = ALL[name]([outputs[n] for n in drawn], [references[n] for n in drawn])
    assert subset_scorer(ALL[name], outputs, references)(np.array(drawn)) == pytest.approx(expected)


@pytest.mark.parametrize(
    "name", sorted(ALL.keys() - NUMERIC - {"AccuracySeqLevel", "SequenceError"})
)
def test_as_a_reward_it_ranks_the_outputs_for_one_example(name):
    reference = "B-a I-a O B-b O B-c"
    outputs = ["", "B-a I-a O B-b O O", reference]
    sign = 1 if ALL[name].higher_is_better else -1
    empty, close, right = (sign * ALL[name]([each], [reference]) for each in outputs)
    assert empty < close < right


def test_only_the_scores_that_changed_have_a_second_definition():
    changed = {"Accuracy", "BIOF1Score", "ChrF3", "EditDistance", "GLEU", "TER"}
    changed |= {"ROUGE_1", "ROUGE_2", "ROUGE_L"}
    assert {name for name, each in ALL.items() if each.definition == 2} == changed
    assert ev.SacreBLEUEvaluator(smooth_method="floor").definition == 2
    assert ev.SacreBLEUEvaluator(smooth_method="floor", smooth_value=0.2).definition == 1


def test_importing_loads_no_heavy_library():
    code = "import sys, runner.evaluators; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "sklearn", "sacrebleu", "rapidfuzz"} & set(loaded)


def test_a_subclass_is_pure_only_if_it_says_so_itself():
    class Silent(ev.AccuracyEvaluator):
        pass

    class Declared(ev.AccuracyEvaluator):
        pure = True

        def __call__(self, hypotheses, references):
            return 1 - super().__call__(hypotheses, references)

    ready = [each for each in vars(ev).values() if isinstance(each, ev.Evaluator)]
    assert ready and all(map(ev.is_pure, [*ready, ev.GLEUEvaluator(), ev.AverageEvaluator()]))
    assert (ev.is_pure(Silent()), ev.is_pure(Declared()), ev.is_pure(max)) == (False, True, False)
    # Being pure does not make the bootstrap skip the subclass's own way to score.
    assert subset_scorer(Declared(), ["a", "b"], ["a", "c"])(np.array([0, 0])) == 0
