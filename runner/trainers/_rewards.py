"""Rewards of single sentences, given as time-major arrays of ids."""

from collections.abc import Iterator
from itertools import takewhile

import numpy as np

from runner.evaluators import GLEUEvaluator
from runner.vocabulary import END, PAD


def sentence_bleu(references: np.ndarray, hypotheses: np.ndarray) -> np.ndarray:
    """The BLEU of each column of ids [time, batch], from 0 to 1; orders above 1 add one.

    Args:
        references: The ids of the references. Each column is read up to `</s>`.
        hypotheses: The ids of the outputs, likewise.
    """
    from sacrebleu.metrics import BLEU

    metric = BLEU(tokenize="none", smooth_method="add-k", smooth_value=1, effective_order=True)
    scores = [
        metric.sentence_score(" ".join(output), [" ".join(reference)]).score / 100
        for reference, output in _pairs(references, hypotheses)
    ]
    return np.array(scores, np.float32)


def sentence_gleu(references: np.ndarray, hypotheses: np.ndarray) -> np.ndarray:
    """The lesser of 1- to 4-gram precision and recall for each column of ids [time, batch].

    Args:
        references: The ids of the references. Each column is read up to `</s>`.
        hypotheses: The ids of the outputs, likewise.
    """
    gleu = GLEUEvaluator()
    scores = [gleu([output], [reference]) for reference, output in _pairs(references, hypotheses)]
    return np.array(scores, np.float32)


def _pairs(references: np.ndarray, hypotheses: np.ndarray) -> Iterator[tuple[list[str], list[str]]]:
    return zip(_sentences(references), _sentences(hypotheses), strict=True)


def _sentences(ids: np.ndarray) -> Iterator[list[str]]:
    for column in ids.T.tolist():
        yield [str(id_) for id_ in takewhile(lambda id_: id_ != END, column) if id_ != PAD]
