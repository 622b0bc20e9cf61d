"""Faults of the data of a classifier or a regressor, and the score that any model must beat."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from runner.assembly import Assembly
from runner.checking.data import is_textual
from runner.checking.series import series_setting
from runner.dataset import Dataset
from runner.decoders import Classifier, SequenceLabeler, SequenceRegressor
from runner.encoders import Category, Number, TableEncoder
from runner.errors import Problem, Setting, warning
from runner.evaluators import is_pure, number_pairs
from runner.feeding import Corpus, Field
from runner.graph import fields_of, readers_of
from runner.readers import as_number, excerpt
from runner.runners import GreedyRunner, RegressionRunner
from runner.running.dataset_run import can_evaluate, compared
from runner.training.plan import TrainingPlan
from runner.vocabulary import IGNORED, as_tokens, categories_of, label_key, whole_label
from runner.writers import LabelSet

# This many of the first examples are looked at, which bounds the time and the memory.
_MOST_EXAMPLES = 200_000
# Among fewer examples, a column may fit the target, or have no repeats, by chance.
_FEWEST_EXAMPLES = 30
# A column gives the target away if it leaves no more than this share of a constant answer's error.
_LEFT_ERROR = 0.01
_MOST_REPORTED = 3

_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|idx|index|key|no|number)$)|[a-z]I[dD]$")

_Predicting = Classifier | SequenceRegressor


def table_problems(plan: TrainingPlan) -> Iterator[Problem]:
    for part, corpus in plan.corpus_of_part.items():
        if not isinstance(part, _Predicting | SequenceLabeler) or corpus.fetches_anew:
            continue
        if part.targets not in corpus.fields:
            continue
        # A labeler over a vocabulary of words may well tell "The" from "the".
        if isinstance(part, Classifier) or (
            isinstance(part, SequenceLabeler) and part.vocabulary.closed
        ):
            yield from _split_classes(part, corpus.dataset)
        if isinstance(part, _Predicting):
            yield from _column_problems(part, corpus.dataset)


def _first(dataset: Dataset, series: str) -> list[Any]:
    return list(islice(dataset.get_series(series), _MOST_EXAMPLES))


def _labels_of(part: Classifier | SequenceLabeler, example: Any) -> list[str]:
    tokens = as_tokens(example) or []
    is_one = isinstance(part, Classifier) and not part.multi_label
    return [whole_label(tokens)] if is_one else tokens


def _label_places(part: Classifier | SequenceLabeler, dataset: Dataset) -> dict[str, list[int]]:
    """The examples that have each label. The commonest label comes first."""
    places: dict[str, list[int]] = {}
    for index, example in enumerate(_first(dataset, part.data_id)):
        for label in _labels_of(part, example):
            places.setdefault(label, []).append(index)
    return dict(sorted(places.items(), key=lambda item: -len(item[1])))


def _split_classes(part: Classifier | SequenceLabeler, dataset: Dataset) -> Iterator[Problem]:
    """Training labels that are probably one class in several spellings."""
    places, usual = _label_places(part, dataset), dict[str, str]()
    # Single letters, as in a set of handwriting, are meant to differ in case.
    labels = (label for label in places if len(label) > 1)
    variants = {x: usual[label_key(x)] for x in labels if usual.setdefault(label_key(x), x) != x}
    hint = "if they are one class, mend the file, or use `replace` of dataset.from_file"
    yield from _variant_problems(part, dataset, places, variants, "another class than", hint)


def respelling_problems(assembly: Assembly, corpus: Corpus) -> Iterator[Problem]:
    """References that are no class, but are scored as the one that they clearly mean."""
    for part in assembly.graph.parts:
        if (
            isinstance(part, Classifier)
            and part.targets in corpus.fields
            and not corpus.fetches_anew
        ):
            places, known = _label_places(part, corpus.dataset), part.vocabulary.known_spelling
            variants = {label: known(label) for label in places if known(label) != label}
            yield from _variant_problems(part, corpus.dataset, places, variants, "read as", None)


def _variant_problems(
    part: Classifier | SequenceLabeler,
    dataset: Dataset,
    places: dict[str, list[int]],
    variants: dict[str, str],
    outcome: str,
    hint: str | None,
) -> Iterator[Problem]:
    for odd, usual in islice(variants.items(), _MOST_REPORTED):
        problem = warning(
            f"{len(places[odd]):,} of the labels in '{dataset.name}' are {excerpt(odd)}, which is "
            f"{outcome} {excerpt(usual)}; the two differ only in case, spaces or a final full stop",
            series_setting(part, part.data_id, f"'{part.name}' reads them here"),
            hint,
        )
        yield replace(problem, location=dataset.locate(part.data_id, places[odd][0]))


def _column_problems(part: _Predicting, dataset: Dataset) -> Iterator[Problem]:
    fields = fields_of([part])
    if len(dataset) < _FEWEST_EXAMPLES or not all(map(is_textual, fields)):
        return
    columns = {x.series: list(categories_of(_first(dataset, x.series))) for x in fields}
    targets = list(categories_of(_first(dataset, part.data_id)))
    readers = readers_of([part])
    for field in fields:
        name, cells = field.series, columns[field.series]
        if fault := _column_fault(part, field, cells, targets):
            reader = readers[field]
            setting = series_setting(reader, name)
            if isinstance(reader, TableEncoder):
                vocabulary = reader.vocabulary
                listed = vocabulary.edges if isinstance(field, Number) else vocabulary.categories
                argument = "numeric" if isinstance(field, Number) else "categorical"
                setting = Setting(vocabulary, argument, (list(listed).index(name),))
            yield warning(f"column '{name}' of '{dataset.name}' {fault[0]}", setting, fault[1])
    if isinstance(part, Classifier) and not part.multi_label:
        yield from _conflicts(part, dataset, list(zip(*columns.values(), strict=True)), targets)


def _column_fault(
    part: _Predicting, field: Field, cells: list[str], targets: list[str]
) -> tuple[str, str] | None:
    """What is wrong with an input column, and a hint."""
    if len(set(cells)) == 1:
        return f"has the same value, {excerpt(cells[0])}, in every example", "leave it out"
    if isinstance(field, Number | Category) and is_id(
        field.series, cells, isinstance(field, Number)
    ):
        return "seems to be an id", "leave it out: a model can only learn its examples by heart"
    in_order = isinstance(field, Number)
    # A model of one column or text is meant to find its target there.
    if cells == targets or (
        len(fields_of([part])) > 1 and _gives_away(part, cells, targets, in_order)
    ):
        hint = "leave it out, unless it will really be known before the target is"
        return f"gives the target '{part.data_id}' away", hint
    return None


def is_id(name: str, cells: Sequence[str], is_numeric: bool) -> bool:
    """Whether a column only names its rows. Numbers must also count up, or be called an id."""
    if len(cells) < _FEWEST_EXAMPLES or len(set(cells)) < 0.95 * len(cells):
        return False
    if not is_numeric:
        return True
    if not all(cell.isdecimal() for cell in cells):
        return False
    if _ID_NAME.search(name):
        return True
    numbers = np.array(cells, float)
    # A split leaves gaps between the numbers of the rows that it keeps.
    return bool(np.ptp(numbers) < 1.5 * len(cells))


def _gives_away(part: _Predicting, cells: list[str], targets: list[str], in_order: bool) -> bool:
    """Whether a simple rule on this column alone predicts the target almost perfectly."""
    codes = np.unique(cells, return_inverse=True)[1]
    repeats = codes.max() < len(cells) // 5
    numbers = np.array(list(map(as_number, cells)), float) if in_order else None
    if isinstance(part, SequenceRegressor):
        wanted = np.array(list(map(as_number, targets)), float)
        if not np.isfinite(wanted).all() or not wanted.var():
            return False
        if repeats:
            means = np.bincount(codes, wanted) / np.bincount(codes)
            return bool((wanted - means[codes]).var() <= _LEFT_ERROR**2 * wanted.var())
        if numbers is None:
            return False
        # Neighbours in the column's order then have nearly the same target, whatever the curve.
        ranks = np.unique(wanted, return_inverse=True)[1][numbers.argsort()]
        return abs(np.corrcoef(ranks, np.arange(len(ranks)))[0, 1]) > 1 - _LEFT_ERROR / 10
    classes = np.unique(targets, return_inverse=True)[1]
    allowed = _LEFT_ERROR * (len(classes) - np.bincount(classes).max())
    if not allowed:
        return False
    if repeats:
        pairs, counts = np.unique(np.stack([codes, classes]), axis=1, return_counts=True)
        commonest = np.zeros(codes.max() + 1, np.int64)
        np.maximum.at(commonest, pairs[0], counts)
        return len(cells) - commonest.sum() <= allowed
    if numbers is None:
        return False
    # A file may be sorted by class, so equal numbers are shuffled before the changes are counted.
    order = np.lexsort([np.random.default_rng(0).random(len(numbers)), numbers])
    return np.count_nonzero(np.diff(classes[order])) <= classes.max() + allowed


def _conflicts(
    part: Classifier, dataset: Dataset, inputs: list[tuple[str, ...]], labels: list[str]
) -> Iterator[Problem]:
    first: dict[tuple[str, ...], int] = {}
    kept = (index for index, label in enumerate(labels) if label != IGNORED)
    found = [n for n in kept if labels[first.setdefault(inputs[n], n)] != labels[n]]
    # Where most rows repeat, the columns have few values and are not meant to decide the label.
    if found and len(first) > len(inputs) / 2:
        index, earlier = found[0], first[inputs[found[0]]]
        other = dataset.locate(part.data_id, earlier)
        where = f"line {other.line}" if other else f"example {earlier + 1}"
        problem = warning(
            f"{len(found):,} of the examples of '{dataset.name}' repeat an input with another "
            f"label: this one has {excerpt(labels[index])}, and {where} has "
            f"{excerpt(labels[earlier])}",
            series_setting(part, part.data_id, f"'{part.name}' reads the labels here"),
            "no model can get both right; mend the labels, or add what tells the examples apart",
        )
        yield replace(problem, location=dataset.locate(part.data_id, index))


def baseline_lines(plan: TrainingPlan) -> Iterator[str]:
    """What always answering the commonest class, or the mean, would score in validation."""
    assembly = plan.assembly
    for runner in assembly.runners:
        part, series = runner.decoder, runner.output_series
        corpus = plan.corpus_of_part.get(part)
        if not isinstance(runner, GreedyRunner | RegressionRunner) or runner.postprocess:
            continue
        if not isinstance(part, _Predicting) or corpus is None or corpus.fetches_anew:
            continue
        dataset = [corpus.dataset, *assembly.validation_sets][-1]
        if part.targets in corpus.fields and part.data_id in dataset:
            answer, words = _constant_answer(part, _first(corpus.dataset, part.data_id))
            if scores := ", ".join(_scores(assembly, dataset, series, answer)):
                yield f"Always answering {words} would score {scores} on '{dataset.name}'."


def _constant_answer(part: _Predicting, targets: list[Any]) -> tuple[Any, str]:
    if isinstance(part, SequenceRegressor):
        mean = np.mean([each for each, _ in number_pairs(targets, targets)], axis=0)
        return mean.tolist(), "the mean"
    counts = Counter(label for each in targets for label in _labels_of(part, each))
    del counts[IGNORED]
    answer = [label for label, _ in counts.most_common(1)]
    return LabelSet(answer) if part.multi_label else answer, excerpt("".join(answer))


def _scores(assembly: Assembly, dataset: Dataset, series: str, answer: Any) -> Iterator[str]:
    outputs = {series: [answer] * len(dataset)}
    for each in assembly.evaluations:
        if is_pure(each.evaluator) and can_evaluate(each, dataset, outputs):
            score = each.evaluator(*compared(assembly, each, dataset, outputs))
            yield f"{each.evaluator.name} {score:.4g}"
