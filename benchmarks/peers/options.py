"""The options that the command line passes to each benchmark."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    """The paths are absolute.

    Args:
        data: Multi30k, with `raw/` and `tok/` in it.
        venvs: Where the peers are installed.
        work: An existing folder for the runs, which all rows share.
        precision: "float32" keeps every toolkit from using bfloat16.
        bleu: The score at which `quality` stops.
        only: The one toolkit that `training`, `recurrent` and `quality` run, if not all.
        model: A trained run of `workload.ini`, for `decoding`.
    """

    data: Path
    venvs: Path
    work: Path
    repeats: int = 3
    threads: int = 2
    precision: str = "auto"
    bleu: float = 35.0
    only: str | None = None
    model: Path | None = None
