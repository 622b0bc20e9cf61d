import multiprocessing

import pytest
import torch

from runner.workers import Workers
from tests.support import distance

SAMPLED = "train.sampler=<sampler>", "sampler.class=project.weighted", "sampler.points=<points>"
READY = [
    "train.dataset=<loader>",
    "loader.class=torch.utils.data.DataLoader",
    "loader.dataset=<points>",
]
READY += ["loader.batch_size=12", "loader.shuffle=True"]
ENDLESS = "train.dataset=<stream>", "stream.class=project.Endless", "epochs=None", "max_steps=16"
ENDLESS += ("validation_period=4", "train.buffer_size=40")


@pytest.mark.parametrize(
    ("source", "workers"),
    [(SAMPLED, ["train.workers=2"]), (READY, ["loader.num_workers=1"]), (ENDLESS, [])],
)
def test_a_resume_is_exact_under_augmentation_with_any_number_of_workers(port, source, workers):
    common = *source, "points.jitter=0.1", "checkpoint_period=3"
    port(*common, 'output="whole"').train()
    changes = port.crashing(11, *common, *workers, "hooks=[<crash>]")
    assert not multiprocessing.active_children()
    port(*changes).train(resume=True)
    assert distance(port.weights(), port.weights("whole")) == 0
    assert port.records("validation")[-1]["y/Accuracy"] > 0.8


def test_augmentation_and_sampling_differ_between_epochs(port):
    feed = next(iter(port(*SAMPLED, "points.jitter=0.1")._plan().feeds.values()))
    batches = [feed.next() for _ in range(40)]
    indices = torch.tensor([each.indices.tolist() for each in batches]).flatten()
    points = torch.cat([next(iter(each.tensors.values())) for each in batches])
    labels = torch.cat([list(each.tensors.values())[1] for each in batches])
    assert len(points.unique(dim=0)) == 640 and not torch.equal(indices[:64], indices[64:128])
    positive = float(labels[indices.unique(return_inverse=True)[1].argsort()].float().mean())
    assert positive > 0.58  # The sampler draws them twice as often.


def test_a_ready_loader_keeps_its_batches_and_all_of_it_is_scored(port):
    scored = (
        "validation.dataset=<second>",
        "second.class=torch.utils.data.DataLoader",
        "second.dataset=<others>",
    )
    scored += "second.batch_size=30", "second.shuffle=True", "second.drop_last=True"
    experiment = port(*READY, *scored, "batch_size=None")
    assert (
        "6 steps an epoch" in experiment.summary()
        and "validation  64 examples" in experiment.summary()
    )
    experiment.train()
    loaded = experiment.evaluate()
    assert loaded == pytest.approx(experiment.evaluate(port().section("validation")))
    assert "each DataLoader has its own" in port.messages(*READY, *scored)[0]


@pytest.mark.parametrize(("source", "passes"), [((), 2), (SAMPLED, 1)])
def test_items_are_not_read_more_than_is_needed(port, source, passes):
    experiment = port(*source, "points.count=256", "epochs=1")
    points = experiment.section("points")
    experiment.train()
    assert 0 <= points.fetched - passes * 256 <= 128  # The check tries a few batches.


def test_an_endless_stream_is_read_only_as_far_as_the_run_goes(port):
    experiment = port(*ENDLESS)
    stream = experiment.section("stream")
    assert "a stream" in experiment.summary()
    experiment.train()
    assert 256 <= stream.fetched < 500


def test_workers_under_torchrun_collate_their_own_shares(port):
    plan = port(*READY)._plan()
    (whole,), (first,), (second,) = (
        plan.new_feeds(x).values() for x in (None, Workers(0, 2), Workers(1, 2))
    )
    indices = whole.next().indices.tolist()
    assert [each.next().indices.tolist() for each in (first, second)] == [
        indices[::2],
        indices[1::2],
    ]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            ["points.own_generator=True", "points.jitter=0.1"],
            "cannot be repeated or resumed exactly",
        ),
        ([*SAMPLED, "points.own_generator=True", "points.jitter=0.1"], "other items from the same"),
        (
            [
                "train.dataset=<same>",
                "same.class=project.Unshared",
                "train.workers=2",
            ],
            "each worker",
        ),
        ([*READY, "train.workers=2"], "a DataLoader decides this itself"),
        ([*SAMPLED, "batch_size=None"], "needs a batch_size"),
    ],
)
def test_the_check_says(port, changes, words):
    assert any(words in each for each in port.messages(*changes))
