import csv
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import pytest
import scipy.stats

from runner import Experiment
from runner.cli import main
from runner.errors import RunnerError
from runner.report import compare
from runner.report._comparison import bootstrap
from runner.run_folder.layout import RunFolder
from runner.run_folder.sweep import SweepFolder, TrialEntry


def best_score(run):
    records = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    name = json.loads((run / "run.json").read_text())["scores"]["main"]
    return name, max(each[name] for each in records if each["kind"] == "validation")


def test_seeds_are_grouped_and_only_differences_are_shown(runs):
    fast, slow = compare(*runs[::-1]).rows
    assert (fast["settings"], slow["settings"]) == ({"adam.lr": "0.02"}, {"adam.lr": "0.0001"})
    (name, _), _ = (found := list(map(best_score, runs[:2])))
    scores = [score for _, score in found]
    assert fast["numbers"][f"best {name}"] == {"mean": fmean(scores), "std": stdev(scores)}
    assert fast["numbers"]["steps"]["mean"] == 20 and f"test {name}" in fast["numbers"]
    assert " ± " in str(compare(runs[0].parent))
    each = compare(*runs, group_seeds=False).rows
    assert len(each) == 4 and set(each[0]["settings"]) == {"adam.lr", "main.random_seed"}


def test_a_copy_is_not_another_seed(runs, tmp_path):
    rows = compare(*runs[:2], shutil.copytree(runs[0], tmp_path / "copy")).rows
    assert sorted(len(row["runs"]) for row in rows) == [1, 2]


@pytest.mark.parametrize("pattern", ["run.json", "experiment.ini", "assets/outputs/*.json"])
def test_a_damaged_file_is_named(runs, tmp_path, pattern):
    file = next(shutil.copytree(runs[0], tmp_path / "copy").glob(pattern))
    file.write_text('{"format": 1}' if pattern == "run.json" else "")
    with pytest.raises(RunnerError, match=file.name):
        compare(tmp_path / "copy", runs[2]).significance()


def rewritten(path, change):
    stored = json.loads(path.read_text())
    change(stored)
    path.write_text(json.dumps(stored))


@pytest.mark.parametrize("name", ["run.json", "experiment.ini", "metrics.jsonl"])
@pytest.mark.parametrize("content", [None, b"", b"[1]\n", b'{"format": 1}\n', b"\xff\0" * 9])
def test_a_damaged_run_is_shown_beside_a_healthy_one(runs, tmp_path, name, content):
    shutil.copytree(runs[2], tmp_path / "healthy")
    file = shutil.copytree(runs[0], tmp_path / "broken") / name
    file.unlink() if content is None else file.write_bytes(content)
    healthy, broken = compare(tmp_path).rows
    assert healthy["numbers"] == compare(runs[2]).rows[0]["numbers"]
    assert (broken["state"], broken["numbers"]) == ("damaged", {}) and name in broken["reason"]
    assert main(["compare", str(tmp_path)]) == 0 and main(["compare", str(file.parent)]) == 1


def test_every_trial_of_a_sweep_has_a_row_in_every_format(runs, tmp_path):
    shutil.copytree(runs[2], tmp_path / "done")
    entries = [
        TrialEntry("queued", {"adam.lr": "0.5", "random_seed": "1"}),
        TrialEntry("crashed", {"adam.lr": "9.0"}, "failed", "the loss is not finite"),
        TrialEntry("deleted", {"adam.lr": "0.1"}, "finished"),
        TrialEntry("done", {"adam.lr": "0.0001"}, "finished"),
    ]
    SweepFolder(tmp_path).write(entries)
    comparison = compare(tmp_path)
    assert [(row["state"], row["settings"]) for row in comparison.rows] == [
        ("finished", {"adam.lr": "0.0001"}),
        ("waiting", {"adam.lr": "0.5"}),
        ("failed", {"adam.lr": "9.0"}),
        ("damaged", {"adam.lr": "0.1"}),
    ]
    for form in "__str__", "to_csv", "to_markdown", "to_latex", "to_html":
        text = getattr(comparison, form)()
        assert "the loss is not finite" in text and "it has not started" in text
    (tmp_path / "sweep.json").write_text("{")
    assert [row["state"] for row in compare(tmp_path).rows] == ["finished", "damaged"]


