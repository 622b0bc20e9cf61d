"""Hooks that send a run's settings, scores and final files to MLflow or Weights & Biases."""

import json
import math
import os
import re
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from filelock import FileLock

from runner import secrets
from runner.errors import require
from runner.hooks._hook import Hook, Record, Run
from runner.storage import write_text

_FORMAT_VERSION = 1
# A tracker that has failed is left alone for this long, so that waiting for it costs little.
_PAUSE_SECONDS = 300


class _Tracker(Hook):
    """Keeps one tracked run for a run folder, however often that is resumed.

    The folder notes the tracked run's id and how far each curve has been sent. A resume takes the
    steps after its checkpoint again, and those are not sent twice. What could not be sent is
    tried again later, and at the end.
    """

    _package: str

    def __init__(self) -> None:
        if find_spec(self._package) is None:
            require(self._package, self._package)  # Importing it would add seconds to a check.
        self._noted: dict[str, Any] = {}
        self._is_open, self._paused_until = False, 0.0

    def on_start(self, run: Run) -> None:
        self._path = run.folder / "assets" / f"{self._package}.json"
        self._noted = {"format": _FORMAT_VERSION, "id": None, "sent": {}}
        self._waiting: list[Record] = []
        self._is_open, self._paused_until = False, 0.0
        self._trying(run, self._recall)
        self._trying(run, self._send_waiting)

    def on_log(self, run: Run, record: Record) -> None:
        self._waiting.append(record)
        if time.monotonic() >= self._paused_until:
            self._trying(run, self._send_waiting)

    def on_end(self, run: Run) -> None:
        self._trying(run, self._send_waiting)
        if self._is_open:
            self._trying(run, self._send_files)
            self._trying(run, lambda _: self._close("finished"))

    def on_failure(self, run: Run, error: BaseException) -> None:
        if self._is_open:
            state = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
            self._trying(run, lambda _: self._close(state))

    def _trying(self, run: Run, action: Callable[[Run], None]) -> None:
        if run.is_trial:
            return
        try:
            action(run)
        except Exception as error:  # Whatever a tracker does wrong, training must go on.
            cause = secrets.hide(str(error).strip().partition("\n")[0][:200])
            run.say(f"warning: {type(self).__name__} failed, and will be tried again: {cause}")
            self._paused_until = time.monotonic() + _PAUSE_SECONDS

    def _recall(self, run: Run) -> None:
        if self._path.is_file():
            self._noted |= json.loads(self._path.read_bytes())
        # The folder has every record, also those that an earlier start could not send.
        lines = (run.folder / "metrics.jsonl").read_text().splitlines()
        for values in map(json.loads, lines):
            labels = {key: values.pop(key, None) for key in _LABELS}
            self._waiting.append(Record(numbers=values, **labels))

    def _send_waiting(self, run: Run) -> None:
        if not self._is_open:
            self._noted["id"] = self._open(run, self._noted["id"])
            self._is_open = True
            self._note()
        while self._waiting:
            record, sent = self._waiting[0], self._noted["sent"]
            prefix = "/".join(filter(None, [record.kind, record.dataset]))
            numbers = {
                f"{prefix}/{name}": value
                for name, value in record.numbers.items()
                if value is not None and math.isfinite(value)
                if record.step > sent.get(f"{prefix}/{name}", -1)
            }
            if numbers:
                self._send(record.step, numbers)
                sent |= dict.fromkeys(numbers, record.step)
                self._note()
            del self._waiting[0]

    def _note(self) -> None:
        self._path.parent.mkdir(exist_ok=True)
        write_text(self._path, json.dumps(self._noted))

    def _open(self, run: Run, known_id: str | None) -> str:
        """Begin the tracked run, or go on with this one, and return its id."""
        raise NotImplementedError

    def _send(self, step: int, numbers: dict[str, float]) -> None:
        raise NotImplementedError

    def _send_files(self, run: Run) -> None:
        raise NotImplementedError

    def _close(self, state: str) -> None:
        raise NotImplementedError


_LABELS = "step", "epoch", "seconds", "kind", "dataset", "weights_of"


