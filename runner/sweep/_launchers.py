"""Starts trials as processes of this machine, or as jobs of a cluster through submitit."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch

from runner import secrets
from runner.errors import Diagnostic, RunnerError, require
from runner.run_folder.sweep import STOPPED, TRIAL_VARIABLE
from runner.sweep._declaration import Declaration

# A search learns only from trials that have ended, so it cannot submit all at once.
_SEARCH_JOBS = 4
# submitit would end a job after 5 minutes, or 2 on this machine.
_DEFAULT_OPTIONS = {"timeout_min": 24 * 60}
_MOST_REQUEUES = 1000
# Slurm is asked about its jobs at least this often.
_ASKING_SECONDS = 60
_COMMAND_VARIABLE = "RUNNER_TRIAL_COMMAND"
_ALIVE = ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "REQUEUED", "PREEMPTED", "COMPLETING")


class Job(Protocol):
    """A trial that has been started.

    Attributes:
        name: The id by which a later sweep finds the job, if it can outlive this sweep.
        error: Why it failed, if its log cannot say.
        is_preempted: The cluster stopped it, so it may be started again. A person's stop is final.
    """

    name: str | None
    error: str | None
    is_preempted: bool

    def status(self) -> int | None:
        """The exit status, once there is one. It is `STOPPED` if the trial was told to stop."""

    def stop(self) -> None:
        """Ask it to save and end."""


class LocalJob:
    """A trial as a child process. It saves and ends when its standard input is closed."""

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
                start_new_session=True,  # Ctrl-C goes only to the sweep, which stops its trials.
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


class LocalLauncher:
    """Starts trials on this machine, and shares out its cores and GPUs among them.

    `jobs` trials run at once: by default one for each GPU, or else one.
    """

    def __init__(self, jobs: int | None, trials: int, known_secrets: Sequence[str]) -> None:
        self._secrets = known_secrets
        count = torch.cuda.device_count()
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._gpus = listed.split(",")[:count] if listed else list(map(str, range(count)))
        self.jobs = min(jobs or count or 1, trials)
        self.threads = max(1, torch.get_num_threads() // self.jobs)
        self._slots: list[LocalJob | None] = [None] * self.jobs

    def start(self, command: Sequence[str], log: Path) -> Job:
        slot = next(n for n, job in enumerate(self._slots) if not job or job.status() is not None)
        variables = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(self.threads))
        variables[TRIAL_VARIABLE] = json.dumps(self._secrets)
        if self._gpus:
            variables["CUDA_VISIBLE_DEVICES"] = self._gpus[slot % len(self._gpus)]
        self._slots[slot] = job = LocalJob(command, log, variables)
        return job

    def find(self, name: str) -> Job | None:
        """Local trials end with their sweep, so there is never one to find."""
        return None


class ClusterLauncher:
    """Submits trials through submitit, with at most `jobs` of them queued or running at once."""

    def __init__(
        self, declared: Declaration, folder: Path, trials: int, known_secrets: Sequence[str]
    ) -> None:
        self._secrets = known_secrets
        self._submitit, self._folder = require("submitit", "slurm"), folder
        self._is_slurm, self._watcher = declared.cluster == "slurm", _slurm_watcher()
        self.jobs = declared.jobs or (_SEARCH_JOBS if declared.search else trials)
        try:
            self._executor = self._submitit.AutoExecutor(
                folder, declared.cluster, slurm_max_num_timeout=_MOST_REQUEUES
            )
        except RuntimeError as error:
            raise RunnerError([Diagnostic(str(error), declared.place("cluster"))]) from None
        try:
            self._executor.update_parameters(**_DEFAULT_OPTIONS | declared.cluster_options)
        except (NameError, ValueError, TypeError, AssertionError) as error:
            place = declared.place("cluster_options")
            raise RunnerError([Diagnostic(f"submitit refuses this: {error}", place)]) from None

    def start(self, command: Sequence[str], log: Path) -> Job:
        # submitit stores a job in the sweep's folder, so secrets travel in the job's environment.
        variables = {
            TRIAL_VARIABLE: json.dumps(self._secrets),
            _COMMAND_VARIABLE: json.dumps(command),
        }
        training = _Training(
            None if any(map(self._holds_secret, command)) else command, log.absolute()
        )
        try:
            with _environment(variables):
                return self._watched(self._executor.submit(training))
        except RuntimeError as error:
            raise RunnerError(f"the job was not accepted: {error}") from None

    def find(self, name: str) -> Job | None:
        """A job that a killed sweep submitted, if it is still queued or running."""
        job = self._submitit.SlurmJob(self._folder, name) if self._is_slurm else None
        return self._watched(job) if job is not None and job.state in _ALIVE else None

    def _holds_secret(self, argument: str) -> bool:
        return secrets.hide(argument) != argument or any(x in argument for x in self._secrets)

    def _watched(self, job: Any) -> Job:
        if self._is_slurm:
            job.watcher = self._watcher
        return _ClusterJob(job)


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]


def _slurm_watcher() -> Any:
    class Watcher(require("submitit.slurm.slurm", "slurm").SlurmInfoWatcher):  # type: ignore[misc]
        """submitit's watcher, but it knows that a suspended or starting job has not ended."""

        def is_done(self, job_id: str, mode: str = "standard") -> bool:
            return super().is_done(job_id, mode) and self.get_state(job_id, "cache") not in _ALIVE

    return Watcher(delay_s=_ASKING_SECONDS)


