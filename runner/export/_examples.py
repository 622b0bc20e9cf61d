"""The examples on which an export is compared with its model."""

from collections.abc import Mapping, Sequence

import numpy as np

from runner.dataset import Dataset
from runner.errors import RunnerError
from runner.experiment._trained import Trained
from runner.feeding import Field, Tokens
from runner.feeding._corpus import Corpus
from runner.runners import Runner
from runner.vocabulary import UNKNOWN

_EXAMPLES = 200


def examples_for(
    trained: Trained, runner: Runner, fields: Sequence[Field], files: Mapping[str, str]
) -> tuple[Corpus, str]:
    """From these files, else from the validation set, else made up; and a word for which."""
    source = "given" if files else "validation"
    if files:
        dataset = trained.dataset([runner], {}, files)
    else:
        try:
            dataset = trained.stored_dataset(None)
        except RunnerError:
            dataset = Dataset("none", {})
        if not len(dataset) or any(field.series not in dataset for field in fields):
            dataset, source = _made_up(fields), "made-up"
    count = min(_EXAMPLES, len(dataset))
    if not count:
        raise RunnerError("there is no example to verify the export on")
    return Corpus(dataset.subset(n * len(dataset) // count for n in range(count)), fields), source


def _made_up(fields: Sequence[Field]) -> Dataset:
    random = np.random.default_rng(0)
    lengths, series = random.integers(1, 20, _EXAMPLES), {}
    for field in fields:
        if not isinstance(field, Tokens):
            message = "the run has no validation set that can be read, to verify the export on"
            raise RunnerError(message, f"name other examples with --input {field.series}=PATH")
        vocabulary = field.vocabulary
        draws = (random.integers(UNKNOWN + 1, len(vocabulary), length) for length in lengths)
        series[field.series] = list(map(vocabulary.decode, draws))
    return Dataset("made up", series)