def test_scores_of_two_definitions_are_neither_averaged_nor_ranked(runs, tmp_path):
    name, _ = best_score(runs[0])
    worse, better, old = (shutil.copytree(runs[n], tmp_path / str(n)) for n in (2, 0, 1))
    for run in worse, better:
        rewritten(run / "run.json", lambda each: each["scores"].update(definitions={name: 2}))
    rewritten(old / "run.json", lambda each: each["scores"].pop("definitions", None))
    rows = compare(worse, better, old).rows
    assert [row["runs"] for row in rows] == [[str(worse)], [str(better)], [str(old)]]
    for row, number in zip(rows, (2, 2, 1), strict=True):
        scores = {column for column in row["numbers"] if name in column}
        assert scores == {f"{each} {name} (definition {number})" for each in ("best", "test")}

    (mixed,), (alike,) = (compare(each, worse).significance(20) for each in (old, better))
    assert "scored again" in str(mixed) and "scored again" not in str(alike)


def test_validations_from_before_a_change_do_not_count(runs, tmp_path):
    name, _ = best_score(runs[0])
    run = shutil.copytree(runs[0], tmp_path / "resumed")
    labels = {"seconds": 1, "kind": "validation", "dataset": "validation"}
    records = [{"step": step, **labels, name: score} for step, score in ((10, 0.9), (20, 0.2))]
    (run / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    rewritten(run / "run.json", lambda each: each["scores"].update(since=10))
    assert compare(run).rows[0]["numbers"][f"best {name}"]["mean"] == 0.2


def with_client(run, copy, lines, **manifest):
    """A copy of a run whose INI has these lines in a section that it uses."""
    ini = shutil.copytree(run, copy) / "experiment.ini"
    text = ini.read_text().replace("[greedy]\n", "[greedy]\npostprocess=<client>\n")
    ini.write_text("\n".join([text, "[client]", "class=mine.client", *lines]))
    rewritten(copy / "run.json", lambda each: each.update(manifest))
    return copy


def every_format(comparison):
    forms = "__str__", "to_csv", "to_markdown", "to_latex", "to_html"
    return json.dumps(comparison.rows) + "".join(getattr(comparison, form)() for form in forms)


def test_no_secret_of_a_format_1_run_reaches_a_report(runs, tmp_path):
    lines = [
        'token="LEAK{{1"',
        'login="me:LEAKED2"',
        'url="postgresql://me:LEAK3@db.invalid/x"',
        'link="https://files.invalid/x?access_token=LEAK4"',
        'headers={"Authorization": "Bearer LEAK5"}',
        'password="LEAK6"',
        "pin=77123477",
        'sort_key="length"',
    ]
    environment = {"T": "LEAK{1", "MY_TOKEN": "LEAKED2", "DB_PASSWORD": "77123477"}
    old = with_client(
        runs[0], tmp_path / "old", lines, format=1, starts=[{"environment": environment}]
    )
    for path in old.glob("assets/outputs/*.json"):
        rewritten(path, lambda each: each["outputs"].update(target=["I saw LEAKED2"]))
    shutil.copytree(runs[2], tmp_path / "plain")
    point = {"client.api_key": '"LEAK7"', "client.url": '"https://me:LEAK8@x.invalid"'}
    failed = TrialEntry(
        "failed", point, "failed", "LEAKED2 was refused by https://me:LEAK9@x.invalid"
    )
    SweepFolder(tmp_path).write([TrialEntry("old", {}), TrialEntry("plain", {}), failed])
    text = every_format(compare(tmp_path))
    assert "LEAK" not in text and "77123477" not in text
    assert "me:***@db.invalid" in text and '"length"' in text


@pytest.mark.parametrize("is_set", [False, True])
def test_a_comparison_neither_needs_nor_shows_a_withheld_secret(
    runs, tmp_path, monkeypatch, is_set
):
    if is_set:
        monkeypatch.setenv("MY_TOKEN", "LEAK")
    new = with_client(runs[0], tmp_path / "new", ["token=$MY_TOKEN"], secrets=["MY_TOKEN"])
    comparison = compare(new, runs[2])
    assert comparison.rows[0]["settings"]["client.token"] == '"***"'
    assert "LEAK" not in every_format(comparison) and len(comparison.significance(10)) == 1


def test_a_live_run_has_a_row_of_its_own(runs, tmp_path):
    live = RunFolder(shutil.copytree(runs[1], tmp_path / "live"))
    live.write_manifest({key: x for key, x in live.manifest.items() if key != "finished"})
    with (live / "metrics.jsonl").open("a") as file:
        file.write('{"step": 21, "kind": "validation", "data')
    with live.locked():
        rows = compare(runs[0], live.path).rows
    assert sorted(row["state"] for row in rows) == ["finished", "training"]
    assert compare(live.path).rows[0]["state"] == "stopped"


def test_names_stay_text(runs):
    comparison, name = compare(runs[0], runs[2]), runs[0].name
    heading, first, _ = csv.reader(io.StringIO(comparison.to_csv()))
    assert first[0] == f"'{name}" and float(first[heading.index("steps")]) == 20
    escaped = r"=1+1 \& \textless{}img src=x onerror=alert(1)\textgreater{}\_1 "
    assert escaped in comparison.to_latex()
    assert r"| =1+1 \& \<img src=x onerror=alert(1)\>\_1 |" in comparison.to_markdown()


def test_the_command_writes_each_format_without_torch(runs, tmp_path):
    flags = [f"--{name}={tmp_path / name}" for name in ("csv", "markdown", "latex", "html")]
    code = "import sys, runner.cli; assert not runner.cli.main() and 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, "compare", runs[0], runs[2], "--json", "-", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout) == compare(runs[0], runs[2]).rows
    assert "Paired bootstrap" in result.stderr and len(list(tmp_path.iterdir())) == 4


def test_mistakes(runs, tmp_path, capsys):
    assert main(["compare", str(tmp_path)]) == 1
    assert main(["compare", str(runs[0]), "--csv", str(runs[0] / "metrics.jsonl")]) == 1
    (tmp_path / "sweep.json").write_text("{}")
    assert main(["compare", str(runs[0]), "--json", str(tmp_path / "sweep.json")]) == 1
    said = capsys.readouterr().err
    assert "there is no run in" in said and "a name that a run folder needs" in said
    with pytest.raises(RunnerError, match="takes two runs, not 4"):
        compare(*runs).significance()


def test_the_paired_test_scores_as_the_runs_did(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(runs[0].parent.parent)
    (test,) = compare(runs[0], runs[2]).significance()
    expected = [Experiment.load(run).evaluate("test")[test.metric] for run in runs[::2]]
    assert test.scores == pytest.approx(expected) and test.examples == 10
    assert test.interval[0] < expected[0] - expected[1] < test.interval[1]
    (same,) = compare(runs[0], shutil.copytree(runs[0], tmp_path / "copy")).significance()
    assert same.p_value == 1 and same.interval == (0, 0)


def test_the_paired_test_leaves_out_the_labels_that_the_run_ignored(project):
    for name in "train", "val":
        tags = [[*line.split()[:-1], "-100"] for line in project.lines(f"{name}.src")]
        project.write(f"{name}.tgt", list(map(" ".join, tags)))
    project.edit("add_end_symbol=True", "")
    project.append(
        '[tags]\nclass=vocabulary.labels\ndatasets=[<train>]\nseries_ids=["target"]\n'
        "[tagger]\nclass=decoders.SequenceLabeler\nencoders=[<encoder>]\nvocabulary=<tags>\n"
        'data_id="target"'
    )
    changes = "trainer.decoders=[<tagger>]", "greedy.decoder=<tagger>", "max_steps=10"
    project.experiment(*changes, 'evaluation=[("target", evaluators.Accuracy)]').train()
    (test,) = compare("out", shutil.copytree("out", "copy")).significance(10)
    assert 0 < test.scores[0] == best_score(Path("out"))[1]


@pytest.mark.parametrize("shift", [0.0, 0.05, 0.1])
def test_for_a_mean_the_bootstrap_agrees_with_a_paired_t_test(shift):
    first, noise = np.random.default_rng(1).normal(size=(2, 400))
    second = first + noise + shift
    scorers = (lambda drawn, x=x: x[drawn].mean() for x in (first, second))
    _, interval, p_value = bootstrap(*scorers, 400, 4000)
    expected = scipy.stats.ttest_rel(first, second)
    assert p_value == pytest.approx(expected.pvalue, abs=0.025)
    assert interval == pytest.approx(tuple(expected.confidence_interval()), abs=0.01)
