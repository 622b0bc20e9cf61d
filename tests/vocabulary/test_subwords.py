import random
import re

import pytest
import sentencepiece as spm

from runner import dataset, vocabulary
from runner.dataset import Dataset
from runner.errors import SettingError
from runner.vocabulary import END, PAD, START, UNKNOWN

chance = random.Random(0)
WORDS = ["".join(chance.choices("abcdeß", k=chance.randint(2, 6))) for _ in range(60)]
LINES = [" ".join(chance.choices(WORDS, k=6)) for _ in range(150)]
SENTENCES = [line.split() for line in LINES]
DATA = [Dataset("train", {"s": LINES})]


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_training_is_silent_repeatable_and_lossless(tmp_path, monkeypatch, capfd, model_type):
    fingerprints = set()
    for cache in "one", "two":
        monkeypatch.setenv("RUNNER_CACHE", str(tmp_path / cache))
        pieces = vocabulary.sentencepiece(DATA, ["s"], 40, model_type, max_sentences=100)
        fingerprints.add(pieces.fingerprint)
    assert (len(fingerprints), len(pieces), capfd.readouterr()) == (1, 40, ("", ""))
    assert list(map(pieces.decode, pieces.encode_batch(SENTENCES))) == SENTENCES
    ids = pieces.encode(["a", "b?"])
    assert pieces.decode([START, *ids, PAD, END, *ids]) == ["a", "b<unk>"]


def test_the_cache_follows_content_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNNER_CACHE", str(tmp_path / "cache"))

    def learn(lines):
        (tmp_path / "text").write_text("\n".join(lines), encoding="utf-8")
        data = dataset.load("d", ["s"], [str(tmp_path / "text")])
        return vocabulary.sentencepiece([data], ["s"], 30).words

    words = learn(LINES)
    (model,) = [path for path in tmp_path.glob("cache/sentencepiece/*") if not path.suffix]
    with monkeypatch.context() as patch:
        patch.delattr(spm, "SentencePieceTrainer")
        assert learn(LINES) == words
    model.write_bytes(model.read_bytes()[:50])
    assert learn(LINES) == words
    assert "x" in learn([*LINES, "x " * 3000])


@pytest.mark.parametrize(("size", "step"), [(5000, 1), (5, -1)])
def test_an_impossible_size_names_the_nearest_possible(size, step, capfd):
    with pytest.raises(SettingError, match="possible size") as caught:
        vocabulary.sentencepiece(DATA, ["s"], size)
    limit = int(re.search(r"possible size is (\d+)", str(caught.value))[1])
    assert len(vocabulary.sentencepiece(DATA, ["s"], limit)) == limit
    with pytest.raises(SettingError):
        vocabulary.sentencepiece(DATA, ["s"], limit + step)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("layout", [{}, {"bos_id": -1, "eos_id": 0, "unk_id": 9, "pad_id": 20}])
def test_a_foreign_model_is_renumbered_and_saved_whole(tmp_path, layout):
    path = tmp_path / "foreign.model"
    with path.open("wb") as model:
        spm.SentencePieceTrainer.train(
            sentence_iterator=iter(LINES),
            model_writer=model,
            vocab_size=40,
            minloglevel=2,
            **layout,
        )
    peer = spm.SentencePieceProcessor(model_file=str(path))
    original = vocabulary.from_sentencepiece(str(path))
    original.save(tmp_path / "saved.json")
    path.unlink()
    restored = vocabulary.load(str(tmp_path / "saved.json"))
    assert restored.fingerprint == original.fingerprint
    assert restored.words[:4] == ["<pad>", "<s>", "</s>", "<unk>"]
    for line, ids in zip(LINES, restored.encode_batch(SENTENCES), strict=True):
        assert [restored.words[index] for index in ids] == peer.encode(line, out_type=str)
        assert restored.decode(ids) == line.split()
    assert restored.encode(["?"])[-1] == UNKNOWN


@pytest.mark.parametrize("content", [b"", b"<unk>\t0\n"])
def test_a_file_that_is_no_model(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(SettingError, match="not a SentencePiece model"):
        vocabulary.from_sentencepiece(str(tmp_path / "file"))
