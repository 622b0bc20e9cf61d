import re
from pathlib import Path

from benchmarks.slivers import lay_out
from runner.cli import main

README = (Path(__file__).parent.parent / "README.md").read_text(encoding="utf-8")


def test_its_experiment_trains_and_its_diagnostic_is_real(tmp_path, monkeypatch, capsys):
    lay_out("translation.ini", tmp_path)
    monkeypatch.chdir(tmp_path / "multi30k")
    ini = re.search(r"```ini\n(.*?)```", README, re.S)[1]
    Path("exp.ini").write_text(ini.replace("rnn_size", "rnn_sise"))
    assert main(["check", "exp.ini"]) == 1
    assert f"```\n{capsys.readouterr().err}```" in README
    Path("exp.ini").write_text(ini)
    assert main(["train", "exp.ini", "-s", "max_steps=1", "-s", "batch_tokens=50"]) == 0
    assert Path("runs/en-de/variables.data.safetensors").exists()
