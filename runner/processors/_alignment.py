"""Word alignments as matrices."""

import re
from collections.abc import Sequence

import numpy as np

from runner.arguments import PositiveInt
from runner.errors import SettingError
from runner.processors._text import tokens_of
from runner.readers import excerpt, number_type
from runner.storage import digest

_LINK = re.compile(r"(\d{1,9})[-:](\d{1,9})(?:/((?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?))?")


class WordAlignmentPreprocessor:
    """Turns links such as `0-2`, `0:2` or `0-2/0.5` into a matrix [target_len, source_len].

    A link is a source position, a target position and perhaps a weight. Those past the matrix's
    edge are dropped.

    Args:
        source_len: The number of columns, one for each source position.
        target_len: The number of rows, one for each target position.
        dtype: The NumPy type of the matrix; `normalize` needs floats.
        normalize: Scale each row that has a link to sum to 1.
        zero_based: Whether the first position is 0, and not 1.
    """

    cache_key: str | None = None

    def __init__(
        self,
        source_len: PositiveInt,
        target_len: PositiveInt,
        dtype: type | str = np.float32,
        normalize: bool = True,
        zero_based: bool = True,
    ) -> None:
        self.source_len, self.target_len = source_len, target_len
        self.dtype, self.normalize, self.zero_based = number_type(dtype), normalize, zero_based
        if normalize and self.dtype.kind != "f":
            message = f"rows that sum to 1 cannot be held as {self.dtype}"
            raise SettingError(message, "dtype", hint="use floats, or normalize=False")
        self.cache_key = digest("alignment", vars(self))

    def __call__(self, sentence: Sequence[str]) -> np.ndarray:
        matrix = np.zeros((self.target_len, self.source_len), self.dtype)
        for token in tokens_of(sentence):
            if not (link := _LINK.fullmatch(token)):
                hint = "write SOURCE-TARGET or SOURCE-TARGET/WEIGHT, as in 0-2 or 0-2/0.5"
                raise SettingError(f"{excerpt(token)} is not an alignment link", hint=hint)
            source, target = (int(each) - (not self.zero_based) for each in link.group(1, 2))
            if min(source, target) < 0:
                raise SettingError(f"{excerpt(token)} has a position 0, but zero_based is False")
            if source < self.source_len and target < self.target_len:
                matrix[target, source] = float(link[3] or 1)
        if self.normalize:
            sums = matrix.sum(axis=1, keepdims=True)
            np.divide(matrix, sums, out=matrix, where=sums > 0)
        return matrix
