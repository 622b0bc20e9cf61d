"""The experiment on the page about language models works as it is written."""

import json
import re
from pathlib import Path

import pytest

from runner import Experiment
from runner.cli import main
from tests.pretrained.tiny import save_base

PAGE = Path(__file__).parents[2] / "docs/language-models.md"


@pytest.mark.slow
def test_it_learns_the_pages_example(capsys):
    page = PAGE.read_text(encoding="utf-8")
    example = json.loads(re.search(r"```json\n(.*?)```", page, re.S)[1])
    Path("exp.ini").write_text(re.search(r"```ini\n(.*?)```", page, re.S)[1])
    # Equal examples stay on one side of a split, so these differ in their last character.
    others = [example | {"question": f"{example['question']}{number}"} for number in range(9)]
    Path("data.jsonl").write_text("\n".join(map(json.dumps, [example, *others])))
    changes = [f'model.model="{save_base("base")}"', "epochs=80", "adam.lr=1e-2", "batch_size=9"]
    Experiment("exp.ini", config_changes=[*changes, 'precision="float32"'], quiet=True).train()

    Path("new.jsonl").write_text(json.dumps({"question": example["question"]}))
    assert main(["run", "runs/answers", "--input", "question=new.jsonl"]) == 0
    assert json.loads(capsys.readouterr().out) == example["answer"]
