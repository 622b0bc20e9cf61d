"""The old ways to make a dataset, with a key for each series. They all lead to `dataset.load`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from runner.arguments import Count
from runner.dataset import Dataset, load, read_given_lines
from runner.errors import Problem, Setting, SettingError, did_you_mean
from runner.readers import LineReader, Reader, RecordReader, UtfPlainTextReader

_Preprocessor = Callable[[Any], Any]
_LAZY_BUFFER = 5000


def load_dataset_from_files(
    name: str,
    lazy: bool = False,
    preprocessors: list[tuple[str, str, _Preprocessor]] | None = None,
    **kwargs: Any,
) -> Dataset:
    """A dataset from keys that name its series.

    Args:
        lazy: Stream the data.
        preprocessors: `(source, new series, function)` for each series to derive.
        kwargs: `s_NAME` is a glob, a list of globs, or `(globs, reader)`. `s_NAME_out` is where
            an output is written. `pre_NAME` is a function of whole series.
    """
    keys = _Keys(kwargs, ["lazy", "preprocessors"])
    for index, (source, series, function) in enumerate(preprocessors or ()):
        keys.entries.append((series, (function, source), Setting(None, "preprocessors", (index,))))
    return keys.load(name, _LAZY_BUFFER if lazy else None)


def dataset_from_files(
    name: str = "dataset",
    preprocessor: _Preprocessor | None = None,
    random_seed: Count | None = None,
    **kwargs: Any,
) -> Dataset:
    """The earliest form of `load_dataset_from_files`.

    Args:
        preprocessor: Applied to each example of every series that is read.
        random_seed: Decides the order of training, in place of the experiment's seed.
        kwargs: As for `load_dataset_from_files`.
    """
    dataset = _Keys(kwargs, ["preprocessor", "random_seed"], preprocessor).load(name, None)
    dataset.random_seed = random_seed
    return dataset


class _Keys:
    """Translates the old keys to the arguments of `load`, and its errors back to the old keys."""

    def __init__(
        self, keys: Mapping[str, Any], options: list[str], preprocessor: _Preprocessor | None = None
    ) -> None:
        self.entries: list[tuple[str, Any, Setting]] = []
        self._outputs: list[Any] = []
        self._problems: list[Problem] = []
        for key, value in keys.items():
            kind, _, series = key.partition("_")
            here, wanted = Setting(None, key), None
            if kind not in ("s", "pre") or not series:
                forms = f"the keys are s_NAME, s_NAME_out, pre_NAME, {', '.join(options)}"
                hint = did_you_mean(key, ["name", *options]) or f"{forms}; dataset.load has more"
                self._problems.append(Problem(f"unknown argument '{key}'", here, hint))
            elif kind == "pre":
                if callable(value):
                    self.entries.append((series, value, here))
                else:
                    wanted = "a function of whole series"
            elif series.endswith("_out"):
                wanted = None if value and isinstance(value, str) else "a path"
                self._outputs.append((series.removesuffix("_out"), value))
            else:
                is_pair = isinstance(value, tuple) and len(value) == 2
                globs, reader = value if is_pair else (value, UtfPlainTextReader)
                if callable(globs) or not callable(reader):
                    wanted = "a path, a list of paths or (paths, reader)"
                else:
                    reader = reader if preprocessor is None else _Preprocessed(reader, preprocessor)
                    self.entries.append((series, (globs, reader), here))
            if wanted:
                self._problems.append(Problem(f"'{key}' must be {wanted}", here))

    def load(self, name: str, buffer_size: int | None) -> Dataset:
        if not self.entries and not self._problems:
            raise SettingError("the dataset has no series", hint='name one: s_source="train.en"')
        series, data = [each[0] for each in self.entries], [each[1] for each in self.entries]
        try:
            dataset = load(name, series, data, outputs=self._outputs, buffer_size=buffer_size)
        except SettingError as error:
            self._problems += map(self._moved, error.problems)
        if self._problems:
            raise SettingError.gather(self._problems)
        return dataset

    def _moved(self, problem: Problem) -> Problem:
        def written(setting: Setting) -> Setting:
            is_entry = setting.argument in ("series", "data") and setting.index
            return self.entries[setting.index[0]][2] if is_entry else setting

        related = tuple(map(written, problem.related))
        return replace(problem, setting=written(problem.setting), related=related)


@dataclass(frozen=True)
class _Preprocessed(RecordReader):
    """A reader that preprocesses another reader's examples and keeps their line numbers."""

    reader: Reader
    preprocessor: _Preprocessor

    @property
    def cache_key(self) -> Sequence[object]:
        return self.reader, self.preprocessor

    def records(self, path: str) -> Iterator[tuple[int, Any]]:
        if isinstance(self.reader, RecordReader):
            return self.reader.records(path)
        read = self.reader.lines if isinstance(self.reader, LineReader) else self.reader
        return enumerate(read([path]), 1)

    def check(self, record: Any) -> None:
        (self.reader.check if isinstance(self.reader, RecordReader) else self._read)(record)

    def parse(self, record: Any) -> Any:
        return self.preprocessor(self._read(record))

    def from_line(self, line: str) -> Any:
        (example,) = read_given_lines([line], self.reader, "<input>")
        return self.preprocessor(example)

    def _read(self, record: Any) -> Any:
        if isinstance(self.reader, LineReader | RecordReader):
            return self.reader.parse(record)
        return record
