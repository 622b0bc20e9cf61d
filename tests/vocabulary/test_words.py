import copy
import json

import numpy as np
import pytest

from runner import dataset, vocabulary
from runner.dataset import Dataset
from runner.errors import SettingError
from runner.feeding import Tokens
from runner.vocabulary import END, PAD, START, UNKNOWN, Vocabulary

SPECIAL = ["<pad>", "<s>", "</s>", "<unk>"]


@pytest.fixture
def saved(tmp_path):
    def write(text):
        (tmp_path / "file").write_bytes(text.encode())
        return str(tmp_path / "file")

    return write


def text(*sentences):
    return [Dataset("train", {"s": sentences})]


def test_ids_and_tokens():
    words = Vocabulary(["<pad>", "a", "</s>", "b", "a"])
    assert words.words == [*SPECIAL, "a", "b", "a"]
    assert words.encode_batch([["b", "?", "<pad>", "a"], []]) == [[5, UNKNOWN, PAD, 4], []]
    assert words.decode(np.array([5, UNKNOWN, END, 4])) == ["b", "<unk>"]
    assert ("a" in words, "?" in words, words.segments) == (True, False, False)
    assert copy.deepcopy(words) is words
    assert len({words, Vocabulary(words.words)}) == 2
    assert words.fingerprint == Vocabulary(words.words).fingerprint
    assert Vocabulary(["a", "b"]).fingerprint != Vocabulary(["b", "a"]).fingerprint


@pytest.mark.parametrize(
    ("content", "header", "counts"),
    [
        ("Word\tWord counts\n<pad>\t1\n<s>\t1\n</s>\t1\n<unk>\t1\na\t5\n7\t2\n", True, True),
        ("\ufeffWord\tCount\r\n a \t5\t\r\n\r\n7\t2", True, True),
        ("a\t-0.5\n7\t1E+03\n", False, True),
        ("words\na\n7\n", True, False),
        ("word\tcount\na\t5\n7\t2\n", None, True),
        ("a\t5\n7\t2\n", None, True),
        ("<pad>\na\n7\n", None, False),
        ("\ufeff<pad>\r\n<s>\r\n</s>\r\n<unk>\r\na \r\n7\r\n\r\n", False, False),
    ],
)
def test_word_lists(saved, content, header, counts):
    found = vocabulary.from_wordlist(saved(content), "utf-8", header, counts)
    assert found.words == [*SPECIAL, "a", "7"]


@pytest.mark.parametrize(
    ("content", "header", "counts", "blamed"),
    [
        ("<pad>\n<s>\na\n", True, True, ["contains_header", "contains_frequencies"]),
        ("the\ncat\n", None, False, ["contains_header"]),
        ("the\ncat\n", None, True, ["contains_header", "contains_frequencies"]),
        ("<blank>\n<pad>\ncat\n", None, False, ["contains_header"]),
        ("a\nb\n", True, True, ["contains_frequencies"]),
        ("a\t2\nb\t1\n", True, True, ["contains_header"]),
        ("w\tn\na\t2\n", False, True, ["contains_header"]),
        ("w\tn\na\t2\n", True, False, ["contains_frequencies"]),
        ("words\n<pad>\na\n", False, False, ["contains_header"]),
        ("w\tn\na\t2\nb\n", True, True, ["path"]),
        ("w\tn\tnote\na\t2\tx\n", True, True, ["path"]),
        ("a 2\nb 1\n", False, False, ["path"]),
        ("", True, True, ["path"]),
        ("a\rb\r", False, False, ["path"]),
    ],
)
def test_a_word_list_that_does_not_fit_blames_the_flag(saved, content, header, counts, blamed):
    with pytest.raises(SettingError) as caught:
        vocabulary.from_wordlist(saved(content), "utf-8", header, counts)
    assert [problem.setting.argument for problem in caught.value.problems] == blamed
    assert all(flag in str(caught.value) for flag in blamed if flag != "path")


def test_other_toolkits(saved):
    found = vocabulary.from_t2t_vocabulary(saved("'<pad>'\n'<EOS>'\n'a_'\n\", _\"\n'\n"))
    assert found.words[4:] == ["a_", ", _", "'"]
    assert vocabulary.from_bpe(saved("a b\nab c</w>\n")).words[4:] == [
        *("a@@", "b@@", "ab@@"),
        *("c", "abc"),
    ]
    path = saved("\ufeff" + json.dumps({"b": 3, "eos": 0, "a": 2, "UNK": 1, "c": 9}))
    assert vocabulary.from_nematus_json(path).words[4:] == ["a", "b", "c"]
    padded = vocabulary.from_nematus_json(path, 2, pad_to_max_size=True)
    assert padded.words[4:] == ["a", "b", "<pad_0>", "<pad_1>"]


