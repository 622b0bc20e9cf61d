import numpy as np
import pytest
import torch

from runner import encoders as e
from runner.decoders import Classifier
from runner.encoders._image import Windows
from runner.errors import SettingError
from runner.graph import Graph
from runner.runners import GreedyRunner
from tests.support import (
    VOCABULARY,
    accuracy_after_training,
    assert_padding_changes_nothing,
    compute,
)

LAYERS = [("C", 3, 2, "same", 6), ("R", 2, 8), ("M", 2, 1, "same"), ("A", 2, 2, "same")]


def stripes(count):
    """Noisy images with a line across or down."""
    draw = np.random.default_rng(count)
    images = draw.uniform(1, 60, (count, 8, 8, 1))
    for index, image in enumerate(images):
        (image if index % 2 else image.swapaxes(0, 1))[draw.integers(8)] = 255
    return {"x": list(images), "target": [["ab"[index % 2]] for index in range(count)]}


def signs(shape):
    def task(count):
        draw = np.random.default_rng(count)
        arrays = [draw.normal(index % 2 * 4 - 2, 1, shape(index)) for index in range(count)]
        return {"x": arrays, "target": [["ab"[index % 2]] for index in range(count)]}

    return task


def cnn(layers=LAYERS, **options):
    return e.CNNEncoder("x", layers, 8, 8, 1, **options)


TASKS = {
    "mean": (lambda: cnn(batch_normalize=True), stripes),
    "dense": (lambda: cnn(fully_connected=[16], dropout=0.0), stripes),
    "columns": (lambda: e.SequenceMaxPooling(e.CNNTemporalView(cnn(LAYERS[:2]))), stripes),
    "vector": (lambda: e.StatefulFiller(4, "x", 6), signs(lambda index: 4)),
    "frames": (
        lambda: e.SequenceAveragePooling(e.TemporalFiller("x", 3)),
        signs(lambda index: (1 + index % 5, 3)),
    ),
    "map": (lambda: e.SpatialFiller([2, 3, 4], "x", 5, 6), signs(lambda index: (2, 3, 4))),
}


@pytest.mark.parametrize("kind", TASKS)
def test_it_learns_and_ignores_the_rest_of_the_batch(kind):
    make, task = TASKS[kind]
    decoder = Classifier([make()], VOCABULARY, "target", [], dropout=0.0)
    runner = GreedyRunner("target", decoder)
    assert accuracy_after_training(decoder, runner, task(128), task(40), 80, 2e-2) >= 0.95
    assert_padding_changes_nothing(decoder.cost, task(6))


@pytest.mark.parametrize(
    ("layer", "side"),
    [
        (("C", 3, 2, "valid", 1), 3),
        (("C", 4, 3, "same", 1), 3),
        (("M", 3, 3, "same"), 3),
        (("A", 3, 3, "valid"), 2),
        (("R", 2, 1), 8),
    ],
)
def test_strides_and_padding_shape_the_map_and_its_mask(layer, side):
    (grid,) = compute([cnn([layer])], stripes(2))
    assert grid.values.shape == (2, side, side, 1)
    assert grid.mask.shape == (2, side, side)


def test_margins_do_not_count_in_pooling():
    maps, windows = -torch.arange(1.0, 10).view(1, 1, 3, 3), Windows.over((3, 3), 2, 2, "same")
    assert windows.maximum(maps).flatten().tolist() == [-1, -3, -7, -9]
    assert windows.mean(maps).flatten().tolist() == [-3, -4.5, -7.5, -9]


def test_columns_end_where_the_black_margin_begins():
    image = np.zeros((8, 8))
    image[1, 0], image[2, 4] = 255, 51
    view = e.CNNTemporalView(cnn([("M", 1, 1, "valid")]))
    (columns,) = compute([view], {"x": [image, 0 * image]})
    assert columns.mask.tolist() == [[True] * 5 + [False] * 3, [False] * 8]
    torch.testing.assert_close(columns.values[0], torch.tensor(image.T / 255).float())


def test_batch_norm_trains_on_one_value_in_bfloat16():
    encoder = cnn([("C", 8, 1, "valid", 4), ("R", 1, 4)], batch_normalize=True)
    Graph([encoder]).replica()
    with torch.autocast("cpu", torch.bfloat16):
        output = encoder.train()(torch.rand(1, 8, 8, 1) * 255).output
    output.sum().backward()
    assert all(each.grad.isfinite().all() for each in encoder.parameters())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cnn([("M", 4, 4, "valid"), ("C", 3, 1, "valid", 2)]), "3 does not fit .* 2 by 2"),
        (lambda: e.SpatialFiller([2, 3], "x"), "height, width, channels"),
        (lambda: compute([e.StatefulFiller(3, "x")], stripes(2)), r"example 1 .* shape \[3\]"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(SettingError, match=message):
        make()
