import numpy as np
import pytest
import torch

from runner.dataset import Dataset
from runner.errors import SettingError
from runner.feeding import Array, ExampleError, Frames
from runner.feeding._corpus import Corpus


def collated(field, examples):
    return field.collate(field.encode(examples))


def test_numerals_and_numbers_give_the_same():
    found = collated(
        Array("x", (2,)), [["0.5", "-1e1"], "0.5 -10", [0.5, -10], np.array([[0.5, -10]])]
    )
    assert found.tolist() == [[0.5, -10]] * 4
    assert found.dtype == torch.float32


def test_class_numbers():
    found = collated(Array("x", (), "int64"), [["3"], 4, np.uint8(5), 6.0])
    assert (found.tolist(), found.dtype) == ([3, 4, 5, 6], torch.int64)


@pytest.mark.parametrize(
    ("field", "example", "message"),
    [
        (Array("x", (1,)), [1, 2], r"shape \[1\], found \[2\]"),
        (Array("x", (1,)), ["nan"], "finite"),
        (Array("x", (1,)), [np.inf], "finite"),
        (Array("x", (1,)), [1e300], "fit float32"),
        (Array("x", (1,), "int64"), [0.5], "fit int64"),
        (Array("x", (1,)), ["one"], "found 'one'"),
        (Array("x", (1,)), None, "found NoneType"),
        (Array("x", (1,)), [[1], [1, 2]], "different lengths"),
        (Frames("x", 1), [[1, 2]], r"\[time, 1\], found \[1, 2\]"),
        (Frames("x", 1), [[np.nan]], "finite"),
    ],
)
def test_the_faulty_example_is_blamed(field, example, message):
    with pytest.raises(ExampleError, match=message) as caught:
        field.encode([[1], example])
    assert caught.value.index == 1


@pytest.mark.parametrize("buffer_size", [None, 100])
def test_without_a_shape_distant_examples_must_agree(buffer_size):
    dataset = Dataset("data", {"x": [[1, 2]] * 2048 + [[1, 2, 3]] * 5})
    with pytest.raises(SettingError, match=r"example 2049 .* shape \[2\], as in the first"):
        Corpus(dataset, [Array("x")], buffer_size=buffer_size).statistics()


def test_frames_are_cut_padded_and_masked():
    field = Frames("x", 2, max_length=2)
    examples = [[[1, 2], [3, 4], [5, 6]], [], [[7, 8]]]
    values, mask = collated(field, examples)
    assert values.tolist() == [[[1, 2], [3, 4]], [[0, 0], [0, 0]], [[7, 8], [0, 0]]]
    assert mask.tolist() == [[True, True], [False, False], [True, False]]
    assert list(map(field.length, field.encode(examples))) == [2, 0, 1]
    assert collated(field, [[]])[0].shape == (1, 1, 2)


def test_a_long_whole_number_keeps_its_last_digit():
    assert collated(Array("x", (), "int64"), [str(2**53 + 1), "2.0"]).tolist() == [2**53 + 1, 2]
