"""A sweep's folder: a run folder for each trial, and the record of them all."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from runner.errors import RunnerError
from runner.storage import write_text

FORMAT_VERSION = 1
RECORD, LOGS, BEST, STUDY = "sweep.json", "logs", "best", "optuna.log"
# The exit status of a trial that was told to stop, and so has not failed. It is `EX_TEMPFAIL`.
STOPPED = 75
# This variable marks a process as a trial. It lists, as JSON, the secrets to keep out of its log.
TRIAL_VARIABLE = "RUNNER_TRIAL"

State = Literal["waiting", "finished", "failed", "pruned"]


@dataclass
class TrialEntry:
    """One trial.

    Attributes:
        name: Its run folder.
        settings: The values of its point, as INI text, by "section.key".
        experiment: A digest of the configuration that `state` is about.
        number: Its number in a search's study.
        job: Its job on a cluster.
    """

    name: str
    settings: dict[str, str]
    state: State = "waiting"
    error: str | None = None
    experiment: str | None = None
    number: int | None = None
    job: str | None = None


class SweepFolder:
    """Reads and writes the record of a sweep's trials."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    @property
    def holds_sweep(self) -> bool:
        return (self.path / RECORD).is_file()

    def read(self) -> list[TrialEntry]:
        if not self.holds_sweep:
            return []
        try:
            record = json.loads((self.path / RECORD).read_bytes())
            if record["format"] > FORMAT_VERSION:
                raise RunnerError(f"the sweep in '{self.path}' needs a later version of runner")
            return [TrialEntry(**each) for each in record["trials"]]
        except (ValueError, LookupError, TypeError) as error:
            raise RunnerError(f"'{self.path / RECORD}' is damaged: {error}") from None

    def write(self, entries: list[TrialEntry]) -> None:
        record = {"format": FORMAT_VERSION, "trials": list(map(asdict, entries))}
        write_text(self.path / RECORD, json.dumps(record, indent=1) + "\n")
