"""Whether a run may start or go on in its folder, and readying the folder for it."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from runner.console import Console
from runner.errors import RunnerError, SettingError
from runner.run_folder.layout import LOG, ORIGINAL_INI, RunFolder
from runner.training.loop import Loop, Scores
from runner.training.plan import TrainingPlan
from runner.training.record import Resumed, changes_since_start, has_other_validation, record_run
from runner.workers import Workers


@dataclass(frozen=True)
class Start:
    """What to do about an earlier run. `allow_changes` lets a resumed one differ from it."""

    overwrite: bool = False
    resume: bool = False
    allow_changes: bool = False


class Admission(NamedTuple):
    """Whether a run resumes, and if it does, what differs from the run in the folder."""

    resumes: bool
    has_changed: bool = False
    has_other_validation: bool = False


def train(plan: TrainingPlan, start: Start, workers: Workers, console: Console) -> Scores:
    """Lock the run folder, start or resume the run, and give the scores of its test sets."""
    assembly, folder = plan.assembly, RunFolder(plan.assembly.main.output)
    with ExitStack() as stack:

        def open_folder() -> Admission:
            stack.enter_context(folder.locked())
            admission = admit(folder, plan, start, console)
            stack.enter_context(console.logging_to(folder / LOG))
            return admission

        try:
            resumes, has_changed, revalidates = workers.by_leader(open_folder)
            with assembly.active("training"):
                loop = Loop(plan, folder, workers, console)
                if resumes and (scores := loop.restore(revalidates)) is not None:
                    return scores
                # The record is rewritten only now, so that the old record stays if the
                # checkpoint does not fit.
                if resumes:
                    resumed = Resumed(loop.step, has_changed, revalidates)
                    workers.by_leader(lambda: record_run(folder, plan, resumed))
                return loop.run()
        except OSError as error:
            raise folder.write_failure(error) from error
        except (RunnerError, KeyboardInterrupt) as error:
            console.note(str(error))
            raise


def admit(folder: RunFolder, plan: TrainingPlan, start: Start, console: Console) -> Admission:
    """Refuse to train, record a new run, or find one to resume. The folder must be locked."""
    assembly = plan.assembly
    with assembly.blaming(None, "writing the run folder", passing=OSError):
        if start.resume and folder.is_resumable:
            changes = list(changes_since_start(folder, plan))
            if changes and not start.allow_changes:
                raise SettingError.gather(changes)
            for change in changes:
                console.say(f"Going on although {change.message}.")
            revalidates = bool(changes) and has_other_validation(plan, folder)
            return Admission(True, has_changed=bool(changes), has_other_validation=revalidates)
        # Without a log, training never began: `--init` made the folder, or a kill came first.
        began = (folder / LOG).exists() or not folder.holds_run
        restarts = start.resume and (folder.holds_run or (folder / ORIGINAL_INI).exists())
        may_replace = start.overwrite or restarts or assembly.main.overwrite_output_dir
        if (found := folder.in_the_way()) and began and not may_replace:
            what = "a run" if folder.holds_run else f"'{found[0].name}', as a run would"
            hint = "continue it with --resume, or set it aside and start again with --overwrite"
            raise SettingError(f"'{folder.path}' already holds {what}", "output", hint=hint)
        if home := folder.set_aside([Path(path).resolve() for path in assembly.input_files()]):
            console.say(f"Moved the earlier run to {home}.")
        record_run(folder, plan)
    return Admission(resumes=False)
