import multiprocessing
import os
import sys

import pytest

from runner.cli import main
from runner.sweep import _launchers


class Forked:
    """Stands in for a trial's process. It is a fork, so it need not import torch again."""

    name = error = None
    is_preempted = False

    def __init__(self, command, log, variables):
        def train():
            with log.open("a") as sys.stderr:
                sys.stdout = sys.stderr
                status = main(command[3:])
            os._exit(status)

        self.command, self.variables = command, variables
        self._process = multiprocessing.get_context("fork").Process(target=train)
        self._process.start()

    def status(self):
        return self._process.exitcode

    def stop(self):
        self._process.terminate()


@pytest.fixture
def started(monkeypatch):
    """The trials that have been started, each as a fork of the test."""
    jobs = []
    monkeypatch.setattr(
        _launchers, "LocalJob", lambda *given: jobs.append(Forked(*given)) or jobs[-1]
    )
    return jobs
