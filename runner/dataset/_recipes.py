"""How each series of a dataset is made, so that other inputs can be given the same treatment."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from runner.dataset._series import Computed, Mapped, Series
from runner.errors import Problem, Setting
from runner.readers import Reader, UtfPlainTextReader

Preprocessor = Callable[[Any], Any]
SeriesFunction = Callable[[dict[str, Callable[[], Iterator[Any]]]], Iterable[Any]]


class MissingSeriesError(KeyError):
    """A recipe needs a series that is not there. The first argument is its name."""


@dataclass(frozen=True)
class Read:
    patterns: tuple[str, ...] = ()
    reader: Reader = UtfPlainTextReader

    def sources(self) -> list[str]:
        return []


@dataclass(frozen=True)
class PerExample:
    function: Preprocessor
    source: str

    def sources(self) -> list[str]:
        return [self.source]

    def derive(self, available: Mapping[str, Series]) -> Series:
        if self.source not in available:
            raise MissingSeriesError(self.source)
        return Mapped(self.function, available[self.source])


class FromAll:
    """A function of whole series. Which of `offered` it reads shows only when it runs."""

    def __init__(self, function: SeriesFunction, offered: list[str]) -> None:
        self._function, self._offered = function, offered
        self._sources: list[str] | None = None

    def sources(self) -> list[str]:
        if self._sources is None:
            factories = _Factories(dict.fromkeys(self._offered, ()))
            # A function may object to empty data. By then it has asked for what it reads.
            with suppress(Exception):
                next(iter(self._function(factories)))
            self._sources = factories.used
        return self._sources

    def derive(self, available: Mapping[str, Series]) -> Series:
        offered = {name: available[name] for name in self._offered if name in available}
        factories = _Factories(offered)
        length = sum(1 for _ in self._function(factories))
        self._sources = self._sources or factories.used
        sources = [offered[name] for name in factories.used]
        return Computed(partial(self._compute, offered), length, sources)

    def _compute(self, offered: Mapping[str, Series]) -> Iterable[Any]:
        return self._function(_Factories(offered))


Recipe = Read | PerExample | FromAll


class _Factories(dict[str, Callable[[], Iterator[Any]]]):
    """An iterator factory for each series. It notes which ones are called."""

    def __init__(self, series: Mapping[str, Iterable[Any]]) -> None:
        super().__init__({name: partial(self._open, name, each) for name, each in series.items()})
        self.used: list[str] = []

    def __missing__(self, name: str) -> Callable[[], Iterator[Any]]:
        raise MissingSeriesError(name)

    def _open(self, name: str, examples: Iterable[Any]) -> Iterator[Any]:
        if name not in self.used:
            self.used.append(name)
        return iter(examples)


def unequal_lengths(
    dataset: str, series: Mapping[str, Series], settings: Mapping[str, Setting]
) -> list[Problem]:
    """A problem for each series whose length is not that of the first."""

    def described(name: str) -> str:
        files = series[name].files()
        shown = ", ".join(files if len(files) <= 3 else [*files[:2], f"{len(files) - 2} more"])
        return f"'{name}' ({shown})" if files else f"'{name}'"

    # A preprocessor's series has the length of its source, and would only repeat the problem.
    names = [name for name, each in series.items() if not isinstance(each, Mapped)]
    return [
        Problem(
            f"the series of dataset '{dataset}' differ in their number of examples: "
            f"{described(name)} has {len(series[name])}, "
            f"and {described(names[0])} has {len(series[names[0]])}",
            settings.get(name, Setting()),
            hint="each example needs one line in every file; a blank line counts, even at the end"
            if series[name].files()
            else None,
            related=(settings[names[0]],) if settings else (),
        )
        for name in names[1:]
        if len(series[name]) != len(series[names[0]])
    ]
