"""Everything that changes while a run trains, and one step of it."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from runner._hardware import reseed
from runner._readback import Readback
from runner._workers import Workers
from runner.dataset import Dataset
from runner.errors import Problem, RunnerError, Setting, SettingError
from runner.experiment._best import BestCheckpoints
from runner.experiment._checkpoints import stateful_objects
from runner.experiment._faults import explain_not_finite, explain_out_of_memory, is_out_of_memory
from runner.experiment._meter import Meter, new_recorder
from runner.experiment._plan import Plan, dataset_of
from runner.experiment._weights import Weights, added_since
from runner.feeding._batch import Batch
from runner.monitoring._channels import Entry
from runner.trainers import GenericTrainer
from runner.trainers._updater import NotFinite, Update


class TrainingState:
    """Random generators are not part of it: each step seeds them from its own number."""

    def __init__(self, plan: Plan, workers: Workers) -> None:
        self._plan, self._model, self._workers = plan, plan.model, workers
        self.step = 0
        self.validated_at: int | None = None
        self.validation_is_due = False
        # Whether float16's loss scaling has skipped every update so far; None before the first.
        self.all_overflowed: bool | None = None
        self.feeds = plan.new_feeds()
        self.engine, self.updaters = plan.new_updaters(workers)
        self.best = BestCheckpoints(plan.model.save_n_best, plan.model.maximise)
        self.meter = Meter()
        self._unread: deque[tuple[int, list[Update], Readback[list[Entry]]]] = deque()

    @property
    def epochs_done(self) -> int:
        return self.feeds[self._plan.leading].epoch

    @property
    def epoch(self) -> int:
        """The epoch of the last batch, counted from 1."""
        return max(1, self.epochs_done + (self.feeds[self._plan.leading].batch > 0))

    def reason_to_end(self) -> str | None:
        patience = self._model.main.patience
        is_out_of_patience = patience is not None and self.best.since_best >= patience
        return self._reached_limit() or (f"patience={patience}" if is_out_of_patience else None)

    def _reached_limit(self) -> str | None:
        main = self._model.main
        if main.max_steps is not None and self.step >= main.max_steps:
            return f"max_steps={main.max_steps}"
        if main.epochs is not None and self.epochs_done >= main.epochs:
            return f"epochs={main.epochs}"
        return None

    def take_step(self) -> None:
        """Give each trainer whose turn it is a batch. Those of one dataset get the same."""
        model, started = self._model, time.perf_counter()
        if not model.graph.training:
            model.graph.train()
        batches: dict[Dataset, Batch] = {}
        updates: list[Update] = []
        recorder = new_recorder(self.updaters)
        for number, trainer in enumerate(each.turn(self.step) for each in model.trainers):
            dataset = dataset_of(model, trainer)
            assert dataset is not None
            if dataset not in batches:
                with model.blaming(dataset, f"reading '{dataset.name}'"):
                    batches[dataset] = self.feeds[dataset].next()
            reseed(model.seed, self.step, number, self._workers.rank, device=model.hardware.device)
            with model.blaming(trainer, f"step {self.step + 1}"), recorder.listening():
                if update := self._update(trainer, dataset, batches[dataset]):
                    updates.append(update)
        self.step += 1
        if self._reached_limit():
            with recorder.listening():
                updates += self._last_updates()
        channels = Readback(recorder.entries(), model.hardware.device)
        self._unread.append((self.step, updates, channels))
        self.meter.add_time(time.perf_counter() - started)
        self.catch_up(self.engine.lead)

    def _last_updates(self) -> list[Update]:
        """Use the batches that still wait for a full update."""
        model, updates = self._model, []
        for number, (trainer, updater) in enumerate(self.updaters.items()):
            reseed(model.seed, "last", number, self._workers.rank, device=model.hardware.device)
            with model.blaming(trainer, f"step {self.step}"):
                updates.append(updater.flush())
        return [each for each in updates if each is not None]

    def catch_up(self, leaving: int = 0) -> None:
        """Check and count the steps that were taken, but for the last `leaving`."""
        started = time.perf_counter()
        while len(self._unread) > leaving:
            step, updates, channels = self._unread.popleft()
            for update in updates:
                self.meter.add(update.trainer.objectives, self._measured(update, step))
                if self.all_overflowed is not False:
                    self.all_overflowed = update.overflowed
            self.meter.add_channels(channels.wait())
        self.meter.add_time(time.perf_counter() - started)

    def _update(self, trainer: GenericTrainer, dataset: Dataset, batch: Batch) -> Update | None:
        try:
            return self.updaters[trainer].feed(batch)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            problem = explain_out_of_memory(self._model, dataset, batch, self.step + 1)
            raise RunnerError([self._model.builder.explain(problem)]) from None

    def _measured(self, update: Update, step: int) -> Tensor:
        try:
            return update.measured()
        except NotFinite as fault:
            dataset = dataset_of(self._model, update.trainer)
            assert dataset is not None
            with self._model.blaming(update.trainer, f"step {step}"):
                problem = explain_not_finite(self._model, dataset, fault, step)
                raise SettingError.gather([problem]) from None

    def require_finite_weights(self) -> None:
        """Finite gradients can still give a bad update. -inf is allowed, since it may be a mask."""
        self.catch_up()
        trained = {k: v for k, v in self._model.graph.weights().items() if v.requires_grad}
        # All are queued before the first is read, so a GPU is waited for once.
        for name, is_sound in [(k, (v < math.inf).all()) for k, v in trained.items()]:
            if not is_sound:
                message = f"'{name}' is not finite after step {self.step}, so nothing is saved"
                raise RunnerError(message, "check the optimizer's settings")

    def require_an_update(self) -> None:
        """A short run can end while the loss scale is still falling."""
        if self.all_overflowed:
            problem = Problem(
                f"all gradients to step {self.step} overflowed in float16, and no weight changed",
                Setting(None, "precision"),
                'train for longer, or use "float32" or "bfloat16"',
            )
            raise RunnerError([self._model.builder.explain(problem)])

    def _selection(self) -> str:
        model = self._model
        extreme = "highest" if model.maximise else "lowest"
        return f"the {model.save_n_best} checkpoints of {extreme} {model.main_metric}"

    def state_dict(self) -> dict[str, Any]:
        weights = Weights.of(self._model.graph)
        objects = stateful_objects(self._model).items()
        return {
            "step": self.step,
            "validated_at": self.validated_at,
            "validation_is_due": self.validation_is_due,
            "selection": self._selection(),
            "weights": weights.tensors,
            "weights_format": weights.format,
            "vocabularies": weights.vocabularies,
            "feeds": [feed.state_dict() for feed in self.feeds.values()],
            "updaters": [updater.state_dict() for updater in self.updaters.values()],
            "updates": self.engine.updates,
            "scaler": self.engine.scaler.state_dict(),
            "all_overflowed": self.all_overflowed,
            "best": self.best.state_dict(),
            "meter": self.meter.state_dict(),
            "objects": {name: each.state_dict() for name, each in objects},
        }

    def load_state_dict(self, state: Mapping[str, Any], say: Callable[[str], None]) -> None:
        if len(state["feeds"]) != len(self.feeds) or len(state["updaters"]) != len(self.updaters):
            raise SettingError("the checkpoint is of other trainers or training sets", "trainer")
        if state["selection"] != self._selection():
            raise SettingError(
                f"the run kept {state['selection']}, and cannot go on with {self._selection()}",
                hint="start a new run, with its weights as initial_variables",
            )
        self.validation_is_due = state["validation_is_due"]
        version = state.get("weights_format", 1)
        weights = Weights(state["weights"], state["vocabularies"], format=version)
        weights.load_into(self._model.graph)
        self.step, self.validated_at = state["step"], state["validated_at"]
        for feed, saved in zip(self.feeds.values(), state["feeds"], strict=True):
            feed.load_state_dict(saved)
        new = added_since(version, self._model.graph.parts)
        added = {name for name, each in self._model.graph.weights().items() if id(each) in new}
        for updater, saved in zip(self.updaters.values(), state["updaters"], strict=True):
            if not updater.load_state_dict(saved, added):
                name = type(updater.optimizer).__name__
                say(f"The saved state is of another optimizer, so {name} starts afresh.")
        self.all_overflowed = state.get("all_overflowed")
        self.engine.updates = state["updates"]
        if state["scaler"]:
            self.engine.scaler.load_state_dict(state["scaler"])
        self.best.load_state_dict(state["best"])
        self.meter.load_state_dict(state["meter"])
        for name, each in stateful_objects(self._model).items():
            if name in state["objects"]:
                each.load_state_dict(state["objects"][name])