class _ClusterJob:
    """A trial as a job of submitit."""

    def __init__(self, job: Any) -> None:
        self._job, self._stopped = job, False
        self.name: str | None = str(job.job_id)
        self.error: str | None = None
        self.is_preempted = False
        # How often Slurm had been asked when it first showed the job as pre-empted.
        self._preempted_at: int | None = None

    def status(self) -> int | None:
        # Slurm is asked only now and then, so a cancelled job is not waited for.
        if self._stopped:
            return 1
        job = self._job
        if not job.done():
            if not self._stays_preempted():
                return None
            # Cancel it, or Slurm might still requeue it beside the new job for the same trial.
            job.cancel(check=False)
            self.is_preempted = True
            return STOPPED
        if _stop_mark(job.paths).exists() and not job.paths.result_pickle.exists():
            self.is_preempted = not job.state.startswith("CANCELLED")
            return STOPPED
        if job.exception():
            self.error = f"job {self.name} ended as {job.state}; see {job.paths.stderr}"
            return 1
        return int(job.result())

    def stop(self) -> None:
        self._job.cancel(check=False)
        self._stopped = True

    def _stays_preempted(self) -> bool:
        """Whether two answers in a row say "PREEMPTED". A requeued job leaves that state."""
        if self._job.state != "PREEMPTED":
            self._preempted_at = None
            return False
        if self._preempted_at is None:
            self._preempted_at = self._job.watcher.num_calls
        return self._job.watcher.num_calls > self._preempted_at


def _stop_mark(paths: Any) -> Path:
    """A job leaves this file in place of a result when it was told to stop."""
    return paths.result_pickle.with_suffix(".stopped")


class _Training:
    """The callable that a cluster's job runs. A `command` of None is read from the environment."""

    def __init__(self, command: Sequence[str] | None, log: Path) -> None:
        self._command, self._log = command, log

    def __call__(self) -> int:
        mark = _stop_mark(require("submitit", "slurm").JobEnvironment().paths)
        mark.unlink(missing_ok=True)
        inherited = json.loads(os.environ.pop(_COMMAND_VARIABLE, "null"))
        if (command := self._command or inherited) is None:
            raise RunnerError("an override holds a secret, so jobs must inherit the environment")
        self._process = LocalJob(command, self._log, {})
        # Slurm announces a pre-emption with SIGTERM, which submitit's own handler ignores.
        signal.signal(signal.SIGTERM, lambda *_: self._process.stop())
        if (status := self._process.wait()) == STOPPED:
            # Slurm may queue this job again, and a result would tell the sweep that it is over.
            mark.touch()
            sys.exit(STOPPED)
        return status

    def checkpoint(self) -> Any:
        """submitit calls this before a time limit, and queues what it returns."""
        self._process.stop()
        self._process.wait()
        again = _Training(self._command, self._log)
        return require("submitit", "slurm").helpers.DelayedSubmission(again)
