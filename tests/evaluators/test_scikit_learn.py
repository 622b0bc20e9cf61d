import math

import numpy as np
import pytest
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

from runner import evaluators as ev
from runner.writers import LabelSet

RANDOM = np.random.default_rng(0)
NAMES = ["cat", "dog", "guinea pig", "rare"]
WANTED = RANDOM.choice(NAMES[:3], 60, p=[0.6, 0.3, 0.1]).tolist()
SAID = [x if RANDOM.random() < 0.6 else str(RANDOM.choice(NAMES)) for x in WANTED]
AVERAGED = [
    (getattr(ev, f"{average.title()}{name}"), function, average)
    for average in ("macro", "micro")
    for name, function in [
        ("F1", metrics.f1_score),
        ("Precision", metrics.precision_score),
        ("Recall", metrics.recall_score),
    ]
]


@pytest.mark.parametrize(("evaluator", "function", "average"), AVERAGED)
def test_classes_tags_and_sets(evaluator, function, average):
    expected = pytest.approx(function(WANTED, SAID, average=average, zero_division=0))
    assert evaluator(SAID, WANTED) == expected
    assert evaluator([[x] for x in SAID], [[x] for x in WANTED]) == expected
    assert evaluator([SAID[:7], SAID[7:]], [WANTED[:7], WANTED[7:]]) == expected

    said, wanted = ([sorted(set(x[n : n + n % 3])) for n in range(50)] for x in (SAID, WANTED))
    binary = MultiLabelBinarizer().fit(said + wanted).transform
    expected = function(binary(wanted), binary(said), average=average, zero_division=0)
    said, wanted = list(map(LabelSet, said)), list(map(LabelSet, wanted))
    assert evaluator(said, wanted) == pytest.approx(expected)
    assert ev.Accuracy(said, wanted) == metrics.accuracy_score(binary(wanted), binary(said))


def test_one_label_weighted_and_matthews():
    expected = metrics.f1_score(WANTED, SAID, labels=["dog"], average="macro")
    assert ev.ClassF1Evaluator(label="dog")(SAID, WANTED) == pytest.approx(expected)
    expected = metrics.f1_score(WANTED, SAID, average="weighted")
    assert ev.ClassF1Evaluator(average="weighted")(SAID, WANTED) == pytest.approx(expected)
    assert ev.Matthews(SAID, WANTED) == pytest.approx(metrics.matthews_corrcoef(WANTED, SAID))


def test_auroc():
    scores = RANDOM.dirichlet(np.ones(3), 60)
    outputs = [dict(zip(NAMES, row, strict=False)) for row in scores]
    expected = metrics.roc_auc_score(WANTED, scores, multi_class="ovr")
    assert ev.AUROC(outputs, WANTED) == pytest.approx(expected)
    binary = [int(each == "dog") for each in WANTED]
    expected = pytest.approx(metrics.roc_auc_score(binary, scores[:, 1]))
    assert ev.AUROC(scores[:, 1].tolist(), binary) == expected
    assert ev.AUROC([{"0": 1 - x, "1": x} for x in scores[:, 1]], binary) == expected
    assert math.isnan(ev.AUROC(outputs, ["cat"] * 60))
    with pytest.raises(ValueError, match="needs probabilities"):
        ev.AUROC([["0"], ["1"]], [["0"], ["1"]])


def test_numbers():
    said, wanted = [[1.0], [4.0], [2.0]], ["2", "2", "5"]
    assert ev.RMSE(said, wanted) == pytest.approx(math.sqrt(14 / 3))
    assert ev.MAE(said, wanted) == pytest.approx(2)
    assert ev.R2(said, wanted) == pytest.approx(1 - 14 / 6)
    assert [x.higher_is_better for x in (ev.RMSE, ev.MAE, ev.R2)] == [False, False, True]


@pytest.mark.parametrize("evaluator", [ev.MacroF1, ev.MicroRecall, ev.Matthews])
def test_a_bootstrap_draw_scores_as_those_examples_do(evaluator):
    drawn = RANDOM.integers(20, size=12)
    expected = evaluator([SAID[n] for n in drawn], [WANTED[n] for n in drawn])
    assert ev.subset_scorer(evaluator, SAID, WANTED)(drawn) == pytest.approx(expected)
