"""The commands and the code of docs/tutorial.md, on a little made-up data."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

from benchmarks.slivers import EXAMPLES, lay_out
from runner import Experiment
from runner.cli import main
from runner.cli._parser import parse

TUTORIAL = (Path(__file__).parent.parent / "docs/tutorial.md").read_text(encoding="utf-8")
COMMANDS = list(map(shlex.split, re.findall(r"```sh\n(.*)\n```", TUTORIAL.replace("\\\n", ""))))
SWEEP = Path("runs/g2p-sweep")


def start(command):
    return subprocess.Popen([sys.executable, "-m", *command], stderr=subprocess.PIPE, text=True)


def finished():
    record = SWEEP / "sweep.json"
    trials = json.loads(record.read_text())["trials"] if record.exists() else []
    return [each["name"] for each in trials if each["state"] == "finished"]


def test_its_commands_are_understood():
    names = [parse(words[1:]).command for words in COMMANDS if words[0] == "runner"]
    assert names == ["sweep", "sweep", "compare", "compare", "serve", "export"]


@pytest.mark.slow
def test_its_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("examples").mkdir()
    lay_out("g2p.ini", tmp_path / "examples")
    shutil.copy(EXAMPLES[0].with_name("g2p.ini"), "examples")
    sweep, resume, compare_all, compare_two, serve, curl, export = COMMANDS

    with start(sweep) as process:
        while len(finished()) < 2 and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    logs = {name: (SWEEP / name / "experiment.log").read_text() for name in finished()}
    assert 2 <= len(logs) < 6
    assert main(resume[1:]) == 0 and len(finished()) == 6
    assert all((SWEEP / name / "experiment.log").read_text() == logs[name] for name in logs)

    capsys.readouterr()
    assert main(compare_all[1:]) == main(compare_two[1:]) == 0
    said = capsys.readouterr().out
    assert said.split("\n")[0].split() == re.search(r"```\n(run .*)", TUTORIAL)[1].split()
    assert "Paired bootstrap" in said and Path("report.html").exists()

    expected = Experiment.load(SWEEP / "best").predict(["blorping", "quixotry"])
    with start([each.replace("5000", "0") for each in serve]) as process:
        try:
            address = re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
            url = curl[2].replace("http://127.0.0.1:5000", address)
            answer = httpx.post(url, content=curl[-1], timeout=60, trust_env=False).json()
        finally:
            process.terminate()
    assert answer["phonemes"] == expected

    assert main(export[1:]) == 0
    capsys.readouterr()
    exec(re.search(r"```python\n(.*?)```", TUTORIAL, re.S)[1], {})
    exact = Experiment.load(SWEEP / "best", ['precision="float32"']).predict(["blorping"])
    assert capsys.readouterr().out == f"{exact[0]}\n"