@pytest.mark.parametrize("read", [vocabulary.from_nematus_json, vocabulary.load])
@pytest.mark.parametrize(
    "content",
    ["a\nb\n", "[1]", "[" * 9999, '{"kind": "words", "format": 1}', '{"kind": "x", "format": 2}'],
    ids=lambda content: content[:30],
)
def test_bad_json_is_explained(saved, read, content):
    with pytest.raises(SettingError, match="file") as caught:
        read(saved(content))
    assert caught.value.problems[0].setting.argument == "path"


def test_from_dataset(saved):
    lines = ["z b c <unk>", "c a z", "z"]
    on_disk = [dataset.load("train", ["s"], [saved("\n".join(lines))])]
    for data in text(*lines), on_disk, on_disk:
        words = vocabulary.from_dataset(data, ["s"])
        assert words.words == [*SPECIAL, "z", "b", "c", "a"]
        assert (words.singletons, words.unk_sample_prob) == ({5, 7}, 0.5)
        assert vocabulary.from_dataset(data, ["s"], max_size=7).words[4:] == ["z", "b", "c"]
        assert vocabulary.from_dataset(data, ["s"], min_freq=2).words[4:] == ["z", "c"]


@pytest.mark.parametrize(
    ("data", "series", "message"),
    [(text("a"), "ss", "no series"), (text(), "s", "no text"), (text(0.5), "s", "not text")],
)
def test_data_that_gives_no_vocabulary(data, series, message):
    with pytest.raises(SettingError, match=message):
        vocabulary.from_dataset(data, [series])


def test_save_file_is_written_on_request_and_protects_other_content(tmp_path):
    path = tmp_path / "out" / "words.tsv"
    words = vocabulary.from_dataset(text(["a", " ", "b"]), ["s"], save_file=str(path))
    assert not path.parent.exists()
    words.write_requested_files()
    assert vocabulary.from_wordlist(str(path)).words == words.words
    vocabulary.from_dataset(text(["a", " ", "b"]), ["s"], save_file=str(path))
    with pytest.raises(SettingError, match="overwrite=True"):
        vocabulary.from_dataset(text("c"), ["s"], save_file=str(path))
    vocabulary.from_dataset(text("c"), ["s"], None, str(path), True).write_requested_files()
    assert vocabulary.from_wordlist(str(path)).words[4:] == ["c"]


def test_characters_spell_and_rejoin():
    letters = vocabulary.characters(text("ba", "c"), ["s"])
    assert (letters.words[4:], letters.segments) == ([" ", "a", "b", "c"], True)
    assert letters.encode(["ab", "c?"]) == [5, 6, 4, 7, UNKNOWN]
    assert letters.decode([START, 4, 5, PAD, 6, 4, 4, 7, END, 5]) == ["ab", "c"]


@pytest.mark.parametrize("build", [vocabulary.from_dataset, vocabulary.characters])
def test_saving_restores_everything(tmp_path, build):
    tokens = ["a", "a", "", " ", "x\ny", "\u2028\x85", "😀", "<pad>"]
    original = build(text(tokens), ["s"])
    original.save(tmp_path / "saved.json")
    restored = vocabulary.load(str(tmp_path / "saved.json"))
    for attribute in "words", "fingerprint", "singletons", "unk_sample_prob", "segments":
        assert getattr(restored, attribute) == getattr(original, attribute)
    assert restored.encode(tokens) == original.encode(tokens)


def test_a_subclass_that_says_it_is_savable_keeps_its_fingerprint_when_loaded(tmp_path):
    class Silent(vocabulary.Vocabulary):
        pass

    class Declared(vocabulary.Vocabulary):
        savable = True

    assert (Silent.savable, Declared.savable) == (False, True)
    Declared(["a"]).save(tmp_path / "saved.json")
    loaded = vocabulary.load(str(tmp_path / "saved.json"))
    assert loaded.fingerprint == Declared(["a"]).fingerprint != Silent(["a"]).fingerprint


def test_text_is_fed_and_decoded_with_the_special_ids_of_its_vocabulary():
    words = vocabulary.Vocabulary(["a", "end", "start", "unknown"])
    words.special = vocabulary.SpecialIds(pad=5, start=6, end=5, unknown=7)
    field = Tokens("s", words, add_start=True, add_end=True)
    assert field.collate(field.encode(["a new", ""])).tolist() == [[6, 4, 7, 5], [6, 5, 5, 5]]
    assert words.decode([4, 2, 5, 4]) == ["a", "</s>"]
