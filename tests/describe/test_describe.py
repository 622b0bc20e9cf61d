import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from safetensors.torch import load_file

from runner.cli import main
from runner.describe import describe_class, describe_experiment, describe_parts, reference
from runner.errors import RunnerError
from tests.support import distance

REFERENCE = Path(__file__).parents[2] / "docs/reference.md"


def test_the_reference_is_current():
    assert REFERENCE.read_text(encoding="utf-8") == reference(), "run `make reference`"


def test_each_argument_is_explained():
    assert not re.findall(r"^\| `.*\|  \|$", reference(), re.M)


def test_each_listed_part_has_a_section():
    names = re.findall(r"^  (\w+\.\w+) ", describe_parts(), re.M)
    assert {"encoders.TransformerEncoder", "dataset.load", "schedules.Constant"} <= set(names)
    assert "decoders." not in describe_parts("encoders")
    assert all(f"\nclass={name}\n" in describe_class(name) for name in names)


@pytest.mark.parametrize(
    ("name", "section", "needed"),
    [
        ("torch.optim.AdamW", "adam_w", ["trainer.optimizer=<adam_w>"]),
        ("schedules.CosineDecay", "cosine_decay", ["trainer.schedule=<cosine_decay>"]),
        (
            "encoders.TransformerEncoder",
            "transformer_encoder",
            [
                "decoder.encoders=[<transformer_encoder>]",
                "transformer_encoder.input_sequence=<embedded>",
                *(f"transformer_encoder.{key}=2" for key in ("depth", "n_heads", "ff_hidden_size")),
            ],
        ),
    ],
)
def test_a_pasted_section_works_with_its_defaults_written_out(project, name, section, needed):
    text = re.sub(r"^; (\w+=.+)$", r"\1", describe_class(name), flags=re.M)
    assert f"[{section}]" in text
    project.append(re.sub(r"^(\w+)=$", r"\1=2", text, flags=re.M))
    assert not [each for each in project.diagnostics(*needed) if each.severity == "error"]


def test_a_class_of_ones_own(project):
    source = 'def make(size: int, rate=0.5):\n    """Makes it.\n\n    Args:\n        size: Wide."""'
    project.write("mine.py", [source])
    assert describe_class("mine.make").splitlines()[:4] == [
        "; Makes it.",
        "[make]",
        "class=mine.make",
        "size=",
    ]
    assert "Wide. (an int)" in describe_class("mine.make")
    with pytest.raises(RunnerError, match="TransformerEncoder"):
        describe_class("encoders.TransformerEncodr")


def test_its_output_is_an_ini_that_trains_the_same_model(project, capsys):
    assert main(["describe", "exp.ini", "-s", "max_steps=3", "--picture", "graph.svg"]) == 0
    described = capsys.readouterr().out
    assert "random_seed=2574600  ; default" in described
    assert re.search(r"encoder  encoders.TransformerEncoder  \[batch, time, 32\]", described)
    texts = [each.text for each in ElementTree.parse("graph.svg").iter() if each.text]
    assert {"source", "embedded", "encoder", "decoder"} <= set(texts)
    project.experiment("max_steps=3").train()
    shutil.move("out", "first")
    project.ini.write_text(described, encoding="utf-8")
    project.experiment().train()
    assert distance(project.weights(), project.weights("first")) == 0


def test_a_run_without_its_data(reverser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tree = describe_experiment(shutil.copytree(reverser, "moved")).tree
    weights = load_file("moved/variables.data.final.safetensors")
    own = sum(each.numel() for name, each in weights.items() if name.startswith("encoder."))
    assert f"width 32  {own:,} parameters" in tree
    assert (
        f"{sum(each.numel() for each in weights.values()):,} parameters in all\nNo shapes" in tree
    )
