"""Whether a run may start or go on in its folder, and readying the folder for it."""

from collections.abc import Iterator
from pathlib import Path

from runner.config.printing import format_value
from runner.config.reading import read
from runner.errors import Problem, Setting, SettingError
from runner.experiment._console import Console
from runner.experiment._folder import CHECKPOINTS, LOG, RESOLVED_INI, RunFolder
from runner.experiment._plan import Plan
from runner.experiment._record import adapt_document, data_hashes, record_run, writable_sections

# Keys of [main] that may differ in a resumed run: they say where it is and when it ends.
_FREE_KEYS = {"epochs", "max_steps", "output", "overwrite_output_dir"}


def has_checkpoint(folder: RunFolder) -> bool:
    return folder.holds_run and any((folder / CHECKPOINTS).glob("step-*.pt"))


def prepare_folder(
    folder: RunFolder, plan: Plan, console: Console, resume: bool, overwrite: bool, changes: bool
) -> None:
    """Call it under the folder's lock. `changes` lets a resumed run differ from its record."""
    if resume and has_checkpoint(folder):
        differences = list(_differences(folder, plan))
        if differences and not changes:
            raise SettingError.gather(differences)
        for difference in differences:
            console.say(f"Going on although {difference.message}.")
        finished = folder.manifest.get("finished")
        if differences or not finished or _ends_differently(folder, plan):
            record_run(folder, plan, folder.manifest)
        return
    # Without a log, training never began: `--init` made the folder, or a kill came first.
    began = (folder / LOG).exists() or not folder.holds_run
    if folder.in_the_way() and began and not (overwrite or resume):
        found = "a run" if folder.holds_run else f"'{folder.in_the_way()[0].name}', as a run would"
        raise SettingError(
            f"'{folder.path}' already holds {found}",
            "output",
            hint="continue it with --resume, or set it aside and start again with --overwrite",
        )
    inputs = [Path(path).resolve() for path in plan.model.input_files()]
    if home := folder.set_aside(inputs):
        console.say(f"Moved the earlier run to {home}.")
    record_run(folder, plan)


def _ends_differently(folder: RunFolder, plan: Plan) -> bool:
    before = read(folder / RESOLVED_INI).sections["main"]
    limits = {key: getattr(before.entry(key), "value", None) for key in ("epochs", "max_steps")}
    return any(getattr(plan.model.main, key) != value for key, value in limits.items())


def _differences(folder: RunFolder, plan: Plan) -> Iterator[Problem]:
    builder = plan.model.builder
    hint = "undo the change, go on regardless with --allow-changes, or start again with --overwrite"
    recorded = read(folder / RESOLVED_INI)
    if builder.document.path == recorded.path:
        adapt_document(recorded, folder)
    before, now = recorded.plain(), writable_sections(builder.document)[0]
    for name in {**before, **now}:
        old, new = (
            {key.lower(): format_value(value) for key, value in each.get(name, {}).items()}
            for each in (before, now)
        )
        for key in {**old, **new}:
            if old.get(key) != new.get(key) and not (name == "main" and key in _FREE_KEYS):
                change = f"was {old.get(key, 'not set')} and is now {new.get(key, 'not set')}"
                setting = Setting(builder.objects.get(name), key if name in now else None)
                yield Problem(f"{name}.{key} {change}", setting, hint)
    datasets = {dataset.name: dataset for dataset in [*plan.corpora, *plan.inferences]}
    for name, hashes in data_hashes(plan).items():
        for series, found in hashes.items():
            if folder.manifest["data"].get(name, {}).get(series, found) != found:
                files = ", ".join(datasets[name].files(series))
                message = f"series '{series}' of '{name}' has changed" + (
                    f" ({files})" * bool(files)
                )
                yield Problem(message, Setting(datasets[name], "data"), hint)
