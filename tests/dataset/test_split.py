import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.dataset import Dataset, from_file, split
from runner.errors import SettingError


def data(count=1000):
    draw = random.Random(0)
    return Dataset(
        "all",
        {
            "row": [str(n) for n in range(count)],
            "text": [f"text {n % (count - count // 10)}" for n in range(count)],
            "author": [f"author {draw.randrange(count // 4)}" for _ in range(count)],
            "label": draw.choices("abc", [90, 8, 2], k=count),
        },
    )


def parts(made, series="row"):
    return [list(each.get_series(series)) for each in (made.train, made.validation, made.test)]


def test_the_parts_are_the_whole_and_the_seed_decides_them():
    train, validation, test = parts(split("s", data(), 0.2, 100))
    assert sorted(train + validation + test, key=int) == [str(n) for n in range(1000)]
    assert (len(train), len(validation), len(test)) == pytest.approx((700, 200, 100), abs=2)
    assert parts(split("s", data(), 0.2, 100)) == [train, validation, test]
    assert parts(split("s", data(), 0.2, 100, seed=1))[2] != test
    assert parts(split("s", data(), 0.05, 100))[2] == test


@pytest.mark.parametrize("stratify", [None, "label"])
def test_each_part_has_its_share_of_each_class(stratify):
    whole = Counter(data().get_series("label"))
    for labels in parts(split("s", data(), 0.2, 0.2, stratify), "label")[1:]:
        assert all(abs(Counter(labels)[x] - 0.2 * whole[x]) <= 1.5 for x in whole)


@given(st.integers(0, 1000), st.booleans())
def test_equal_examples_and_groups_stay_on_one_side(seed, ordered):
    options = {"ignore": ["row", "author", "label"], "seed": seed, "ordered": ordered}
    made = split("s", data(200), 0.3, 0.3, group=None if ordered else "author", **options)
    for series in ["text"] if ordered else ["text", "author"]:
        sides = list(map(set, parts(made, series)))
        assert sum(map(len, sides)) == len(set().union(*sides))


def test_a_row_number_does_not_hide_that_examples_are_equal():
    series = {"id": range(100), "text": [f"t {n // 2}" for n in range(100)], "y": ["a"] * 100}
    sides = list(map(set, parts(split("s", Dataset("all", series), 0.3, 0.3), "text")))
    assert sum(map(len, sides)) == 50


def test_in_order_the_last_examples_test():
    train, validation, test = parts(split("s", data(100), 0.2, 0.1, ordered=True))
    assert [train[-1], validation[0], validation[-1], test[0]] == ["69", "70", "89", "90"]


def test_each_example_validates_in_exactly_one_fold():
    folds = [parts(split("s", data(), folds=4, fold=n)) for n in range(1, 5)]
    test = folds[0][2]
    assert all(each[2] == test and len(each[0] + each[1] + test) == 1000 for each in folds)
    validated = [row for each in folds for row in each[1]]
    assert sorted(validated + test, key=int) == [str(n) for n in range(1000)]


def test_a_class_with_one_example_trains():
    series = {"x": [f"x {n}" for n in range(30)], "y": [f"c{min(n, 12)}" for n in range(30)]}
    assert len(set(parts(split("s", Dataset("all", series), 0.2, 0.2, "y"), "y")[0])) == 13


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"validation": 0.6, "test": 0.4}, "leaves none"),
        ({"folds": 3, "validation": 0.1}, "a fold is the validation set"),
        ({"folds": 3, "fold": 4}, "there are 3 folds"),
        ({"stratify": "lable"}, "no series 'lable'"),
        ({"group": "label"}, "would be empty"),
    ],
)
def test_mistakes(options, words):
    with pytest.raises(SettingError, match=words):
        split("s", data(100), **options)


@pytest.mark.parametrize("together", [{"ignore": ["reply"]}, {"group": "prompt"}])
def test_what_keeps_examples_together_is_not_taken_for_classes(together, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("prompt,reply\n" + "".join(f"p{n % 50},r{n}\n" for n in range(400)))
    made = split("data", from_file("file", str(path)), **together)
    assert (len(made.train), len(made.validation), len(made.test)) == (320, 40, 40)
