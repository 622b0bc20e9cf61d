"""Neural Monkey's `tf_manager`: a section that holds a few of the settings of `[main]`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import torch

from runner.arguments import Count, PositiveInt, Range
from runner.errors import Problem, Setting, SettingError, warning
from runner.settings import Main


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


@dataclass(kw_only=True)
class CompatibleMain(Main):
    """`[main]` as it is built: it takes the keys that it lacks from `tf_manager`, if it has one."""

    tf_manager: TensorFlowManager | None = None

    def __post_init__(self) -> None:
        self._inherited: set[str] = set()
        if (manager := self.tf_manager) is None:
            return
        offered = {
            "threads": min(manager.num_threads, torch.get_num_threads()) or None,
            "save_n_best": manager.save_n_best,
            "minimize_metric": manager.minimize_metric,
        }
        for key, value in offered.items():
            if getattr(self, key) is None:
                setattr(self, key, value)
                self._inherited.add(key)

    def setting_of(self, key: str) -> Setting:
        """Where the value of a key was written."""
        return Setting(self.tf_manager if key in self._inherited else None, key)

    @staticmethod
    def keys_behind(key: str) -> tuple[str, ...]:
        """The keys in an INI file that can give `key` its value."""
        return (key, "tf_manager") if key in ("save_n_best", "minimize_metric") else (key,)

    def old_setting_problems(self, training: bool) -> Iterator[Problem]:
        if (manager := self.tf_manager) is None:
            return
        if not manager.gpu_allow_growth:
            message = "torch takes GPU memory as it needs it, whatever gpu_allow_growth says"
            yield warning(message, Setting(manager, "gpu_allow_growth"))
        if training and manager.num_sessions != 1:
            hint = "an ensemble is made of trained checkpoints, by `runner run`"
            yield Problem("training needs num_sessions=1", Setting(manager, "num_sessions"), hint)

    def require_ensemble_size(self, checkpoints: int) -> None:
        manager = self.tf_manager
        if manager is not None and manager.num_sessions not in (1, checkpoints):
            message = f"an ensemble of {manager.num_sessions} needs as many checkpoints"
            raise SettingError(f"{message}, not {checkpoints}", Setting(manager, "num_sessions"))

    def limit_gpu_memory(self, device: torch.device) -> None:
        if self.tf_manager is not None and device.type == "cuda":
            fraction = float(self.tf_manager.per_process_gpu_memory_fraction)
            torch.cuda.set_per_process_memory_fraction(fraction, device)
