"""The section `[sweep]`: reading it, finding its mistakes, and listing the points of a grid."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from runner.config.document import Document, Section
from runner.config.printing import format_value, withhold_secrets
from runner.config.reading import parse_value
from runner.config.values import WithSecrets, leaves
from runner.errors import Diagnostic, Location, RunnerError, did_you_mean

SEED = "random_seed"
MAX_TRIALS = 10_000
# The values of one trial, as INI text, by "section.key".
Point = dict[str, str]


def identity(settings: Point) -> frozenset[tuple[str, str]]:
    """A key that is equal for equal points, whether a value is written as 1e-3 or as 0.001."""
    return frozenset((target, _canonical(text)) for target, text in settings.items())


def _canonical(text: str) -> str:
    is_word = text[:1] not in "\"'[({"
    return format_value(parse_value(text)) if is_word else text


def _is_count(value: Any) -> bool:
    return type(value) is int and 1 <= value <= MAX_TRIALS


def _is_table(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(isinstance(key, str) for key in value)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value) and "\0" not in value


def _are_seeds(value: Any) -> bool:
    is_list = isinstance(value, list) and all(type(each) is int for each in value)
    return _is_count(value) or (is_list and len(set(value)) == len(value) > 0)


# For each key: a test of its value, and the words for what it must be.
_COUNT = _is_count, f"a whole number from 1 to {MAX_TRIALS:,}"
_KEYS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "output": (_is_text, "the path of a folder, in quotes"),
    "grid": (_is_table, 'lists by setting, such as {"adam.lr": [1e-3, 3e-3]}'),
    "seeds": (_are_seeds, "how many seeds there are, or a list of different ones"),
    "folds": (lambda value: _is_count(value) and value > 1, "a whole number from 2"),
    "search": (_is_table, 'ranges or lists by setting, such as {"adam.lr": (1e-4, 1e-2, "log")}'),
    "trials": _COUNT,
    "prune": (lambda value: isinstance(value, bool), "True or False"),
    "storage": (_is_text, "the URL of a database, in quotes"),
    "jobs": _COUNT,
    "cluster": (lambda value: value in ("slurm", "local"), '"slurm" or "local"'),
    "cluster_options": (_is_table, 'submitit\'s options, such as {"timeout_min": 600}'),
}
# The keys that have no effect without another key.
_NEEDS = {"trials": "search", "prune": "search", "storage": "search", "cluster_options": "cluster"}


@dataclass
class Declaration:
    """The checked keys of `[sweep]`. A "target" is the name of a setting, such as "adam.lr".

    `splits` are the experiment's sections of `dataset.split`, which `folds` applies to.
    """

    section: Section
    splits: list[str]
    output: str | None = None
    grid: dict[str, list[Any]] = field(default_factory=dict)
    seeds: int | list[int] | None = None
    folds: int | None = None
    search: dict[str, Any] = field(default_factory=dict)
    trials: int = 20
    prune: bool = True
    storage: str | None = None
    jobs: int | None = None
    cluster: str | None = None
    cluster_options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, section: Section, document: Document) -> "Declaration":
        values: dict[str, Any] = {}
        mistakes = []
        for entry in section.entries.values():
            key = entry.key.lower()
            if entry.inherited_default or (key in _KEYS and entry.value is None):
                continue
            if key not in _KEYS:
                hint = did_you_mean(key, _KEYS) or f"it takes {', '.join(_KEYS)}"
                if "." in key:
                    hint = f'write grid={{"{entry.key}": [...]}}'
                message = f"[sweep] has no key '{entry.key}'"
                mistakes.append(Diagnostic(message, entry.key_location, hint))
            elif not _KEYS[key][0](entry.value):
                mistakes.append(Diagnostic(f"'{key}' must be {_KEYS[key][1]}", entry.locate()))
            else:
                values[key] = entry.value
        splits = [name for name, each in document.sections.items() if _is_split(each)]
        declared = cls(section, splits, **values)
        if mistakes := mistakes or list(declared._conflicts(set(values))):
            raise RunnerError(mistakes)
        return declared

    def points(self) -> list[Point]:
        """Each point with each seed and fold. All get their first before any gets its second."""
        choices = list(map(self.choices, self.grid))
        grid = [dict(zip(self.grid, each, strict=True)) for each in product(*choices)]
        return [x | seed | fold for seed in self._seeds() for fold in self._folds() for x in grid]

    def choices(self, target: str) -> list[str]:
        """A setting's values as INI text. Numbers keep their spelling, as a name may show them."""
        key, table = ("search", self.search) if self.search else ("grid", self.grid)
        entry, place = self.section.entry(key), list(table).index(target)
        assert entry is not None
        return [
            (type(value) in (int, float) and entry.spelling((place, item))) or format_value(value)
            for item, value in enumerate(table[target])
        ]

    def require_no_secret(self, document: Document) -> None:
        """Refuse a secret in the keys that are copied to the sweep's record and job scripts."""
        withheld = withhold_secrets(document).sections[self.section.name]
        hints = dict.fromkeys(["grid", "search"], "vary a variable that holds the rest of the text")
        hints["cluster_options"] = "put it in the environment, which the jobs inherit"
        for key, value in withheld.items():
            if key.lower() not in hints:
                continue
            for index, leaf in leaves(value):
                if isinstance(leaf, WithSecrets):
                    message = f"'{key}' holds a secret, which would be stored in the sweep's folder"
                    place = self.place(key, *index)
                    raise RunnerError([Diagnostic(message, place, hints[key.lower()])])

    def require_unset(self, overridden: Iterable[str]) -> None:
        """Refuse an override of a varied setting, which each point would silently replace."""
        names = set(map(_normal, overridden))
        for target in [*self.grid, *self.search, *[SEED] * bool(self.seeds), *self._folds()[0]]:
            if _normal(target) in names:
                message = f"'{target}' is varied by the sweep, and also set for all trials"
                raise RunnerError([Diagnostic(message, self.locate(target))])

    def locate(self, target: str, text: str | None = None) -> Location:
        """Where a setting is declared, or this one of its values."""
        key, table = ("search", self.search) if self.search else ("grid", self.grid)
        if target not in table:
            return self.place("folds" if target in self._folds()[0] else "seeds")
        texts = self.choices(target) if isinstance(table[target], list) else []
        item = [texts.index(text)] if text in texts else []
        return self.place(key, list(table).index(target), *item)

    def place(self, key: str, *index: int) -> Location:
        """Where a key of the section is written, or the item at `index` within its value."""
        entry = self.section.entry(key)
        return self.section.location if entry is None else entry.locate(index)

    def _seeds(self) -> list[Point]:
        seeds = range(1, self.seeds + 1) if isinstance(self.seeds, int) else self.seeds
        return [{}] if seeds is None else [{SEED: str(seed)} for seed in seeds]

    def _folds(self) -> list[Point]:
        """A fold takes the place of the split's own validation set."""
        if self.folds is None:
            return [{}]
        fixed = {"validation": "None", "folds": str(self.folds)}
        return [
            {f"{name}.{key}": text for name in self.splits for key, text in settings.items()}
            for settings in (fixed | {"fold": str(fold + 1)} for fold in range(self.folds))
        ]

    def _conflicts(self, given: set[str]) -> Iterator[Diagnostic]:
        if self.folds and not self.splits:
            yield Diagnostic("folds need a section of dataset.split", self.place("folds"))
        if not given & {"grid", "seeds", "folds", "search"}:
            hint = "--resume needs the flags that the sweep began with, too"
            yield Diagnostic(
                "the sweep needs a grid, seeds, folds or a search", self.section.location, hint
            )
        for key, needed in _NEEDS.items():
            if key in given and needed not in given:
                yield Diagnostic(f"'{key}' has no effect without '{needed}'", self.place(key))
        if self.search and given & {"grid", "seeds", "folds"}:
            hint = "search first, and then give the best point several seeds"
            yield Diagnostic("a search takes no grid, seeds or folds", self.place("search"), hint)
            return
        for target, values in (self.search or self.grid).items():
            if fault := self._fault(target, values):
                yield Diagnostic(f"'{target}' {fault}", self.locate(target))
                return
        if (
            count := math.prod(map(len, [*self.grid.values(), self._seeds(), self._folds()]))
        ) > MAX_TRIALS:
            message = f"the sweep has {count:,} trials, and the limit is {MAX_TRIALS:,}"
            yield Diagnostic(message, self.place("grid"), "a search tries fewer")

    def _fault(self, target: str, values: Any) -> str | None:
        """What is wrong with a setting's values, if anything, as the end of a sentence."""
        name = _normal(target)
        if list(map(_normal, self.search or self.grid)).count(name) > 1:
            return "is named twice"
        if (
            name == "output"
            or name.startswith("sweep.")
            or (name == SEED and self.seeds)
            or name in map(_normal, self._folds()[0])
        ):
            return "is set by the sweep itself"
        if "=" in target or "\n" in target:
            return "is not of the form section.key"
        if self.search and isinstance(values, tuple):
            return _range_fault(values)
        if not isinstance(values, list) or not values:
            return f"needs a list of values{', or a range (low, high)' if self.search else ''}"
        texts = list(map(format_value, values))
        if len(set(texts)) == len(texts):
            return None
        is_spelled_alike = len(set(self.choices(target))) < len(texts)
        return "has the same value twice" + ("" if is_spelled_alike else "; a string needs quotes")


def _is_split(section: Section) -> bool:
    entry = section.entry("class")
    return entry is not None and str(entry.value).removeprefix("runner.") == "dataset.split"


def _normal(target: str) -> str:
    return target.strip().lower().removeprefix("main.")


def _range_fault(values: tuple[Any, ...]) -> str | None:
    bounds, scale = values[:2], values[2:]
    are_numbers = all(type(each) in (int, float) and math.isfinite(each) for each in bounds)
    if len(bounds) < 2 or not are_numbers or scale not in ((), ("log",)):
        return 'needs a range, as (low, high) or (low, high, "log"), or a list of choices'
    if bounds[0] >= bounds[1]:
        return "needs its lower bound first"
    return "needs bounds above 0 for a log scale" if scale and bounds[0] <= 0 else None
