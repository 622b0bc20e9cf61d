"""The training loop: steps, logs, validations and checkpoints, and then the test sets."""

import copy
import math
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

from runner._hardware import reseed
from runner._run_folder import AVERAGE, CHECKPOINTS, FINAL, RunFolder, weights_file
from runner._workers import Workers
from runner.dataset import Dataset
from runner.errors import RunnerError
from runner.experiment._checkpoints import Checkpoints
from runner.experiment._console import Console, format_metrics
from runner.experiment._inference import Outputs, metrics_of, output_series
from runner.experiment._kept_outputs import keep_outputs
from runner.experiment._meter import Meter
from runner.experiment._metrics import MetricsLog
from runner.experiment._outputs import OutputFiles
from runner.experiment._period import Timer
from runner.experiment._plan import Plan
from runner.experiment._preview import preview
from runner.experiment._signals import Interrupted, StopRequest, stop_requests
from runner.experiment._state import TrainingState
from runner.experiment._weights import Weights

Scores = dict[str, dict[str, float]]


class Loop:
    """Every worker runs it, and only the leader writes."""

    def __init__(self, plan: Plan, folder: RunFolder, workers: Workers, console: Console) -> None:
        self._plan, self._model = plan, plan.model
        self._folder, self._workers, self._console = folder, workers, console
        self._checkpoints = Checkpoints(folder / CHECKPOINTS)
        self._files = OutputFiles(plan.model)
        self._state = TrainingState(plan, workers)
        self._metrics: MetricsLog | None = None
        self._saved_at: int | None = None
        self._metrics_offset = 0
        self._validation = Timer(plan.model.main.validation_period)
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
        with self._model.blaming(None, "resuming"):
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
        state, main, workers = self._state, self._model.main, self._workers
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
                state.validation_is_due = validates and bool(self._model.validation_sets)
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
            if self._model.validation_sets and state.validated_at != state.step:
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
        state, model, folder = self._state, self._model, self._folder
        if not model.validation_sets:
            self._write_parts()
        if model.main.average_checkpoints and self._workers.leads:
            Weights.mean([folder / name for name in state.best.names]).write(folder / AVERAGE)
        chosen = self._workers.by_leader(folder.default_weights)
        with model.blaming(None, "loading the best weights"):
            Weights.read(chosen).load_into(model.graph)
        if model.main.average_checkpoints:
            self._console.say(f"Averaged the {len(state.best.names)} best checkpoints.")
            dataset = model.validation_sets[-1]
            self._keep("validation", dataset, self._evaluate(dataset, "average")[1])
        elif state.best.since_best and not state.best.has_moved:
            self._console.say(f"{model.main_metric} never moved, so the last weights are kept.")
        elif best := state.best.best:
            self._console.say(f"The best {model.main_metric} was {best[0]:.4g}, at step {best[1]}.")
        scores = {}
        for dataset in dict.fromkeys(model.test_sets):
            scores[dataset.name], outputs = self._evaluate(dataset, "test")
            self._keep("test", dataset, outputs)
            for path in self._files.write(dataset, outputs) if self._workers.leads else ():
                self._console.say(f"Wrote {path}.")
        if self._metrics is not None:
            for sequence in model.main.visualize_embeddings or ():
                self._metrics.add_embeddings(sequence)
            self._metrics.sync()
            finished = {"step": state.step, "limits": self._limits(), "tests": scores}
            folder.write_manifest({**folder.manifest, "finished": finished})
        return scores

    def _limits(self) -> list[int | None]:
        main = self._model.main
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
        state, model = self._state, self._model
        state.require_finite_weights()
        # Running statistics have drifted apart since the last forward pass.
        self._workers.copy_from_leader(list(model.graph.buffers()))
        offset = self._metrics.sync() if self._metrics else 0
        try:
            # The last one chooses checkpoints, so it stays last even if it is listed twice.
            for dataset in reversed(dict.fromkeys(reversed(model.validation_sets))):
                metrics, outputs = self._evaluate(dataset, "validation")
        except RunnerError:
            self._save(offset)  # The weights are not at fault, and the cause may be mended.
            raise
        score = self._workers.gather(metrics[model.main_metric or ""])[0]
        state.validated_at, state.validation_is_due = state.step, False
        self._validation.restart()
        for updater in state.updaters.values():
            updater.validated(score)
        name = state.best.offer(score, state.step)
        if name is not None and self._workers.leads:
            state.best.write(self._folder, name, Weights.of(model.graph))
        if name == state.best.names[0]:
            self._write_parts()
            self._keep("validation", dataset, outputs)
        self._save()
        with model.blaming(dataset, "showing examples", passing=OSError):
            for line in preview(model.main, dataset, outputs):
                self._console.say(line)
        if state.best.since_best == 0:
            self._console.say(f"This is the best {model.main_metric} so far.")

    def _rescore(self) -> None:
        """Score the kept weights again, since the resume may have changed what a score means."""
        state, model, folder = self._state, self._model, self._folder
        kept = state.best.kept if model.validation_sets else {}
        current = copy.deepcopy(Weights.of(model.graph))
        scores = [self._score_kept(name, step)[0] for name, (_, step) in kept.items()]
        has_changed = scores != [score for score, _ in kept.values()]
        if has_changed:
            state.best.rescore(scores)
            score, step = state.best.kept[state.best.names[0]]
            for updater in state.updaters.values():
                updater.restart_plateau(score)
            if (outputs := self._score_kept(state.best.names[0], step)[1]) is not None:
                self._write_parts()
                self._keep("validation", model.validation_sets[-1], outputs)
        current.load_into(model.graph)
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
        model = self._model
        if not weights_file(self._folder / name).is_file():
            return math.nan, None
        with model.blaming(None, "loading the best weights"):
            Weights.read(self._folder / name).load_into(model.graph)
        metrics, outputs = self._evaluate(model.validation_sets[-1], "rescoring", step)
        return self._workers.gather(metrics[model.main_metric or ""])[0], outputs

    def _evaluate(
        self, dataset: Dataset, kind: str, weights_of: int | None = None
    ) -> tuple[dict[str, float], Outputs]:
        """`weights_of` is the step of earlier weights that are validated again."""
        model = self._model
        purpose = kind if weights_of is None else "validation"
        reseed(model.seed, purpose, self._workers.rank, device=model.hardware.device)
        results = self._plan.inferences[dataset].run(self._workers)
        outputs = output_series(model, dataset, results)
        metrics = metrics_of(model, dataset, results, outputs)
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
            with self._model.blaming(dataset, "keeping the outputs", passing=OSError):
                keep_outputs(self._folder, self._model, kind, dataset, outputs)

    def _write_parts(self) -> None:
        graph = self._model.graph
        for part in graph.parts if self._workers.leads else ():
            if part.save_checkpoint is not None:
                path = weights_file(part.save_checkpoint)
                with self._files.keeping_receipts(str(path)):
                    Weights.of(graph, graph.family(part)).write(path)

    def _write_final(self) -> None:
        if self._workers.leads:
            Weights.of(self._model.graph).write(self._folder / FINAL)