class MLflow(_Tracker):
    """Logs settings, scores and the final files to MLflow. A sweep's trials share a parent run.

    Args:
        experiment: The name of MLflow's experiment, which is made if it is new.
        tracking_uri: Where MLflow is, such as "sqlite:///mlflow.db". By default, MLflow decides.
        tags: For the tracked run.
    """

    _package = "mlflow"

    def __init__(
        self,
        experiment: str = "runner",
        tracking_uri: str | None = None,
        tags: dict[str, str] | None = None,
    ) -> None:
        super().__init__()
        self.experiment, self.tracking_uri, self.tags = experiment, tracking_uri, tags or {}

    def _open(self, run: Run, known_id: str | None) -> str:
        # By default MLflow waits for minutes for a server that is down, and reports its own use.
        for name, value in _MLFLOW_DEFAULTS.items():
            os.environ.setdefault(name, value)
        self._entities = import_module("mlflow.entities")
        # Trials that start together must not each make the store, the experiment or their parent.
        with FileLock((run.folder.parent if run.group else run.folder / "assets") / ".mlflow.lock"):
            self._client = client = import_module("mlflow").MlflowClient(self.tracking_uri)
            self._id = known_id or self._new_run(run)
        client.update_run(self._id, "RUNNING")
        # A parameter cannot change, as `epochs` may in a resume. The final INI has the last values.
        known = client.get_run(self._id).data.params
        settings = ((_mlflow_name(key), text[:6000]) for key, text in run.settings.items())
        new = [self._entities.Param(*each) for each in settings if each[0] not in known]
        client.log_batch(self._id, params=new)
        return self._id

    def _new_run(self, run: Run) -> str:
        client, tags = self._client, dict(self.tags)
        found = client.get_experiment_by_name(self.experiment)
        experiment = found.experiment_id if found else client.create_experiment(self.experiment)
        if run.group is not None:
            note = run.folder.parent / ".mlflow-parent"
            if not note.is_file():
                parent = client.create_run(experiment, run_name=run.group).info.run_id
                client.set_terminated(parent)
                write_text(note, parent)
            tags["mlflow.parentRunId"] = note.read_text()
        return client.create_run(experiment, tags=tags, run_name=run.name).info.run_id

    def _send(self, step: int, numbers: dict[str, float]) -> None:
        now, metric = int(time.time() * 1000), self._entities.Metric
        metrics = [metric(_mlflow_name(name), x, now, step) for name, x in numbers.items()]
        self._client.log_batch(self._id, metrics=metrics)

    def _send_files(self, run: Run) -> None:
        for path in run.final_files:
            self._client.log_artifact(self._id, str(path))

    def _close(self, state: str) -> None:
        self._client.set_terminated(self._id, "KILLED" if state == "stopped" else state.upper())


_MLFLOW_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


def _mlflow_name(name: str) -> str:
    return re.sub(r"[^\w\-. /]", "_", name)[:250]


class WandB(_Tracker):
    """Logs settings, scores and the final files to Weights & Biases. A sweep is a group.

    The key comes from `wandb login` or WANDB_API_KEY.

    Args:
        project: The project's name.
        entity: The user or team; by default, your own.
        offline: Only write files, for `wandb sync` to send later.
        tags: For the tracked run.
    """

    _package = "wandb"

    def __init__(
        self,
        project: str = "runner",
        entity: str | None = None,
        offline: bool = False,
        tags: list[str] | None = None,
    ) -> None:
        super().__init__()
        self.project, self.entity, self.offline, self.tags = project, entity, offline, tags

    def _open(self, run: Run, known_id: str | None) -> str:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        wandb = import_module("wandb")
        # The command line, the console and the repository may all hold secrets.
        private = {
            "console": "off",
            "disable_git": True,
            "save_code": False,
            "x_disable_meta": True,
        }
        settings = wandb.Settings(**private, silent=True, init_timeout=30, login_timeout=30)
        self._run = wandb.init(
            project=self.project,
            entity=self.entity,
            name=run.name,
            group=run.group,
            tags=self.tags,
            id=known_id,
            resume="allow" if known_id and not self.offline else None,
            mode="offline" if self.offline else None,
            dir=run.folder / "assets",
            config=dict(run.settings),
            reinit="create_new",
            settings=settings,
        )
        # W&B's own step takes one row, and a step may have a record of each kind.
        self._run.define_metric("*", step_metric="step")
        return self._run.id

    def _send(self, step: int, numbers: dict[str, float]) -> None:
        self._run.log({"step": step, **numbers})

    def _send_files(self, run: Run) -> None:
        for path in run.final_files:
            self._run.save(
                path.absolute(), base_path=path.absolute().parent, policy="now", glob=False
            )

    def _close(self, state: str) -> None:
        self._is_open = False
        self._run.finish(exit_code=int(state != "finished"))
