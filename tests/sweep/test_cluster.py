import os
from pathlib import Path

import pytest
import submitit
import torch

from runner.errors import RunnerError
from runner.run_folder.sweep import SweepFolder
from runner.sweep import Sweep, _launchers
from runner.training.signals import Interrupted
from tests.support import distance

SHORT = ["max_steps=6", "evaluation=[]"]
SECRET = "0123456789abcdefXYZ"

PREEMPTING = """
import os, signal, time, torch

def client(token):
    print("signing in with", token)
    return list

class Adam(torch.optim.Adam):
    def step(self):
        if "SUBMITIT_FOLDER" in os.environ and os.path.exists("out-sweep/trial-001/run.json"):
            if not os.path.exists("signalled"):
                open("signalled", "w").close()
                os.kill(os.getppid(), signal.SIGTERM)  # The parent is submitit's task.
                time.sleep(1)
        return super().step()
"""


def sweep(*changes, **keys):
    return Sweep("exp.ini", [*SHORT, *changes], quiet=True, **keys)


@pytest.fixture
def slurm(project, monkeypatch):
    """Installs mocks of Slurm's commands. `calls` lists the submissions."""

    def install(sacct, sbatch="true"):
        scripts = {
            "srun": "true",
            "scancel": "echo $1 >> cancelled",
            "sbatch": f"{sbatch}; echo submit >> calls; echo Submitted batch job $(wc -l < calls)",
            "sacct": f"echo ask >> asks; {sacct}; echo 'JobID|State|NodeList'; "
            'echo "$(wc -l < calls)|$state|n"',
        }
        for name, script in scripts.items():
            project.write(name, ["#!/bin/sh", script])
            Path(name).chmod(0o755)

    monkeypatch.setenv("PATH", f"{project.folder}:{os.environ['PATH']}")
    monkeypatch.setattr(submitit.SlurmJob, "_results_timeout_s", 0)
    monkeypatch.setattr(_launchers, "_ASKING_SECONDS", 0.2)
    return install


@pytest.mark.slow
def test_a_job_that_gets_sigterm_goes_on_in_another_and_leaves_no_secret(project):
    """Two subjects share this test because it is slow: each job imports torch twice."""
    project.write("own.py", [PREEMPTING])
    project.append("[client]\nclass=own.client")
    changes = ["adam.class=own.Adam", "greedy.postprocess=<client>", f"client.token={SECRET}"]
    (trial,) = sweep(*changes, seeds=[7], cluster="local", cluster_options={"timeout_min": 5}).run()
    assert trial.state == "finished" and len(list(Path("out-sweep/jobs").glob("*.stopped"))) == 1
    log = Path("out-sweep/logs/trial-001.log").read_text()
    assert "Saved step 1;" in log and "signing in with ***" in log
    files = [path for path in Path("out-sweep").rglob("*") if path.is_file()]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []
    project.experiment(*SHORT, *changes, "random_seed=7").train()
    assert distance(project.weights(), project.weights(trial.folder)) == 0


def test_a_full_queue_and_a_suspended_job(project, slurm):
    """The mock takes one job at a time. Each is suspended at first, and then dies."""
    slurm(
        sbatch="[ -e queued ] && exit 1; touch queued",
        sacct="state=SUSPENDED; [ -e asked ] && state=NODE_FAIL && rm asked queued || touch asked",
    )
    trials = sweep(seeds=2, cluster="slurm").run()
    assert project.lines("calls") == ["submit", "submit"] and len(project.lines("asks")) >= 4
    assert all("ended as NODE_FAIL" in each.error for each in trials)


def test_a_job_that_ends_as_preempted_is_submitted_again_but_not_for_ever(project, slurm):
    slurm("state=PREEMPTED")
    with pytest.raises(Interrupted, match="has not finished trial-001"):
        sweep(seeds=1, cluster="slurm").run()
    (entry,) = SweepFolder("out-sweep").read()
    assert entry.state == "waiting" and "pre-empted 3 times" in entry.error
    assert project.lines("cancelled") == ["1", "2", "3"]


def test_a_job_that_slurm_queues_again_keeps_its_place_and_one_that_is_cancelled_stays_so(
    project, slurm
):
    slurm(
        "touch out-sweep/jobs/1_0_result.stopped; set -- PREEMPTED PENDING PREEMPTED RUNNING; "
        "state=$(echo $* | cut -d ' ' -f $(wc -l < asks)); state=${state:-CANCELLED by 1000}"
    )
    with pytest.raises(Interrupted):
        sweep(seeds=1, cluster="slurm").run()
    assert project.lines("calls") == ["submit"] and len(project.lines("asks")) == 5
    assert SweepFolder("out-sweep").read()[0].state == "waiting"


def test_a_sweep_is_checked_without_the_gpu_that_its_trials_use(project, slurm, monkeypatch):
    slurm("state=PENDING")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    sweep('device="cuda"', seeds=1, cluster="slurm").check()
    with pytest.raises(RunnerError, match="cannot use device 'gpu'"):
        sweep('device="gpu"', seeds=1, cluster="slurm").check()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(RunnerError, match="sees only its own GPU"):
        sweep('device="cuda:1"', seeds=1).check()
    sweep('device="cuda"', seeds=1).check()
