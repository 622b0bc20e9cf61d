"""The keys of `[main]`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

from runner.arguments import Count, NonEmpty, PositiveInt, Range
from runner.compat.manager import TensorFlowManager
from runner.dataset import Dataset
from runner.encoders import EmbeddedFactorSequence
from runner.evaluators import Evaluator
from runner.experiment._period import Period
from runner.runners import Runner
from runner.trainers import Trainer

T = TypeVar("T")
Metric = Evaluator | Callable[[Any, Any], Any]
DEFAULT_SEED = 2574600


@dataclass(kw_only=True)
class Main:
    """The built `[main]`. docs/experiments.md explains each key."""

    output: Annotated[str, NonEmpty()]
    runners: Annotated[list[Runner | list[Runner]], NonEmpty()]
    evaluation: list[tuple[str, Metric] | tuple[str, str, Metric]] = field(default_factory=list)
    postprocess: list[tuple[str, Callable[[Any, Any], Any]]] | None = None
    name: str | None = None
    batch_size: PositiveInt | None = None
    batch_tokens: PositiveInt | None = None
    runners_batch_size: PositiveInt | None = None
    random_seed: int | None = DEFAULT_SEED
    device: str = "auto"
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    threads: Annotated[int, Range(at_least=1, at_most=1024)] | None = None
    compile: bool = False
    recompute_activations: bool = False
    tf_manager: TensorFlowManager | None = None

    trainer: Trainer | Annotated[list[Trainer], NonEmpty()]
    train_dataset: Dataset | None = None
    val_dataset: Dataset | list[Dataset] | None = None
    test_datasets: list[Dataset] | None = None
    epochs: Count | None = None
    max_steps: Count | None = None
    patience: PositiveInt | None = None
    logging_period: Period = 20
    validation_period: Period = 500
    checkpoint_period: Period = "10m"
    save_n_best: PositiveInt | None = None
    average_checkpoints: bool = False
    minimize_metric: bool | None = None
    val_preview_input_series: list[str] | None = None
    val_preview_output_series: list[str] | None = None
    val_preview_num_examples: Count = 15
    initial_variables: str | list[str] | None = None
    visualize_embeddings: list[EmbeddedFactorSequence] | None = None
    overwrite_output_dir: bool = False
    train_start_offset: Count = 0


# Running a trained model builds none of these, so it needs none of their files.
TRAINING_KEYS = (
    "trainer",
    "train_dataset",
    "val_dataset",
    "test_datasets",
    "initial_variables",
    "visualize_embeddings",
)


@dataclass(kw_only=True)
class DataMain:
    """The `[main]` of the second file of `runner run exp.ini data.ini`."""

    test_datasets: Annotated[list[Dataset], NonEmpty()]
    variables: Annotated[list[str], NonEmpty()] | None = None


def listed(value: T | list[T] | None) -> list[T]:
    return [] if value is None else list(value) if isinstance(value, list) else [value]
