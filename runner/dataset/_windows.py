"""A long text, cut into windows for a language model."""

import random
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from runner.arguments import InputGlob, PositiveInt
from runner.dataset._dataset import BatchingScheme, Dataset, OutputEntry
from runner.dataset._files import matching_files
from runner.dataset._load import Place, is_unopened, stretch_of
from runner.dataset._series import Read, Series
from runner.dataset._torch import IndexedDataset, Rows
from runner.errors import Location
from runner.readers import LineReader, read_text
from runner.storage import digest
from runner.writers import ExactText


class TextWindow(ExactText):
    """A piece of a longer text. The text goes on after it, so a model learns no end token there."""


def from_text(
    name: str,
    path: InputGlob,
    window: PositiveInt,
    series: str = "text",
    start: Place | None = None,
    stop: Place | None = None,
    encoding: str = "utf-8",
    batching: BatchingScheme | None = None,
    outputs: list[OutputEntry] | None = None,
) -> Dataset:
    """A long text in windows. Training moves them at random; scoring reads each character once.

    Args:
        name: What logs and messages call it.
        path: The file, or a glob of files that follow one another. The text is held in memory.
        window: How many characters an example has.
        series: The name of its one series.
        start: Leave out this many of the first characters, or this share of them, such as 0.9.
        stop: Leave out all that comes after this many characters, or after this share of them.
        encoding: The text encoding of the files.
        batching: Takes the place of the experiment's batch size for this dataset.
        outputs: What to write: `(series, path)` or `(series, path, writer)`.
    """
    # Text that a user gives later is a window too, so that its score counts no end token.
    recipe = Read((path,), LineReader(TextWindow, encoding))
    if is_unopened():
        dataset = Dataset(name, {series: []}, batching, outputs)
    else:
        windows = _Windows(matching_files(path), encoding, window, start, stop)
        dataset = _WindowedText(name, series, windows, batching, outputs)
    dataset.recipes = {series: recipe}
    return dataset


class _Windows(Series):
    """The windows of a text, one after another. The last may be shorter."""

    def __init__(
        self, paths: list[str], encoding: str, size: int, start: float | None, stop: float | None
    ) -> None:
        texts = [read_text(path, encoding).replace("\r\n", "\n") for path in paths]
        self._paths, self._size, self._text = paths, size, "".join(texts)
        self._file_starts = list(accumulate(map(len, texts), initial=0))
        self._kept = stretch_of(len(self._text), start, stop, "characters")
        self._starts = self._kept[::size]

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> TextWindow:
        return self._from(self._starts[index])

    def __iter__(self) -> Iterator[TextWindow]:
        return map(self._from, self._starts)

    def moved(self, index: int) -> TextWindow:
        """This window, moved by up to half its size in either direction."""
        start = self._starts[index] + random.randrange(self._size) - self._size // 2
        return self._from(max(min(start, self._kept.stop - self._size), self._kept.start))

    def files(self) -> list[str]:
        return list(self._paths)

    def locate(self, index: int) -> Location:
        start = self._starts[index]
        file = bisect_right(self._file_starts, start) - 1
        breaks = self._text.count("\n", self._file_starts[file], start)
        return Location(self._paths[file], breaks + 1)

    def content_hash(self) -> str:
        return digest(self._text[self._kept.start : self._kept.stop], self._size)

    def _from(self, start: int) -> TextWindow:
        return TextWindow(self._text[start : min(start + self._size, self._kept.stop)])


class _WindowedText(IndexedDataset):
    """Training seeds each fetch by its epoch and batch, so a resumed run gets the same windows."""

    def __init__(
        self,
        name: str,
        series: str,
        windows: _Windows,
        batching: BatchingScheme | None,
        outputs: list[OutputEntry] | None,
    ) -> None:
        super().__init__(name, Rows(windows, [series], 0), batching, outputs, None, None)
        self._windows, self._series = windows, {series: windows}

    def fetch_anew(self, indices: Sequence[int]) -> dict[str, list[Any]]:
        return {self.series[0]: list(map(self._windows.moved, indices))}
