"""Trainers, which only describe the updates. `runner.training` carries them out."""

import re
from collections import Counter
from typing import Annotated, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from runner.arguments import (
    Deferred,
    NonEmpty,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    common_options,
)
from runner.dataset import Dataset
from runner.decoders import BaseDecoder
from runner.errors import Setting, SettingError
from runner.schedules import Schedule
from runner.trainers._objectives import CostObjective, Objective, Weight


class Trainer:
    """The base of trainers, which decide which objectives each step minimises."""

    kind_description = "a trainer"

    def turn(self, step: int) -> "GenericTrainer":
        """The trainer that takes this step, counted from 0."""
        raise NotImplementedError

    def shares(self) -> dict["GenericTrainer", float]:
        """Each trainer that ever takes a step, and the share of the steps that it takes."""
        raise NotImplementedError


class GenericTrainer(Trainer):
    """Minimises the weighted sum of its objectives.

    Args:
        objectives: The terms of the sum.
    """

    def __init__(self, objectives: Annotated[list[Objective], NonEmpty()]) -> None:
        self.objectives = [term for each in objectives for term in (each, *each.companions)]
        self.configure()

    @common_options
    def configure(
        self,
        optimizer: Deferred[Optimizer] | None = None,
        schedule: Schedule | Deferred[LRScheduler] | None = None,
        batches_per_update: PositiveInt | None = None,
        l1_weight: NonNegativeFloat = 0.0,
        l2_weight: NonNegativeFloat = 0.0,
        clip_norm: PositiveFloat | None = None,
        max_grad_norm: PositiveFloat | None = None,
        var_scopes: list[str] | None = None,
        var_collection: str | None = None,
        freeze: list[str] | None = None,
        learning_rates: list[tuple[str, PositiveFloat]] | None = None,
        dataset: Dataset | None = None,
        schedule_unit: Literal["update", "epoch"] | None = None,
    ) -> "GenericTrainer":
        """Take the options that every such trainer's section accepts, and return the trainer.

        An option that is left out gets its default, whatever an earlier call said.

        Args:
            optimizer: Any of torch's; by default Adam at 1e-4.
            schedule: One of `schedules`, or any scheduler of torch's.
            batches_per_update: Update once from this many batches, as if they were one.
            l1_weight: Adds this times the sum of |w| over all parameters but biases.
            l2_weight: Adds this times the sum of w² likewise.
            clip_norm: The greatest norm of each parameter's gradient.
            max_grad_norm: The greatest norm of all gradients together.
            var_scopes: Train only parameters whose names begin with one of these expressions.
            var_collection: Only TensorFlow's default, "trainable_variables", exists.
            freeze: Leave alone the parameters that these patterns name, such as "encoder.*".
            learning_rates: Pairs of such a pattern and its own peak rate. The first match counts.
            dataset: Its own training data, in place of `train_dataset`.
            schedule_unit: How often a scheduler of torch's is stepped. By default it is what that
                scheduler is meant for, as with epochs for `StepLR`.
        """
        if schedule_unit is not None and not isinstance(schedule, Deferred):
            raise SettingError(
                "this is for a scheduler of torch's, and there is none", "schedule_unit"
            )
        self.schedule_unit = schedule_unit
        if var_collection not in (None, "trainable_variables"):
            hint = "choose parameters with var_scopes or freeze"
            raise SettingError("PyTorch has no variable collections", "var_collection", hint=hint)
        for index, scope in enumerate(var_scopes or ()):
            try:
                re.compile(scope)
            except re.error as error:
                message = f"this is not a regular expression: {error}"
                raise SettingError(message, Setting(None, "var_scopes", (index,))) from None
        # Neural Monkey's files give the schedule as the optimizer's learning_rate.
        carried = getattr(optimizer, "schedule", None)
        if carried is not None and schedule is not None:
            raise SettingError(
                "the optimizer's learning_rate is already a schedule",
                "schedule",
                related=[Setting(optimizer, "learning_rate", remark="it is set here")],
            )
        self.optimizer, self.schedule = optimizer, schedule or carried
        self.batches_per_update: int = batches_per_update or getattr(self, "batches_per_update", 1)
        self.l1_weight, self.l2_weight = l1_weight, l2_weight
        self.clip_norm, self.max_grad_norm = clip_norm, max_grad_norm
        self.var_scopes, self.freeze = var_scopes, freeze or []
        self.learning_rates, self.dataset = learning_rates or [], dataset
        return self

    def turn(self, step: int) -> "GenericTrainer":
        return self

    def shares(self) -> dict["GenericTrainer", float]:
        return {self: 1.0}


class CrossEntropyTrainer(GenericTrainer):
    """Minimises the costs of decoders of any kind, each times its weight.

    Args:
        decoders: The parts whose costs are summed.
        decoder_weights: One for each decoder. None means 1.
    """

    def __init__(
        self,
        decoders: Annotated[list[BaseDecoder], NonEmpty()],
        decoder_weights: list[Weight | None] | None = None,
    ) -> None:
        weights = [None] * len(decoders) if decoder_weights is None else decoder_weights
        if len(weights) != len(decoders):
            raise SettingError(
                f"{len(decoders)} decoders need as many weights, not {len(weights)}",
                "decoder_weights",
                related=[Setting(None, "decoders", remark="they are listed here")],
            )
        super().__init__(list(map(CostObjective, decoders, weights)))


class DelayedUpdateTrainer(GenericTrainer):
    """A `GenericTrainer` that must be given `batches_per_update`."""

    def __init__(
        self, batches_per_update: PositiveInt, objectives: Annotated[list[Objective], NonEmpty()]
    ) -> None:
        super().__init__(objectives)
        self.batches_per_update = batches_per_update


class MultitaskTrainer(Trainer):
    """Gives each step to the next of its trainers. One that is listed twice gets two turns.

    Args:
        trainers: They take turns in this order.
    """

    def __init__(self, trainers: Annotated[list[Trainer], NonEmpty()]) -> None:
        self.trainers = trainers

    def turn(self, step: int) -> GenericTrainer:
        rounds, place = divmod(step, len(self.trainers))
        chosen = self.trainers[place]
        # The chosen trainer may take turns itself, so it is told how many steps it has had.
        earlier = rounds * self.trainers.count(chosen) + self.trainers[:place].count(chosen)
        return chosen.turn(earlier)

    def shares(self) -> dict[GenericTrainer, float]:
        shares: dict[GenericTrainer, float] = {}
        for trainer, turns in Counter(self.trainers).items():
            for leaf, share in trainer.shares().items():
                shares[leaf] = shares.get(leaf, 0.0) + share * turns / len(self.trainers)
        return shares
