"""A model that is run, not trained: its weights, and predictions for new inputs."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from runner import dataset as datasets
from runner._run_folder import LOG, RunFolder
from runner.checking import missing_series
from runner.config.builder import Builder
from runner.config.values import ObjectRef
from runner.dataset import Dataset
from runner.decoders import AutoregressiveDecoder
from runner.errors import RunnerError, Setting, SettingError
from runner.experiment import _inputs
from runner.experiment._as_trained import TRAINED_PIPELINE, restore_trained_model
from runner.experiment._assembly import assemble_for_running
from runner.experiment._check_data import cut_problems
from runner.experiment._inference import Inference, Outputs, RunnerResult, output_series
from runner.experiment._inputs import Inputs
from runner.experiment._model import Model
from runner.experiment._plan import Plan
from runner.experiment._record import require_python_values, saved_vocabularies
from runner.experiment._settings import listed
from runner.experiment._source import Source
from runner.experiment._weights import Weights
from runner.graph._walk import readers_of
from runner.nn import Linear
from runner.nn._linear import adopt_linear_layers
from runner.nn._products import int8_levels
from runner.runners import Hypothesis, Runner


class Trained:
    """`record` is the run folder that its vocabularies came from, if there is one."""

    def __init__(self, model: Model, record: RunFolder | None) -> None:
        self.model, self._record = model, record
        self.has_weights = self.int8 = False

    @classmethod
    def after_training(cls, plan: Plan, folder: RunFolder) -> "Trained":
        trained = cls(plan.model, folder)
        trained.pipeline = [plan.leading, *plan.model.validation_sets][-1]
        trained.load(None)
        return trained

    @classmethod
    def from_source(
        cls, source: Source, checkpoints: Sequence[str] | None, strict: bool
    ) -> "Trained":
        document = source.read()
        beside = RunFolder(Path(checkpoints[0]).parent) if checkpoints else None
        folders = (source.run, beside, source.output())
        record = next((each for each in folders if each is not None and each.holds_run), None)
        # Weights from elsewhere say nothing of the run that the INI names.
        has_weights = record is not None and (record is beside or not checkpoints)
        if source.run is None and record and has_weights and (record / LOG).exists():
            restore_trained_model(document, record, source.has_choices)
        existing = {} if record is None else saved_vocabularies(document, record)
        if source.run is not None:
            require_python_values(document, source.run)
        return cls(assemble_for_running(document, existing, strict), record)

    def load(self, checkpoints: Sequence[str] | None, setting: Setting | None = None) -> None:
        model, manager = self.model, self.model.main.tf_manager
        with model.active("loading"), model.blaming(None, "loading weights"):
            names = listed(checkpoints if isinstance(checkpoints, str) else list(checkpoints or ()))
            names = names or [str(RunFolder(model.main.output).default_weights())]
            if manager is not None and manager.num_sessions not in (1, len(names)):
                raise SettingError(
                    f"an ensemble of {manager.num_sessions} needs as many checkpoints, "
                    f"not {len(names)}",
                    Setting(manager, "num_sessions"),
                )
            self.has_weights = False
            model.replicas = [model.graph.replica() for _ in names[1:]]
            for index, graph in enumerate([model.graph, *model.replicas]):
                blamed = setting and Setting(setting.owner, setting.argument, (index,))
                Weights.read(names[index], blamed).load_into(graph, blamed)
        self.has_weights = True

    def use_int8(self) -> None:
        """Compute the linear layers in 8 bits from now on, and all else in float32."""
        model = self.model
        if model.hardware.device.type != "cpu":
            message = f"int8 runs on a CPU, and the model is on {model.hardware.device}"
            raise RunnerError(message, 'set device="cpu", as with -s device=cpu')
        if int8_levels() is None:
            raise RunnerError("int8 needs an x86 CPU with AVX2, and a build of torch with oneDNN")
        for graph in model.graph, *model.replicas:
            adopt_linear_layers(graph)
        kinds = Linear, AutoregressiveDecoder
        if not any(isinstance(each, kinds) for each in model.graph.modules()):
            raise RunnerError("int8 applies to linear layers, and this model has none")
        model.hardware, self.int8 = replace(model.hardware, dtype=torch.float32), True

    @cached_property
    def pipeline(self) -> Dataset:
        """A dataset whose readers and preprocessors are those of the training."""
        builder = self.model.builder
        section = self._record.manifest["pipeline"] if self._record else self._main_dataset()
        if TRAINED_PIPELINE in builder.document.sections:
            section = TRAINED_PIPELINE
        if section is None or section not in builder.document.sections:
            return Dataset("input", {})
        with datasets.unopened():
            return Builder(
                builder.document, existing=builder.objects, data_files=False
            ).build_section(section)

    def stored_dataset(self, section: str | None) -> Dataset:
        """The dataset of a section, or else the last validation set."""
        builder = self.model.builder
        if section is None and self.model.validation_sets:
            return self.model.validation_sets[-1]
        if (section := section or self._main_dataset(["val_dataset"])) is None:
            raise RunnerError("the experiment has no val_dataset, so name a dataset to evaluate")
        if not isinstance(section, str):
            raise RunnerError(f"expected a dataset or a section, not {type(section).__name__}")
        built = Builder(builder.document, existing=builder.objects).build_section(section)
        if not isinstance(built, Dataset):
            raise RunnerError(f"[{section}] is not a dataset")
        return built

    def run(
        self, dataset: Dataset, progress: Callable[[int], None] | None = None
    ) -> tuple[list[RunnerResult], Outputs]:
        model = self.model
        inputs = readers_of((runner.fetch for runner in model.runners), targets=False)
        with model.active("running"), model.blaming(None, "running the model"):
            if problems := list(missing_series([(dataset, inputs)])):
                raise SettingError.gather(problems)
            inference = Inference(model, dataset)
            _warn_of_cuts(inference)
            results = inference.run(progress=progress, int8=self.int8, trained=True)
            return results, output_series(model, dataset, results)

    def runners_for(self, series: Sequence[str]) -> list[Runner]:
        """The runners that these output series need. `[main] postprocess` may need any."""
        if any(name in series for name, _ in self.model.main.postprocess or ()):
            return self.model.runners
        return [_inputs.runner_of(self.model.runners, each) for each in dict.fromkeys(series)]

    def dataset(
        self, runners: Sequence[Runner], inputs: Inputs, files: Mapping[str, str] | None = None
    ) -> Dataset:
        with self.model.active("reading"):
            given = _inputs.by_series(inputs, _inputs.root_series(self.pipeline, runners))
            return _inputs.dataset_of_inputs(self.pipeline, runners, given, files or {})

    def outputs(
        self,
        runners: Sequence[Runner],
        dataset: Dataset,
        vet: Callable[[Inference], None] | None = None,
    ) -> Outputs:
        """Only these runners' series; given all of the model's, those of `postprocess` too."""
        model = self.model
        with model.active("running"):
            inference = Inference(model, dataset, runners, with_losses=False)
            (vet or _warn_of_cuts)(inference)
            results = inference.run(int8=self.int8, trained=True)
            if runners is model.runners:
                return output_series(model, dataset, results)
            return {result.output_series: result.outputs for result in results}

    def predict(self, inputs: Inputs, series: str | None) -> list[Any]:
        series = series or self.model.runners[0].output_series
        runners = self.runners_for([series])
        return list(map(as_text, self.outputs(runners, self.dataset(runners, inputs))[series]))

    def n_best(self, inputs: Inputs, size: int, series: str | None) -> list[list[Hypothesis]]:
        runners = [_inputs.n_best_runner(_inputs.runner_of(self.model.runners, series), size)]
        (lists,) = self.outputs(runners, self.dataset(runners, inputs)).values()
        return [[Hypothesis(as_text(text), score) for text, score in each] for each in lists]

    def score(self, inputs: Inputs, targets: Sequence[Any], series: str | None) -> list[float]:
        runners = [_inputs.scoring_runner(_inputs.runner_of(self.model.runners, series))]
        sources = _inputs.root_series(self.pipeline, runners, targets=False)
        target = _inputs.target_series(self.pipeline, runners)
        given = {**(_inputs.by_series(inputs, sources) if sources else {}), target: targets}
        (xents,) = self.outputs(runners, self.dataset(runners, given)).values()
        return [-sum(each) for each in xents]

    def _main_dataset(self, keys: Sequence[str] = ("val_dataset", "train_dataset")) -> str | None:
        """The section of the last dataset under the first of these keys that has one."""
        main = self.model.builder.document.sections["main"]
        for entry in filter(None, map(main.entry, keys)):
            for value in listed(entry.value)[-1:]:
                if isinstance(value, ObjectRef) and not value.attributes:
                    return value.name
        return None


def _warn_of_cuts(inference: Inference) -> None:
    if inference.refusals():
        return  # Running it gives the error.
    for problem in cut_problems(inference.cuts, inference.dataset):
        warnings.warn(problem.message, stacklevel=2)


def as_text(output: Any) -> Any:
    is_tokens = isinstance(output, list) and all(isinstance(token, str) for token in output)
    return " ".join(output) if is_tokens else output
