import pytest
import torch

from runner import vocabulary
from runner.dataset import Dataset
from runner.errors import DataError
from runner.feeding import Tokens


def test_labels_are_sorted_and_never_hidden():
    labels = vocabulary.labels([Dataset("d", {"y": ["V N", "<pad> A N"]})], ["y"])
    assert (labels.words[4:], labels.unk_sample_prob) == (["A", "N", "V"], 0)


def test_whole_numbers_are_labels():
    labels = vocabulary.labels([Dataset("d", {"y": [7, [0, 7]]})], ["y"])
    encoded = Tokens("y", labels).encode([7, [0, 7], "7"])
    assert [ids.tolist() for ids in encoded] == [[5], [4, 5], [5]]


def test_word_vectors_initialise_a_table(tmp_path):
    (tmp_path / "v").write_text("3 2\nb 1 2 \n</s> 3 4\n\xa0 5 6\n", "utf-8")
    vectors = vocabulary.Word2Vec(str(tmp_path / "v"))
    assert vocabulary.word2vec_vocabulary(vectors).words[4:] == ["b", "\xa0"]
    initializer, table = vocabulary.get_word2vec_initializer(vectors), torch.nn.Embedding(6, 2)
    initializer(table.weight)
    assert table.weight.tolist() == [[0, 0], [0, 0], [3, 4], [0, 0], [1, 2], [5, 6]]
    with pytest.raises(ValueError, match="embedding size of 2"):
        initializer(torch.empty(6, 3))


@pytest.mark.parametrize(
    ("text", "line"), [("a 1 2\n", 1), ("2 2\na 1 2\nb 1\n", 3), ("1 1\na nan", 2), ("2 1\na 1", 1)]
)
def test_faulty_word_vectors(tmp_path, text, line):
    (tmp_path / "v").write_text(text)
    with pytest.raises(DataError, match=f"v:{line}:"):
        vocabulary.Word2Vec(str(tmp_path / "v"))
