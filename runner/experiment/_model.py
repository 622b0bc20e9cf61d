"""A built experiment: its settings, graph and hardware."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from runner._hardware import PROCESS_LOCK, Hardware, isolated
from runner.checking import nodes_of
from runner.config.builder import Builder
from runner.dataset import BatchingScheme, Dataset
from runner.decoders import AutoregressiveDecoder, CTCDecoder
from runner.errors import Problem, RunnerError, Setting, SettingError, did_you_mean
from runner.experiment._settings import DEFAULT_SEED, Main, listed
from runner.feeding import Field, Tokens
from runner.feeding._corpus import Corpus
from runner.graph import Graph, Node
from runner.graph._graph import PartError
from runner.graph._walk import fields_of, in_order, inputs_of, owner_of
from runner.nn._recurrent import guard_recurrent_layers
from runner.runners import Runner
from runner.trainers import GenericTrainer, Trainer

_DEFAULT_BATCH_TOKENS = 2048


@dataclass(frozen=True)
class Evaluation:
    """Entry number `index` of `evaluation`."""

    index: int
    output: str
    reference: str
    evaluator: Callable[[Any, Any], Any]

    @property
    def name(self) -> str:
        function = self.evaluator
        own = getattr(function, "name", None) or getattr(function, "__name__", None)
        return f"{self.output}/{own or type(function).__name__}"

    @property
    def needs_references(self) -> bool:
        return getattr(self.evaluator, "needs_references", True)


class Model:
    """`replicas` are the other members of an ensemble, once several checkpoints are loaded."""

    def __init__(self, main: Main, builder: Builder) -> None:
        self.main, self.builder = main, builder
        self.seed = DEFAULT_SEED if main.random_seed is None else main.random_seed
        self.runners: list[Runner] = [each for entry in main.runners for each in listed(entry)]
        self.trainers: list[Trainer] = listed(main.trainer)
        self.validation_sets: list[Dataset] = listed(main.val_dataset)
        self.test_sets: list[Dataset] = listed(main.test_datasets)
        self.evaluations = [
            Evaluation(index, entry[0], entry[-2], entry[-1])
            for index, entry in enumerate(main.evaluation)
        ]
        # Runners come first, so that a shared weight has one name with and without trainers.
        coders: list[Runner | Trainer] = [*self.runners, *self.trainers]
        self.nodes = [node for coder in coders for node in nodes_of(coder)]
        self.graph = Graph(self.nodes)
        self.hardware = _hardware(main, _needs_precision(self.graph, self.nodes))
        self.graph.to(self.hardware.device)
        if self.hardware.device.type == "cuda" and self.hardware.dtype == torch.bfloat16:
            guard_recurrent_layers(self.graph)
        self.replicas: list[Graph] = []

    @property
    def shares(self) -> dict[GenericTrainer, float]:
        """Each trainer that makes updates, and how many batches it gets in a step."""
        shares: dict[GenericTrainer, float] = {}
        for trainer in self.trainers:
            for leaf, share in trainer.shares().items():
                shares[leaf] = shares.get(leaf, 0.0) + share
        return shares

    @property
    def main_metric(self) -> str | None:
        """What chooses checkpoints: the last evaluation, or else the last runner's first loss."""
        if self.evaluations:
            return self.evaluations[-1].name
        runner = self.runners[-1]
        return next((f"{runner.output_series}/{loss}" for loss in runner.losses), None)

    @property
    def natural_direction(self) -> bool | None:
        """Whether the main metric is better when higher, if it says so."""
        if self.evaluations:
            return getattr(self.evaluations[-1].evaluator, "higher_is_better", None)
        return (self.main_metric or "").endswith("_score")

    @property
    def stated_direction(self) -> bool | None:
        """The same, if the INI says so."""
        manager = self.main.tf_manager
        stated = self.main.minimize_metric, manager.minimize_metric if manager else None
        return next((not minimize for minimize in stated if minimize is not None), None)

    @property
    def maximise(self) -> bool:
        stated = self.stated_direction
        return self.natural_direction is not False if stated is None else stated

    @property
    def save_n_best(self) -> int:
        manager = self.main.tf_manager
        return self.main.save_n_best or (manager.save_n_best if manager else 1)

    def is_sound(self, *keys: str) -> bool:
        """Whether these keys of `[main]` have their values, or were really left out."""
        section = self.builder.document.sections.get("main")
        if section is None or section.damaged or set(keys) & set(self.builder.failed_keys):
            return False
        strays = (key for key in section.entries if not hasattr(self.main, key.lower()))
        return not any(did_you_mean(stray, keys) for stray in strays)

    def input_files(self, others: Sequence[Dataset] = ()) -> list[str]:
        """The data, model files and modules that the experiment, or `others`, read."""
        builder = self.builder
        own = [self.main.train_dataset, *(trainer.dataset for trainer in self.shares)]
        candidates = [
            *builder.objects.values(),
            *own,
            *self.validation_sets,
            *self.test_sets,
            *others,
        ]
        datasets = dict.fromkeys(each for each in candidates if isinstance(each, Dataset))
        files = [path for each in datasets for path in (*each.files(), *each.listed_files())]
        files += [path for *_, path in builder.model_files()]
        return [*files, *map(str, builder.user_files().values())]

    def batching(self, dataset: Dataset, training: bool = False) -> BatchingScheme:
        main = self.main
        size = main.batch_size if training else main.runners_batch_size or main.batch_size
        if dataset.batching is not None:
            return dataset.batching
        if size is not None:
            return BatchingScheme(batch_size=size)
        return BatchingScheme(batch_tokens=main.batch_tokens or _DEFAULT_BATCH_TOKENS)

    def note_empty_targets(self, corpora: Collection[Corpus]) -> None:
        """Allow each trained decoder's beam an empty output only if a training target is empty."""
        for part in self.graph.parts:
            if isinstance(part, AutoregressiveDecoder | CTCDecoder):
                inputs = fields_of([part])
                found = [
                    _has_empty_target(corpus, field, inputs)
                    for corpus in corpora
                    for field in corpus.fields
                    if field.series == part.data_id
                ]
                if found:
                    part.allows_empty = any(found)

    @contextmanager
    def active(self, purpose: str) -> Iterator[None]:
        """Work with this experiment's seed, threads and modules, and leave the caller's alone."""
        own_seed = isolated(self.seed, purpose, hardware=self.hardware)
        with PROCESS_LOCK, self.builder.importing(), own_seed:
            yield

    @contextmanager
    def blaming(
        self, owner: object, doing: str, passing: type[Exception] = BrokenPipeError
    ) -> Iterator[None]:
        """Turn a failure into diagnostics at the section of the part at fault, or of `owner`."""
        try:
            yield
        except PartError as error:
            part, cause = error.part, error.__cause__ or error
            inputs = error.describe_inputs()
            doing = f"running '{part.name}'" + (f" on {inputs}" if inputs else "")
            raise RunnerError(self.builder.explain_exception(cause, part, doing)) from cause
        except SettingError as error:
            raise RunnerError(self.builder.explain_exception(error, owner, doing)) from error
        except (RunnerError, passing):
            raise
        except Exception as error:
            raise RunnerError(self.builder.explain_exception(error, owner, doing)) from error

    def failure(self, error: Exception, doing: str, setting: Setting) -> RunnerError:
        """The error to raise for an exception in what one setting names."""
        place = self.builder.explain(Problem("", setting)).location
        diagnostics = self.builder.explain_exception(error, setting.owner, doing)
        if not isinstance(error, RunnerError):
            diagnostics = [replace(each, location=place or each.location) for each in diagnostics]
        return RunnerError(diagnostics)


