from pathlib import Path

import optuna
import pytest

from runner import evaluators
from runner.errors import RunnerError
from runner.sweep import Sweep, _search


def search(space, *changes, resume=False, **keys):
    changes = ["max_steps=2", "evaluation=[]", "test_datasets=[]", *changes]
    return Sweep("exp.ini", changes, quiet=True, search=space, **keys).run(resume)


def stored_trials():
    backend = optuna.storages.journal.JournalFileBackend("out-sweep/optuna.log")
    return optuna.load_study(
        study_name=None, storage=optuna.storages.JournalStorage(backend)
    ).trials


def test_it_samples_checks_and_resumes(project, started):
    space = {"adam.lr": (1e-5, 1e-2, "log"), "encoder.depth": (1, 2), "encoder.n_heads": [2, 5]}
    first = search(space, trials=3, jobs=2)
    trials = search(space, trials=6, jobs=2, resume=True)
    assert trials[:3] == first and len({each.settings["adam.lr"] for each in trials}) == 6
    assert all(1e-5 <= each.settings["adam.lr"] <= 1e-2 for each in trials)
    good = [each for each in trials if each.settings["encoder.n_heads"] == 2]
    assert 0 < len(good) == len(started) < 6
    assert [each for each in trials if each.state == "finished"] == good
    assert all(not each.folder.exists() and each.error for each in trials if each not in good)
    assert [each.value for each in stored_trials()] == [each.score for each in trials]
    assert Path("out-sweep/best").resolve() == min(good, key=lambda x: x.score).folder.resolve()
    with pytest.raises(RunnerError, match="the search has changed"):
        search(space | {"encoder.n_heads": [2, 4]}, trials=7, resume=True)


def test_a_poor_trial_is_stopped(project, started, monkeypatch):
    rates = iter(["1e-2", "1e-2", "1e-9"])  # The first is for the check.
    monkeypatch.setattr(_search, "_draw", lambda *_: {"adam.lr": next(rates)})
    monkeypatch.setattr(_search, "_UNPRUNED_TRIALS", 1)
    changes = "epochs=100", "max_steps=60", "validation_period=5"
    good, poor = search({"adam.lr": (1e-9, 1.0)}, *changes, trials=2)
    assert (good.state, poor.state) == ("finished", "pruned")
    assert project.metrics(poor.folder)[-1]["step"] < 60
    assert [each.state.name for each in stored_trials()] == ["COMPLETE", "PRUNED"]


def test_no_point_is_tried_twice(project, started):
    trials = search({"encoder.depth": [1, 2]}, trials=5)
    assert sorted(each.settings["encoder.depth"] for each in trials) == [1, 2]


def test_a_database_can_hold_the_study(project, started):
    (trial,) = search({"adam.lr": (1e-4, 1e-2)}, trials=1, storage="sqlite:///study.db")
    assert (
        optuna.load_study(study_name=None, storage="sqlite:///study.db").best_value == trial.score
    )


def test_a_search_that_cannot_work_is_refused(project, started):
    with pytest.raises(RunnerError, match="no argument 'rate'"):
        search({"adam.rate": (1e-4, 1e-2)})
    with pytest.raises(RunnerError, match="needs a val_dataset"):
        search({"adam.lr": (1e-4, 1e-2)}, "val_dataset=None")
    assert not started and not Path("out-sweep").exists()


def test_the_password_of_the_storage_is_not_kept(project, started, monkeypatch):
    monkeypatch.setenv("MINE", "s3cr3t-value")
    project.append(
        '[sweep]\nsearch={"adam.lr": [1e-3]}\nstorage="sqlite:///study.db?password={MINE}"'
    )
    with pytest.warns(Warning, match="password"):  # SQLite has no use for one.
        (trial,) = Sweep("exp.ini", ["max_steps=1"], quiet=True).run()
    files = [path for path in trial.folder.parent.rglob("*") if path.is_file()]
    assert trial.state == "finished" and not any(b"s3cr3t" in path.read_bytes() for path in files)


def test_scores_of_an_earlier_definition_do_not_steer_a_search(project, started, monkeypatch):
    space, scored = {"adam.lr": (1e-4, 1e-2)}, 'evaluation=[("target", evaluators.Accuracy)]'
    keys = {"storage": "sqlite:///study.db", "resume": True}
    for trials, definition in (1, 1), (2, 2):
        monkeypatch.setattr(evaluators.Accuracy, "definition", definition)
        ended = search(space, scored, trials=trials, **keys)
    name = f"{Path('out-sweep').resolve()}-definition-2"
    study = optuna.load_study(study_name=name, storage=keys["storage"])
    assert [each.state for each in ended] == ["finished", "finished"]
    assert [each.value for each in study.trials] == [None, ended[1].score]
