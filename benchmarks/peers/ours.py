"""`runner train`, with an INI file of this folder."""

import re
from pathlib import Path

from benchmarks.measuring import RUNNER
from benchmarks.peers.task import Task
from benchmarks.peers.watching import Event, Score, Size, Step
from runner.experiment import Experiment

# For a recipe without a schedule: more steps than a timed run takes.
_MOST_STEPS = 2000


class Ours:
    """Its log has no token counts, so they come from drawing the same batches beforehand."""

    name = "runner"

    def __init__(self, task: Task) -> None:
        self.setting = "default settings" if task.options.precision == "auto" else "float32"
        self._task = task
        is_planned = "schedule.warmup_steps" in task.recipe
        self._steps = task.recipe["main.max_steps"] if is_planned else _MOST_STEPS
        self._variable = f'data="{task.data}"'
        self._changes = [
            "given.class=vocabulary.from_sentencepiece",
            f'given.path="{task.folder}/subwords.model"',
            "source.vocabulary=<given>",
            "decoder.vocabulary=<given>",
            f'precision="{task.options.precision}"',
            f"max_steps={self._steps}",
            "logging_period=1",
        ]
        self.tokens = self._tokens_of_steps()

    def command(self, folder: Path) -> tuple[list[str], dict[str, str]]:
        changes = [*self._changes, f'output="{folder}/run"']
        flags = [piece for change in changes for piece in ("-s", change)]
        command = [*RUNNER, "train", str(self._task.recipe.path), "-v", self._variable, *flags]
        # An empty cache makes each run split the text into subwords again, as Eole does.
        return command, {"RUNNER_CACHE": str(folder / "cache")}

    def parse(self, line: str, folder: Path) -> Event | None:
        if step := re.match(r"step (\d+)  epoch ", line):
            return Step(int(step[1]), self.tokens[int(step[1]) - 1])
        if score := re.match(r"step \d+  validation on .*BLEU\S* (\S+)", line):
            return Score(float(score[1]))
        if size := re.match(r"([\d,]+) parameters", line):
            return Size(int(size[1].replace(",", "")))
        return None

    def _tokens_of_steps(self) -> list[int]:
        changes = [*self._changes, f'output="{self._task.folder}/unused"']
        path, variables = self._task.recipe.path, [self._variable]
        plan = Experiment(path, config_changes=changes, variables=variables)._plan()
        feed, lengths = plan.new_feeds()[plan.leading], self._task.lengths
        longest = self._task.recipe["decoder.max_output_len"]
        return [
            sum(min(lengths[index][1] + 1, longest) for index in feed.next().indices)
            for _ in range(self._steps)
        ]