def _has_empty_target(corpus: Corpus, target: Field, inputs: list[Field]) -> bool:
    """An example whose inputs are empty too does not count, since it is only a blank line."""
    for window in corpus.kept():
        if (lengths := window.data_lengths(target)) is None:
            return True
        is_blank = np.full(len(window), bool(inputs))
        for field in inputs:
            own = window.data_lengths(field) if field in corpus.fields else None
            is_blank &= False if own is None else own == 0
        if ((lengths == 0) & ~is_blank).any():
            return True
    return False


def _needs_precision(graph: Graph, nodes: list[Node]) -> bool:
    """Whether some input or target holds numbers that a 16-bit type would round."""
    # A decoder that predicts numbers counts even where no runner reads its targets.
    costs = [node for part in graph.parts for node in nodes_of(part)]
    for node in in_order([*nodes, *costs]):
        reader = owner_of(node)
        for field in inputs_of(node):
            if isinstance(field, Field) and not (
                isinstance(field, Tokens) or (reader and reader.tolerates_rounding(field))
            ):
                return True
    return False


def _hardware(main: Main, needs_precision: bool) -> Hardware:
    if main.batch_size is not None and main.batch_tokens is not None:
        raise SettingError(
            "give batch_size or batch_tokens, not both",
            "batch_tokens",
            related=[Setting(None, "batch_size", remark="the other is set here")],
        )
    manager, threads = main.tf_manager, main.threads
    if threads is None and manager is not None and manager.num_threads:
        threads = min(manager.num_threads, torch.get_num_threads())
    hardware = Hardware.choose(main.device, main.precision, threads, needs_precision)
    if manager is not None and hardware.device.type == "cuda":
        fraction = float(manager.per_process_gpu_memory_fraction)
        torch.cuda.set_per_process_memory_fraction(fraction, hardware.device)
    return hardware
