import shutil

import pytest
import torch

from runner import Experiment
from runner.decoders import SequenceLabeler
from runner.encoders import PretrainedEncoder
from runner.errors import RunnerError, SettingError
from runner.runners import LabelRunner
from tests.support import (
    VOCABULARY,
    accuracy_after_training,
    assert_padding_changes_nothing,
    compute,
    sentences,
)

transformers = pytest.importorskip("transformers")
from benchmarks.slivers import tiny_bert  # noqa: E402


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_bert(tmp_path_factory.mktemp("bert"))


def test_each_word_gets_the_state_of_its_first_piece(bert):
    (encoded,) = compute([PretrainedEncoder(bert, "words")], {"words": [["abc", "\x00", "de"], []]})
    pieces = transformers.AutoTokenizer.from_pretrained(bert)("abc de", return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(bert)(**pieces).last_hidden_state[0].detach()
    torch.testing.assert_close(
        encoded.values[0], torch.stack([states[1], 0 * states[0], states[4]])
    )
    torch.testing.assert_close(encoded.output[0], states.mean(dim=0))
    assert encoded.mask.tolist() == [[True] * 3, [False] * 3]


def test_it_feeds_a_labeler(bert):
    def task(count):
        target = sentences(count, count)
        return {
            "source": [[x + "abc"[: n % 3] for n, x in enumerate(s)] for s in target],
            "target": target,
        }

    decoder = SequenceLabeler(VOCABULARY, "target", [PretrainedEncoder(bert, "source")])
    assert_padding_changes_nothing(decoder.cost, task(6))
    runner = LabelRunner("target", decoder)
    assert accuracy_after_training(decoder, runner, task(200), task(20), 60) == 1


def test_a_long_example_is_refused_or_cut(bert):
    data = {"words": [["a"], ["b"] * 200]}
    with pytest.raises(SettingError, match=r"example 2 .* 202 pieces"):
        compute([PretrainedEncoder(bert, "words")], data)
    (cut,) = compute([PretrainedEncoder(bert, "words", max_length=5)], data)
    assert cut.values[1].any(dim=1).tolist() == [True] * 3 + [False] * 197


@pytest.mark.parametrize("trainable", [False, True])
def test_the_run_folder_needs_no_model_folder(project, bert, trainable):
    shutil.copytree(bert, "bert")
    project.append(
        f'[bert]\nclass=encoders.PretrainedEncoder\nmodel="bert"\ndata_id="source"\n'
        f"trainable={trainable}"
    )
    experiment = project.experiment("decoder.encoders=[<bert>]", "max_steps=10")
    experiment.train()
    name = "encoder.layer.0.output.dense.weight"
    original = transformers.AutoModel.from_pretrained(bert).state_dict()[name]
    assert torch.equal(project.weights()[f"bert.model.{name}"], original) != trainable
    shutil.rmtree("bert")
    shutil.move("out", "moved")
    assert Experiment.load("moved").score(["a b"], ["b"]) == experiment.score(["a b"], ["b"])
    with pytest.raises(RunnerError, match="does not keep"):
        Experiment("moved").check()
