import json
import shutil
from pathlib import Path

import pytest
import torch

from benchmarks.slivers import EXAMPLES, lay_out
from runner import Experiment
from runner.errors import RunnerError
from runner.export import export

SAVING_PART = """
from runner.encoders import SequenceAveragePooling

class Pooling(SequenceAveragePooling):
    def __init__(self, input_sequence, token, saves=False):
        super().__init__(input_sequence)
        self.token, self.saves = token, saves

    def forward(self, **inputs):
        return super().forward(**inputs) * 2

    def save_assets(self, folder):
        if self.saves:
            folder.write_text(self.token)
"""


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def train(example, *changes, steps=1, edit=("", "")):
        changes = [*lay_out(example, tmp_path), *changes, f"max_steps={steps}", 'output="out"']
        shutil.copy(EXAMPLES[0].with_name(example), ".")
        module = Path("own_part.py")
        module.write_text(module.read_text().replace(*edit))
        experiment = Experiment(
            example, False, False, [*changes, 'precision="float32"'], quiet=True
        )
        experiment.train()
        return experiment

    return train


def test_torch_alone_gives_our_labels(train):
    experiment = train("own_part.ini", steps=60)
    assert export("out", "exported").kind == "torch.export"
    record = json.loads(Path("exported/export.json").read_text())
    words = json.loads(Path("exported", record["inputs"][0]["vocabulary"]).read_text())["words"]
    program = torch.export.load("exported/model.pt2").module()
    lines = ["a b a c c d a b " * 9, "b b"]
    ids = [torch.tensor([words.index(each) for each in line.split()]) for line in lines]
    best = program(torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)).argmax(dim=2)
    found = [[record["labels"][n] for n in row[: len(x)]] for row, x in zip(best, ids, strict=True)]
    assert list(map(" ".join, found)) == experiment.predict(lines)
    assert len(set(found[0])) > 1
    assert record["inputs"][0]["tensors"] == [{"dtype": "int64", "shape": ["batch", "any"]}]


@pytest.mark.parametrize(
    "example", ["intents.ini", "tagging.ini", "digits.ini", "fashion.ini", "intents_pretrained.ini"]
)
def test_the_examples_are_exported(train, example):
    train(example)
    result = export("out", "exported")
    assert result.agreement == 1 and result.difference < 1e-4
    assert len(result.left_out) == {"tagging.ini": 4}.get(example, 0)


def test_an_export_holds_no_secret_and_no_source(project, monkeypatch):
    monkeypatch.setenv("MINE", "s3cr3t-of-some-length")
    project.write("own.py", [SAVING_PART])
    project.append("[own]\nclass=own.Pooling\ninput_sequence=<embedded>\ntoken=$MINE")
    project.append('[label]\nclass=decoders.Classifier\nencoders=[<own>]\ndata_id="target"')
    changes = ["label.vocabulary=<words>", "label.layers=[4]", "greedy.decoder=<label>"]
    for name in "train", "val", "test":
        project.write(f"{name}.tgt", [line[0] for line in project.lines(f"{name}.src")])
    project.experiment(
        *changes, "trainer.decoders=[<label>]", "evaluation=[]", "max_steps=1"
    ).train()
    export("out", "exported")
    assert b"own.py" not in Path("exported/model.pt2").read_bytes()
    with pytest.raises(RunnerError, match="would hold the secret MINE"):
        export(Experiment.load("out", ["own.saves=True"]), "other")
    assert not Path("other").exists()


def test_a_recurrent_program_holds_only_operators_of_torch(train):
    train("tagging.ini", 'encoder.rnn_cell="GRU"')
    assert export("out", "exported").agreement == 1
    program = torch.export.load("exported/model.pt2")
    targets = {str(node.target) for node in program.graph.nodes if node.op == "call_function"}
    assert "aten.gru.input" in targets and not any("runner" in each for each in targets)


@pytest.mark.parametrize(
    "encoder",
    [
        "TransformerEncoder\ninput_sequence=<embedded>\nff_hidden_size=8\ndepth=1\nn_heads=2",
        'SequenceCNNEncoder\nvocabulary=<words>\ndata_id="source"\nembedding_size=4\n'
        "filters=[(3, 4)]",
    ],
)
def test_other_encoders_take_any_size(project, encoder):
    project.append(f"[other]\nclass=encoders.{encoder}")
    classifier = (
        'class=decoders.Classifier\nencoders=[<other>]\nvocabulary=<words>\ndata_id="target"'
    )
    project.append(f"[classifier]\n{classifier}")
    for name in "train", "val":
        project.write(f"{name}.tgt", [line[0] for line in project.lines(f"{name}.src")])
    changes = "trainer.decoders=[<classifier>]", "greedy.decoder=<classifier>", "max_steps=1"
    project.experiment(*changes).train()
    assert export("out", "exported").agreement == 1
    program = torch.export.load("exported/model.pt2").module()
    assert [len(program(torch.full(each, 5))) for each in [(1, 1), (2, 300)]] == [1, 2]


def test_a_part_that_cannot_be_traced_is_named(train):
    train("own_part.ini", edit=("= energies.sigmoid()", "= energies if energies.sum() else 0"))
    with pytest.raises(RunnerError, match="'encoder' cannot be exported"):
        export("out", "exported")
    with pytest.raises(RunnerError, match="int8 is for Transformers"):
        export("out", "exported", int8=True)
    assert not Path("exported").exists()


LOOKING_AHEAD = """
import torch

class Window(torch.nn.Module):
    def __init__(self, depth):
        super().__init__()
        layers = [torch.nn.LazyConv1d(4, 3, padding=1) for _ in range(depth)]
        self.layers = torch.nn.Sequential(*layers)

    def forward(self, states):
        return self.layers(states.transpose(1, 2)).transpose(1, 2)
"""


@pytest.mark.parametrize("depth", [1, 2])
def test_a_module_that_looks_ahead_is_exported_only_if_padding_does_not_matter(project, depth):
    project.write("own.py", [LOOKING_AHEAD])
    project.append(f"[window]\nclass=own.Window\ndepth={depth}")
    project.append(
        "[own]\nclass=encoders.SequenceModule\ninput_sequence=<embedded>\nmodule=<window>"
    )
    project.append('[tags]\nclass=decoders.SequenceLabeler\nencoders=[<own>]\ndata_id="target"')
    changes = "tags.vocabulary=<words>", "greedy.decoder=<tags>", "trainer.decoders=[<tags>]"
    project.experiment(*changes, "max_steps=1").train()
    if depth == 1:  # One layer sees zeros past the end, with padding or without.
        assert export("out", "exported").agreement == 1
    else:
        with pytest.raises(RunnerError, match="'own' cannot be exported"):
            export("out", "exported")
        assert not Path("exported").exists()
