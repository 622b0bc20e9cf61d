"""The training loop: steps, logs, validations and checkpoints, and then the test sets."""

import copy
import math
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from runner.console import Console, format_metrics
from runner.dataset import Dataset
from runner.errors import RunnerError
from runner.hardware import reseed
from runner.run_folder.layout import AVERAGE, CHECKPOINTS, FINAL, RunFolder, weights_file
from runner.run_folder.weights import Weights
from runner.running.dataset_run import Outputs, metrics_of, output_series
from runner.running.outputs import OutputFiles
from runner.settings import Timer
from runner.training.checkpoint import Checkpoints
from runner.training.hooks import MetricsLog, keep_outputs, preview
from runner.training.plan import TrainingPlan
from runner.training.step import Meter, TrainingState
from runner.workers import Workers

# Schedulers warn of a time limit with either of the user's signals. submitit asks for the second.
_NAMES = "SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]

Scores = dict[str, dict[str, float]]


class Interrupted(KeyboardInterrupt):
    """Training was told to stop, and has saved a checkpoint to resume from."""


@dataclass
class StopRequest:
    signal: int | None = None

    def __str__(self) -> str:
        if self.signal == signal.SIGINT:
            return "Training interrupted by user."
        cause = "another worker" if self.signal is None else signal.Signals(self.signal).name
        return f"Training stopped by {cause}."


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Note the first signal. A second Ctrl-C interrupts at once."""
    request = StopRequest()

    def note(number: int, frame: FrameType | None) -> None:
        # Under torchrun one Ctrl-C arrives twice: from the terminal, and from the launcher.
        if number == request.signal == signal.SIGINT and "TORCHELASTIC_RUN_ID" not in os.environ:
            raise KeyboardInterrupt
        request.signal = number

    handled = _SIGNALS if threading.current_thread() is threading.main_thread() else []
    earlier = {number: signal.signal(number, note) for number in handled}
    try:
        yield request
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


class Loop:
    """Every worker runs it, and only the leader writes."""

    def __init__(
        self, plan: TrainingPlan, folder: RunFolder, workers: Workers, console: Console
    ) -> None:
        self._plan, self._assembly = plan, plan.assembly
        self._folder, self._workers, self._console = folder, workers, console
        self._checkpoints = Checkpoints(folder / CHECKPOINTS)
        self._files = OutputFiles(plan.assembly)
        self._state = TrainingState(plan, workers)
        self._metrics: MetricsLog | None = None
        self._saved_at: int | None = None
        self._metrics_offset = 0
        self._validation = Timer(plan.assembly.main.validation_period)
        self._started = time.monotonic()

    @property
    def step(self) -> int:
        return self._state.step

    def restore(self, has_other_validation: bool = False) -> Scores | None:
        """Load the last checkpoint. If the run is already finished, return its scores.

        Other validation data reopens a finished run, since the old data chose its best weights
        and may have ended it.
        """
        state, say = self._state, self._console.say
        finished = self._workers.by_leader(lambda: self._folder.manifest.get("finished"))
        if has_other_validation:
            finished = None
        if finished and finished["limits"] == self._limits():
            say(f"Nothing to resume: the run finished at step {finished['step']}.")
            return finished["tests"]
        saved = self._checkpoints.latest(lambda text: say(f"warning: {text}"))
        with self._assembly.blaming(None, "resuming"):
            state.load_state_dict(saved["state"], say)
        self._started -= saved["seconds"]
        self._metrics_offset = saved["metrics_offset"]
        # Or jobs that are shorter than the period would never validate.
        self._validation.restart(saved["seconds_since_validation"])
        if finished and finished["step"] == state.step and (reason := state.reason_to_end()):
            say(f"Nothing to resume: the run finished at step {state.step} ({reason}).")
            return finished["tests"]
        say(f"Resuming from step {state.step}.")
        return None

    def run(self) -> Scores:
        """Train to the end, and return the scores of the test sets."""
        state, folder = self._state, self._folder
        with ExitStack() as stack:
            if self._workers.leads:
                log = MetricsLog(folder, self._metrics_offset, state.step)
                self._metrics = stack.enter_context(closing(log))
                # An average of the slots as they were would hide a later, better checkpoint.
                weights_file(folder / AVERAGE).unlink(missing_ok=True)
            if self._workers.by_leader(lambda: folder.manifest.get("rescore")):
                self._rescore()
            with self._console.progress(state.step, self._plan.planned_steps):
                self._train()
            return self._finish()

    def _train(self) -> None:
        state, main, workers = self._state, self._assembly.main, self._workers
        logging, saving = Timer(main.logging_period), Timer(main.checkpoint_period)
        timers = logging, self._validation, saving
        with stop_requests() as request:
            if state.validation_is_due:
                self._validate()
            while not (reason := state.reason_to_end()):
                state.take_step()
                due = [workers.leads and timer.is_due(state.step) for timer in timers]
                logs, validates, saves, stops = workers.any(*due, request.signal is not None)
                if self._console.has_bar and (reading := state.meter.read()):
                    self._console.advance(state.step, self._status(reading))
                if logs:
                    self._log()
                    logging.restart()
                state.validation_is_due = validates and bool(self._assembly.validation_sets)
                if stops:  # A scheduler's grace may be too short for a validation.
                    self._stop(request)
                if state.validation_is_due:
                    self._validate()
                    saving.restart()
                elif saves:
                    self._save()
                    saving.restart()
            state.catch_up()
            state.require_an_update()
            self._console.say(f"Training ended at step {state.step} ({reason}).")
            if self._assembly.validation_sets and state.validated_at != state.step:
                self._validate()
            if workers.any(request.signal is not None)[0]:
                self._stop(request)
            if self._saved_at != state.step:
                self._save()
            self._write_final()

    def _stop(self, request: StopRequest) -> None:
        self._save()
        self._write_final()
        self._console.say(f"Saved step {self._state.step}; --resume goes on from there.")
        raise Interrupted(str(request))

    def _finish(self) -> Scores:
        state, assembly, folder = self._state, self._assembly, self._folder
        if not assembly.validation_sets:
            self._write_parts()
        if assembly.main.average_checkpoints and self._workers.leads:
            Weights.mean([folder / name for name in state.best.names]).write(folder / AVERAGE)
        chosen = self._workers.by_leader(folder.default_weights)
        with assembly.blaming(None, "loading the best weights"):
            Weights.read(chosen).load_into(assembly.graph)
        if assembly.main.average_checkpoints:
            self._console.say(f"Averaged the {len(state.best.names)} best checkpoints.")
            dataset = assembly.validation_sets[-1]
            self._keep("validation", dataset, self._evaluate(dataset, "average")[1])
        elif state.best.since_best and not state.best.has_moved:
            self._console.say(f"{assembly.main_metric} never moved, so the last weights are kept.")
        elif best := state.best.best:
            self._console.say(
                f"The best {assembly.main_metric} was {best[0]:.4g}, at step {best[1]}."
            )
        scores = {}
        for dataset in dict.fromkeys(assembly.test_sets):
            scores[dataset.name], outputs = self._evaluate(dataset, "test")
            self._keep("test", dataset, outputs)
            for path in self._files.write(dataset, outputs) if self._workers.leads else ():
                self._console.say(f"Wrote {path}.")
        if self._metrics is not None:
            for sequence in assembly.main.visualize_embeddings or ():
                self._metrics.add_embeddings(sequence)
            self._metrics.sync()
            finished = {"step": state.step, "limits": self._limits(), "tests": scores}
            folder.write_manifest({**folder.manifest, "finished": finished})
        return scores

    def _limits(self) -> list[int | None]:
        main = self._assembly.main
        return [main.epochs, main.max_steps, main.patience]

    def _status(self, reading: Mapping[str, float]) -> str:
        speed = f"{reading['tokens_per_second']:,.0f} tokens/s"
        return f"epoch {self._state.epoch}  loss {reading['loss']:.3f}  {speed}"

    def _log(self) -> None:
        state = self._state
        state.catch_up()
        if not (reading := state.meter.read()):
            return  # No update has come since the last line.
        state.meter = Meter()
        self._console.say(f"step {state.step}  {self._status(reading)}", routine=True)
        rate = next(iter(state.updaters.values())).learning_rate
        self._record({"kind": "train"}, reading | ({} if rate is None else {"learning_rate": rate}))

    def _validate(self) -> None:
        """Validate, and save, so that the best weights are never ahead of a checkpoint."""
        state, assembly = self._state, self._assembly
        state.require_finite_weights()
        # Running statistics have drifted apart since the last forward pass.
        self._workers.copy_from_leader(list(assembly.graph.buffers()))
        offset = self._metrics.sync() if self._metrics else 0
        try:
            # The last one chooses checkpoints, so it stays last even if it is listed twice.
            for dataset in reversed(dict.fromkeys(reversed(assembly.validation_sets))):
                metrics, outputs = self._evaluate(dataset, "validation")
        except RunnerError:
            self._save(offset)  # The weights are not at fault, and the cause may be mended.
            raise
        score = self._workers.gather(metrics[assembly.main_metric or ""])[0]
        state.validated_at, state.validation_is_due = state.step, False
        self._validation.restart()
        for updater in state.updaters.values():
            updater.validated(score)
        name = state.best.offer(score, state.step)
        if name is not None and self._workers.leads:
            state.best.write(self._folder, name, Weights.of(assembly.graph))
        if name == state.best.names[0]:
            self._write_parts()
            self._keep("validation", dataset, outputs)
        self._save()
        with assembly.blaming(dataset, "showing examples", passing=OSError):
            for line in preview(assembly.main, dataset, outputs):
                self._console.say(line)
        if state.best.since_best == 0:
            self._console.say(f"This is the best {assembly.main_metric} so far.")

    def _rescore(self) -> None:
        """Score the kept weights again, since the resume may have changed what a score means."""
        state, assembly, folder = self._state, self._assembly, self._folder
        kept = state.best.kept if assembly.validation_sets else {}
        current = copy.deepcopy(Weights.of(assembly.graph))
        scores = [self._score_kept(name, step)[0] for name, (_, step) in kept.items()]
        has_changed = scores != [score for score, _ in kept.values()]
        if has_changed:
            state.best.rescore(scores)
            score, step = state.best.kept[state.best.names[0]]
            for updater in state.updaters.values():
                updater.restart_plateau(score)
            if (outputs := self._score_kept(state.best.names[0], step)[1]) is not None:
                self._write_parts()
                self._keep("validation", assembly.validation_sets[-1], outputs)
        current.load_into(assembly.graph)
        if self._workers.leads:
            manifest = {key: value for key, value in folder.manifest.items() if key != "rescore"}
            if has_changed:
                state.best.point_at_best(folder)
                manifest["scores"] = manifest["scores"] | {"since": state.step}
                folder.write_manifest(manifest | {"rescore": True})  # Until the state is saved.
        self._save()
        if self._workers.leads:
            folder.write_manifest(manifest)

    def _score_kept(self, name: str, step: int) -> tuple[float, Outputs | None]:
        """Load the weights that were kept at `step`, and give their score and outputs."""
        assembly = self._assembly
        if not weights_file(self._folder / name).is_file():
            return math.nan, None
        with assembly.blaming(None, "loading the best weights"):
            Weights.read(self._folder / name).load_into(assembly.graph)
        metrics, outputs = self._evaluate(assembly.validation_sets[-1], "rescoring", step)
        return self._workers.gather(metrics[assembly.main_metric or ""])[0], outputs

    def _evaluate(
        self, dataset: Dataset, kind: str, weights_of: int | None = None
    ) -> tuple[dict[str, float], Outputs]:
        """`weights_of` is the step of earlier weights that are validated again."""
        assembly = self._assembly
        purpose = kind if weights_of is None else "validation"
        reseed(assembly.seed, purpose, self._workers.rank, device=assembly.hardware.device)
        results = self._plan.dataset_runs[dataset].run(self._workers)
        outputs = output_series(assembly, dataset, results)
        metrics = metrics_of(assembly, dataset, results, outputs)
        step = self._state.step if weights_of is None else weights_of
        heading = f"step {step}  {kind} on {dataset.name}"
        self._console.say(f"{heading}:  {format_metrics(metrics) or 'nothing to score'}")
        labels = {} if weights_of is None else {"weights_of": weights_of}
        self._record({"kind": kind, "dataset": dataset.name, **labels}, metrics)
        return metrics, outputs

    def _record(self, labels: dict[str, Any], metrics: Mapping[str, float]) -> None:
        if self._metrics is not None:
            seconds = round(time.monotonic() - self._started, 3)
            labels = {"epoch": self._state.epoch, "seconds": seconds, **labels}
            self._metrics.write(self._state.step, labels, metrics)

    def _save(self, metrics_offset: int | None = None) -> None:
        self._state.require_finite_weights()
        self._saved_at = self._state.step
        if self._metrics is not None:
            end = self._metrics.sync()
            contents = {
                "state": self._state.state_dict(),
                "metrics_offset": end if metrics_offset is None else metrics_offset,
                "seconds": time.monotonic() - self._started,
                "seconds_since_validation": self._validation.elapsed,
            }
            self._checkpoints.save(self._state.step, contents)

    def _keep(self, kind: str, dataset: Dataset, outputs: Outputs) -> None:
        if self._workers.leads:
            with self._assembly.blaming(dataset, "keeping the outputs", passing=OSError):
                keep_outputs(self._folder, self._assembly, kind, dataset, outputs)

    def _write_parts(self) -> None:
        graph = self._assembly.graph
        for part in graph.parts if self._workers.leads else ():
            if part.save_checkpoint is not None:
                path = weights_file(part.save_checkpoint)
                with self._files.keeping_receipts(str(path)):
                    Weights.of(graph, graph.family(part)).write(path)

    def _write_final(self) -> None:
        if self._workers.leads:
            Weights.of(self._assembly.graph).write(self._folder / FINAL)
