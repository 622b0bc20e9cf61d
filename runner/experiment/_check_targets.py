"""Targets of which a decoder would learn only a part, or nothing."""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np

from runner.checking import series_setting
from runner.decoders import Classifier, CTCDecoder
from runner.decoders._labeler import inputs_of
from runner.errors import Problem, Setting, SettingError
from runner.experiment._check_data import WORRYING_SHARE
from runner.experiment._check_settings import warning
from runner.experiment._model import Model
from runner.feeding._columns import Arrays
from runner.feeding._corpus import Corpus


def target_problems(model: Model, corpus: Corpus) -> Iterator[Problem]:
    """Of the examples that training keeps."""
    for part in model.graph.parts:
        if isinstance(part, Classifier) and part.targets in corpus.fields:
            yield from _cut_labels(part, corpus)
        elif isinstance(part, CTCDecoder) and part.targets in corpus.fields:
            yield from _overlong_references(part, corpus)


def _cut_labels(part: Classifier, corpus: Corpus) -> Iterator[Problem]:
    dataset, series = corpus.dataset, part.data_id
    for window in corpus.kept():
        labels = cast(Arrays, window.columns[part.targets]).arrays
        for row, index in zip(window.rows, window.indices.tolist(), strict=True):
            if len(labels[row]) > 1:
                problem = warning(
                    f"example {index + 1} of '{dataset.name}' has several tokens in series "
                    f"'{series}', and this run has learnt to take only the first as its label",
                    series_setting(part, series, f"'{part.name}' reads it here"),
                    "a new run with vocabulary.labels keeps each label whole",
                )
                yield replace(problem, location=dataset.locate(series, index))
                return


def _overlong_references(part: CTCDecoder, corpus: Corpus) -> Iterator[Problem]:
    try:
        inputs, states_per_input = inputs_of([part.encoder])
    except SettingError:
        return  # The number of states does not follow from the input's length.
    # Merged targets are shorter than the data says.
    if not inputs or part.merge_repeated_targets:
        return
    overlong = examples = 0
    for window in corpus.kept():
        positions, tokens = window.fed_lengths(inputs[0]), window.fed_lengths(part.targets)
        if positions is None or tokens is None:
            return
        overlong += int(np.count_nonzero(tokens > positions * states_per_input))
        examples += len(window)
    if overlong > WORRYING_SHARE * examples:
        yield Problem(
            f"{overlong} of the {examples} references in '{corpus.dataset.name}' have more tokens "
            f"than '{part.encoder.name}' gives states, so '{part.name}' learns nothing from them",
            Setting(part, "encoder"),
            "cut the input less, or make more states with encoders.SequenceSplitter",
            severity="error" if overlong == examples else "warning",
        )
