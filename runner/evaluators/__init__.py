"""Scores of outputs against references: classes to configure, and instances ready to use."""

from runner.evaluators._base import Evaluator, is_pure, subset_scorer
from runner.evaluators._matches import (
    AccuracyEvaluator,
    AccuracySeqLevelEvaluator,
    EditDistanceEvaluator,
    F1Evaluator,
    SequenceErrorEvaluator,
    TEREvaluator,
    WEREvaluator,
)
from runner.evaluators._ngrams import (
    BLEUEvaluator,
    ChrFEvaluator,
    CorpusChrFEvaluator,
    GLEUEvaluator,
    RougeEvaluator,
    SacreBLEUEvaluator,
)
from runner.evaluators._numbers import (
    AverageEvaluator,
    MeanSquaredErrorEvaluator,
    PairwiseMeanSquaredErrorEvaluator,
    PerplexityEvaluator,
)

# What users may name. The other imports above are for runner's own packages.
__all__ = [
    "BLEU",
    "BLEU1",
    "BLEU4",
    "MSE",
    "ROUGE_1",
    "ROUGE_2",
    "ROUGE_L",
    "TER",
    "WER",
    "Accuracy",
    "AccuracyEvaluator",
    "AccuracySeqLevel",
    "AccuracySeqLevelEvaluator",
    "AverageEvaluator",
    "BIOF1Score",
    "BLEUEvaluator",
    "ChrF3",
    "ChrFEvaluator",
    "CorpusChrF",
    "CorpusChrFEvaluator",
    "DetokenizedBLEU",
    "EditDistance",
    "EditDistanceEvaluator",
    "Evaluator",
    "F1Evaluator",
    "GLEUEvaluator",
    "MeanSquaredErrorEvaluator",
    "PairwiseMSE",
    "PairwiseMeanSquaredErrorEvaluator",
    "Perplexity",
    "PerplexityEvaluator",
    "RougeEvaluator",
    "SacreBLEU",
    "SacreBLEUEvaluator",
    "SequenceError",
    "SequenceErrorEvaluator",
    "TEREvaluator",
    "WEREvaluator",
]

BLEU = BLEUEvaluator()
BLEU1 = BLEUEvaluator(n=1)
BLEU4 = BLEUEvaluator(n=4)
SacreBLEU = SacreBLEUEvaluator()
DetokenizedBLEU = SacreBLEUEvaluator("sacreBLEU", tokenize="13a")
ChrF3 = ChrFEvaluator(beta=3)
CorpusChrF = CorpusChrFEvaluator()
ROUGE_1 = RougeEvaluator("1", "ROUGE-1")
ROUGE_2 = RougeEvaluator("2", "ROUGE-2")
ROUGE_L = RougeEvaluator("l", "ROUGE-L")
TER = TEREvaluator()
WER = WEREvaluator()
EditDistance = EditDistanceEvaluator("Edit distance")
Accuracy = AccuracyEvaluator()
AccuracySeqLevel = AccuracySeqLevelEvaluator()
SequenceError = SequenceErrorEvaluator()
BIOF1Score = F1Evaluator("F1 measure")
MSE = MeanSquaredErrorEvaluator()
PairwiseMSE = PairwiseMeanSquaredErrorEvaluator()
Perplexity = PerplexityEvaluator()
