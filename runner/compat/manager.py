"""The old home of a few settings of `[main]`."""

from dataclasses import dataclass
from typing import Annotated

from runner.arguments import Count, PositiveInt, Range
from runner.errors import SettingError


@dataclass
class TensorFlowManager:
    """Settings that `[main]` also has; where both are given, `[main]` wins.

    Args:
        num_sessions: How many checkpoints make the model when it is run. Training needs 1.
        num_threads: `threads`, but never more than the machine has; 0 is all.
        save_n_best: As in `[main]`.
        minimize_metric: As in `[main]`.
        gpu_allow_growth: False gets a warning: torch takes GPU memory as it needs it.
        per_process_gpu_memory_fraction: The most of a GPU's memory to take.
        enable_tf_debug: Must be False.
    """

    kind_description = "a TensorFlowManager"

    num_sessions: PositiveInt
    num_threads: Count
    save_n_best: PositiveInt = 1
    minimize_metric: bool | None = None
    gpu_allow_growth: bool = True
    per_process_gpu_memory_fraction: Annotated[float, Range(above=0, at_most=1)] = 1.0
    enable_tf_debug: bool = False

    def __post_init__(self) -> None:
        if self.enable_tf_debug:
            hint = "run under Python's debugger: python -m pdb -m runner train ..."
            raise SettingError("there is no TensorFlow to debug", "enable_tf_debug", hint=hint)
