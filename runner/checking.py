"""Datasets against the parts that read them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from runner.dataset import Dataset
from runner.errors import Problem, RunnerError, Setting, did_you_mean
from runner.feeding import Field
from runner.graph import Node, Part
from runner.graph._walk import readers_of
from runner.runners import Runner
from runner.trainers import Trainer

__all__ = ["CheckingException", "check_dataset_and_coders"]


class CheckingException(RunnerError):
    """A dataset lacks series that a model reads."""


def check_dataset_and_coders(dataset: Dataset, runners: Iterable[Runner | Trainer | Part]) -> None:
    """Raise `CheckingException`, naming each series that is read and that `dataset` lacks.

    A runner needs its inputs and the references of its losses. Trainers and parts may be given too.
    """
    readers = readers_of(node for each in runners for node in nodes_of(each))
    missing = dict.fromkeys(
        f"'{field.series}', read by {_named(part)}"
        for field, part in readers.items()
        if field.series not in dataset
    )
    if missing:
        raise CheckingException(f"dataset '{dataset.name}' lacks series {'; '.join(missing)}")


def nodes_of(coder: Runner | Trainer | Part) -> list[Node]:
    if isinstance(coder, Runner):
        return [coder.fetch, *coder.losses.values()]
    if isinstance(coder, Trainer):
        return [objective.loss for leaf in coder.shares() for objective in leaf.objectives]
    return [coder, *filter(None, [getattr(coder, "cost", None)])]


def missing_series(
    needs: Sequence[tuple[Dataset, Mapping[Field, Part | None]]],
) -> Iterator[Problem]:
    """Blame the part for a series that no dataset has, and otherwise each dataset that lacks it."""
    lacking: dict[tuple[str, Part | None], list[Dataset]] = {}
    for dataset, readers in needs:
        for field, part in readers.items():
            if field.series not in dataset:
                datasets = lacking.setdefault((field.series, part), [])
                datasets += [] if dataset in datasets else [dataset]
    for (series, part), datasets in lacking.items():
        reader = series_setting(part, series, f"{_named(part)} reads it here")
        if len(needs) > 1 and not any(series in dataset for dataset, _ in needs):
            names = ", ".join(f"'{dataset.name}'" for dataset in datasets)
            known = dict.fromkeys(name for dataset in datasets for name in dataset.series)
            yield Problem(
                f"{_named(part)} reads series '{series}', which is missing from {names}",
                reader,
                did_you_mean(series, known) or f"the series are: {', '.join(known)}",
                (Setting(datasets[0], "series", remark="the series are named here"),),
            )
            continue
        for dataset in datasets:
            yield Problem(
                f"dataset '{dataset.name}' has no series '{series}', which {_named(part)} reads",
                Setting(dataset, "series"),
                f"it has: {', '.join(dataset.series)}",
                (reader,),
            )


def series_setting(part: Part | None, series: str, remark: str = "") -> Setting:
    """Where a part was told to read a series."""
    several = getattr(part, "data_ids", ())
    if not hasattr(part, "data_id") and series in several:
        return Setting(part, "data_ids", (list(several).index(series),), remark)
    return Setting(part, "data_id", remark=remark)


def _named(part: Part | None) -> str:
    return "the model" if part is None else f"'{(part.built_by or part).name}'"
