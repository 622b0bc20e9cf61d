import json
import shutil

import pytest
import torch

from runner import Experiment
from runner.dataset import BatchingScheme, Dataset
from runner.decoders import SequenceLabeler
from runner.encoders import PretrainedEncoder
from runner.errors import RunnerError, SettingError
from runner.feeding import Corpus
from runner.graph import fields_of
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


def test_a_labeler_does_not_learn_from_words_past_the_cut(bert):
    encoder = PretrainedEncoder(bert, "source", trainable=False, max_length=5)
    decoder = SequenceLabeler(VOCABULARY, "target", [encoder])
    words = list("abcabc")
    (long,) = compute([decoder.cost], {"source": [words], "target": [words]})
    (short,) = compute([decoder.cost], {"source": [words[:3]], "target": [words[:3]]})
    torch.testing.assert_close(tuple(long), tuple(short))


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


def other_architecture(kind, bert, folder, **options):
    """A tiny model of another type, with the tokenizer of `bert`."""
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=60, **sizes, **options)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(bert).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(("kind", "limit"), [("roberta", 18), ("mpnet", 18), ("layoutlm", 20)])
def test_a_model_reads_up_to_its_true_limit(bert, tmp_path, kind, limit):
    model = other_architecture(kind, bert, tmp_path, max_position_embeddings=20)
    encoder = PretrainedEncoder(model, "words")
    (encoded,) = compute([encoder], {"words": [["a"] * (limit - 2)]})
    assert encoded.values.any(dim=2).all()
    with pytest.raises(SettingError, match=f"reads at most {limit}"):
        compute([encoder], {"words": [["a"] * (limit - 1)]})


def test_a_model_with_relative_positions_reads_long_input(bert, tmp_path):
    model = other_architecture("xlnet", bert, tmp_path, d_model=8, n_head=2, d_head=4, d_inner=8)
    (encoded,) = compute([PretrainedEncoder(model, "words")], {"words": [["a"] * 600]})
    assert encoded.values.any(dim=2).tolist() == [[True] * 600]


def test_cut_examples_are_counted(bert):
    field = PretrainedEncoder(bert, "words", max_length=5).edges["pieces"]
    encoded = field.encode([["abc"], ["abcd"], ["a"] * 4])
    assert [field.is_cut(each) for each in encoded] == [False, True, True]


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("bert", "no tokenizer"), ("roberta", "no tokenizer"), ("canine", "which word a piece")],
)
def test_a_folder_without_a_usable_tokenizer_is_refused(tmp_path, kind, cause):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(SettingError, match=cause):
        PretrainedEncoder(str(tmp_path), "words")


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_no_kernel_is_fetched_even_if_the_model_names_one(bert, tmp_path, monkeypatch, key):
    def fetch(name, *_, **__):
        pytest.fail(f"the kernel {name} was asked for")

    monkeypatch.setattr("transformers.modeling_utils.lazy_import_flash_attention", fetch)
    path = shutil.copytree(bert, tmp_path / "copy") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: "someone/attention"}))
    network = PretrainedEncoder(str(path.parent), "words").model
    assert not network.use_kernels and network.config._attn_implementation == "sdpa"


def test_a_pair_is_read_as_transformers_reads_it(bert):
    pairs = {"first": ["ab c", "d"], "second": ["e", "fab cd"]}
    (encoded,) = compute(
        [PretrainedEncoder(bert, "first", pooling="first", pair_id="second")], pairs
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    pieces = tokenizer(*pairs.values(), padding=True, return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(bert)(**pieces).last_hidden_state.detach()
    assert pieces["token_type_ids"].any()
    torch.testing.assert_close(encoded.output, states[:, 0])
    torch.testing.assert_close(encoded.values[0], states[0, [1, 3]])


def test_batch_tokens_counts_pieces(bert):
    fields = fields_of([PretrainedEncoder(bert, "words")])
    corpus = Corpus(Dataset("data", {"words": ["abcdefgh"] * 9}), fields)
    batches = corpus.batches(BatchingScheme(batch_tokens=30))
    assert [batch[fields[0]][0].shape for batch in batches] == [(3, 10)] * 3
