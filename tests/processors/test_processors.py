import random
import re

import pytest

from runner import processors
from runner.errors import DataError


def preprocessor(tmp_path, table):
    (tmp_path / "merges").write_bytes(table.encode())
    return processors.BPEPreprocessor(str(tmp_path / "merges"))


def naive_bpe(word, merges):
    text = " ".join([*word, "</w>"])
    patterns = [(re.compile(rf"(?<!\S){a} {b}(?!\S)"), a + b) for a, b in merges]
    while found := next((each for each in patterns if each[0].search(text)), None):
        text = found[0].sub(found[1], text)
    return "@@ ".join(text.replace("</w>", "").split()).split()


def test_bpe_equals_a_naive_reference(tmp_path):
    chance = random.Random(1)
    for _ in range(30):
        symbols, merges = ["a", "b", "c", "</w>"], []
        for _ in range(12):
            first = chance.choice([symbol for symbol in symbols if "<" not in symbol])
            merges.append((first, chance.choice(symbols)))
            symbols.append("".join(merges[-1]))
        chance.shuffle(merges)
        split = preprocessor(tmp_path, "".join(f"{a} {b}\n" for a, b in merges))
        words = ["".join(chance.choices("abc", k=chance.randint(1, 9))) for _ in range(20)]
        assert split(words) == [piece for word in words for piece in naive_bpe(word, merges)]
        assert processors.BPEPostprocessor()([split(words)]) == [words]


def test_the_version_line_decides_where_a_word_ends(tmp_path):
    table = "l o\r\nlo w</w>\r\n\r\n"
    assert preprocessor(tmp_path, table)(["low"]) == ["lo@@", "w"]
    newer = preprocessor(tmp_path, f"\ufeff#version: 0.2\r\n{table}")
    assert newer(["low", "lows"]) == ["low", "lo@@", "w@@", "s"]


def test_a_malformed_merge_names_its_line(tmp_path):
    with pytest.raises(DataError, match=r"line 2 .*'a b \\x1b'"):
        preprocessor(tmp_path, "a b\na b \x1b\n")


def test_characters():
    spelled = processors.preprocess_char_based(["ab", "c"])
    assert spelled == processors.preprocess_char_based("ab  c") == ["a", "b", " ", "c"]
    assert processors.postprocess_char_based([spelled, []]) == [["ab", "c"], []]


def test_pipeline_applies_its_steps_in_order():
    restore = processors.pipeline([processors.BPEPostprocessor("+"), processors.untruecase])
    assert restore([["i+", "Phone", "x"], []]) == [["IPhone", "x"], []]


def test_noise_reorders_a_copy():
    sentence = ["a", "b"]
    assert processors.preprocess_add_noise(sentence) == ["b", "a"]
    assert sentence == ["a", "b"]
    assert processors.preprocess_add_noise(["a"]) == ["a"]
