"""What training will work on: the encoded data, the trained parameters and the run's length."""

import math
from functools import cached_property

from runner._workers import Workers
from runner.checking import nodes_of
from runner.dataset import Dataset
from runner.experiment._inference import Inference
from runner.experiment._model import Model
from runner.feeding._corpus import Corpus
from runner.feeding._feed import TrainingFeed
from runner.graph import Node
from runner.graph._walk import fields_of
from runner.trainers import GenericTrainer
from runner.trainers._engine import Engine
from runner.trainers._selection import frozen_norms, trained_parameters
from runner.trainers._updater import Updater


def dataset_of(model: Model, trainer: GenericTrainer) -> Dataset | None:
    return model.main.train_dataset if trainer.dataset is None else trainer.dataset


def training_nodes(model: Model) -> dict[Dataset, list[Node]]:
    """Each training set, with the losses computed on it. The first one counts the epochs."""
    nodes: dict[Dataset, list[Node]] = {}
    for trainer in model.shares:
        if (dataset := dataset_of(model, trainer)) is not None:
            nodes.setdefault(dataset, []).extend(nodes_of(trainer))
    return dict(sorted(nodes.items(), key=lambda item: item[0] is not model.main.train_dataset))


class Plan:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.corpora: dict[Dataset, Corpus] = {}
        for dataset, nodes in training_nodes(model).items():
            with model.blaming(dataset, f"reading '{dataset.name}'"):
                self.corpora[dataset] = Corpus(dataset, fields_of(nodes), training=True)
        self.leading = next(iter(self.corpora))
        scored = dict.fromkeys([*model.validation_sets, *model.test_sets])
        self.inferences = {dataset: Inference(model, dataset) for dataset in scored}
        with model.blaming(None, "planning the training"):
            self.feeds = self.new_feeds()
            self.parameters = {each: trained_parameters(each, model.graph) for each in model.shares}
        weights = model.graph.weights().items()
        self.frozen_by_part = {name for name, each in weights if not each.requires_grad}
        trained = {id(each) for chosen in self.parameters.values() for each in chosen.values()}
        for parameter in model.graph.parameters():
            parameter.requires_grad_(id(parameter) in trained)

    def new_feeds(self) -> dict[Dataset, TrainingFeed]:
        model = self.model
        return {
            dataset: TrainingFeed(
                corpus,
                model.batching(dataset, training=True),
                model.seed + number,
                skip_examples=model.main.train_start_offset if number == 0 else 0,
            )
            for number, (dataset, corpus) in enumerate(self.corpora.items())
        }

    def new_updaters(
        self, workers: Workers, rehearsal: bool = False
    ) -> tuple[Engine, dict[GenericTrainer, Updater]]:
        model, main = self.model, self.model.main
        engine = Engine(
            model.graph,
            model.hardware,
            workers,
            self.planned_updates,
            compile=main.compile and not rehearsal,  # A check must take seconds.
            recompute=main.recompute_activations,
            frozen_norms=frozen_norms(self.parameters, model.graph),
            rehearsal=rehearsal,
        )
        updaters = {}
        for trainer, parameters in self.parameters.items():
            with model.blaming(trainer.optimizer or trainer, "making the optimizer"):
                updaters[trainer] = Updater(trainer, parameters, engine)
            with model.blaming(trainer.schedule, "making the scheduler"):
                updaters[trainer].start_scheduler(model.maximise)
        return engine, updaters

    @cached_property
    def steps_per_epoch(self) -> int:
        shares = self.model.shares.items()
        share = sum(each for leaf, each in shares if dataset_of(self.model, leaf) is self.leading)
        return round(self.feeds[self.leading].batches_per_epoch / min(share, 1.0))

    @cached_property
    def planned_steps(self) -> int | None:
        """Exact for `max_steps`; an estimate where epochs differ in their number of batches."""
        main, limits = self.model.main, []
        if main.max_steps is not None:
            limits.append(main.max_steps)
        if main.epochs is not None:
            limits.append(
                max(0, main.epochs * self.steps_per_epoch - self.feeds[self.leading].batch)
            )
        return min(limits, default=None)

    def batches_of(self, trainer: GenericTrainer) -> int | None:
        if self.planned_steps is None:
            return None
        return round(self.planned_steps * self.model.shares[trainer])

    def updates_of(self, trainer: GenericTrainer) -> int | None:
        """The batches that are left at the end make one more update."""
        batches = self.batches_of(trainer)
        return None if batches is None else math.ceil(batches / trainer.batches_per_update)

    @property
    def planned_updates(self) -> int | None:
        if self.planned_steps is None:
            return None
        return sum(self.updates_of(trainer) or 0 for trainer in self.model.shares)
