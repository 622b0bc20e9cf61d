"""Trials as processes of this machine, which share out its cores and GPUs."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import torch

from runner._sweep_folder import STOPPED, TRIAL_VARIABLE


class Job(Protocol):
    """A trial at work. `name` lets a later sweep find it again, if it can outlive this one."""

    name: str | None
    # Why it failed, where its log cannot say.
    error: str | None
    # Whether it was a cluster that stopped it, and not a person who wants it to stay stopped.
    is_preempted: bool

    def status(self) -> int | None:
        """The exit status, once there is one. It is `STOPPED` if the trial was told to stop."""

    def stop(self) -> None:
        """Ask it to save and end."""


class Process:
    name: str | None = None
    error: str | None = None
    is_preempted = False

    def __init__(self, command: Sequence[str], log: Path, variables: Mapping[str, str]) -> None:
        with log.open("ab") as file:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                env={TRIAL_VARIABLE: "[]", **os.environ, **variables},
                start_new_session=True,  # Ctrl-C reaches the sweep alone, which tells its trials.
            )

    def status(self) -> int | None:
        if (status := self._process.poll()) is not None:
            self.stop()
        # Before and after its training loop, a trial has nothing to save and lets SIGTERM end it.
        return STOPPED if status == -signal.SIGTERM else status

    def stop(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()

    def wait(self) -> int:
        # `Popen.wait` holds a lock, so a signal's handler could not wait too.
        while (status := self.status()) is None:
            time.sleep(0.2)
        return status


class Machine:
    """`jobs` is how many trials run at once: by default one for each GPU, or else one."""

    def __init__(self, jobs: int | None, trials: int, known_secrets: Sequence[str]) -> None:
        self._secrets = known_secrets
        count = torch.cuda.device_count()
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._gpus = listed.split(",")[:count] if listed else list(map(str, range(count)))
        self.jobs = min(jobs or count or 1, trials)
        self._threads = max(1, torch.get_num_threads() // self.jobs)
        self._slots: list[Process | None] = [None] * self.jobs

    def start(self, command: Sequence[str], log: Path) -> Job:
        slot = next(n for n, job in enumerate(self._slots) if not job or job.status() is not None)
        variables = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(self._threads))
        variables[TRIAL_VARIABLE] = json.dumps(self._secrets)
        if self._gpus:
            variables["CUDA_VISIBLE_DEVICES"] = self._gpus[slot % len(self._gpus)]
        self._slots[slot] = job = Process(command, log, variables)
        return job

    def find(self, name: str) -> Job | None:
        """Its processes end with their sweep."""
        return None
