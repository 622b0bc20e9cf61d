"""The writer that chooses a format by the data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from runner.readers._lines import check_encoding
from runner.writers._arrays import numpy_array_writer, numpy_dict_writer
from runner.writers._files import Writer
from runner.writers._text import text_writer


def auto_writer(encoding: str = "utf-8") -> Writer:
    """Writes arrays as `.npy`, dicts of arrays as `.npz`, and anything else as lines of text.

    Args:
        encoding: The encoding of the file, if it is text.
    """
    return _AutoWriter(encoding)


@dataclass(frozen=True)
class _AutoWriter:
    kind_description: ClassVar[str] = "a writer"

    encoding: str

    def __post_init__(self) -> None:
        check_encoding(self.encoding)

    def __call__(self, path: str, data: Iterable[Any]) -> None:
        if isinstance(data, np.ndarray):
            numpy_array_writer(path, data)
            return
        examples = list(data)
        first = examples[0] if examples else None
        if _is_array(first):
            numpy_array_writer(path, examples)
        elif isinstance(first, Mapping) and any(map(_is_array, first.values())):
            numpy_dict_writer(path, examples)
        else:
            text_writer(self.encoding)(path, examples)


def _is_array(example: Any) -> bool:
    return getattr(example, "ndim", 0) > 0


AutoWriter = auto_writer()
