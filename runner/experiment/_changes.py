"""How an experiment differs from the run that it is to resume."""

from collections.abc import Iterator, Mapping
from typing import Any

from runner._run_folder import RunFolder
from runner.config._items import leaves
from runner.config.printing import format_value
from runner.config.values import WithSecrets
from runner.errors import Problem, Setting
from runner.experiment._plan import Plan
from runner.experiment._record import (
    adapt_document,
    data_hashes,
    file_hashes,
    listed_hashes,
    read_recorded,
    writable_sections,
)
from runner.experiment._written_paths import follow

# Keys of [main] that may differ: they say where the run is and when it ends.
_FREE_KEYS = {"epochs", "max_steps", "output", "overwrite_output_dir"}
_HINT = "undo the change, go on regardless with --allow-changes, or start again with --overwrite"


def changes_since_start(folder: RunFolder, plan: Plan) -> Iterator[Problem]:
    yield from _changed_settings(folder, plan)
    datasets = {dataset.name: dataset for dataset in [*plan.corpora, *plan.inferences]}
    # Format 1 has no hashes of listed files. Of a map-style dataset it hashed one random fetch,
    # which cannot be made again.
    listed = folder.manifest.get("listed", {})
    corpora = [*plan.corpora.values(), *(each.corpus for each in plan.inferences.values())]
    unknown = {each.dataset.name for each in corpora if each.fetches_anew} - listed.keys()
    for name, hashes in listed_hashes(plan).items() if listed else ():
        for series, found in hashes.items():
            if listed.get(name, {}).get(series, found) != found:
                lists = ", ".join(datasets[name].files(series))
                message = f"a file that {lists} names has changed (series '{series}' of '{name}')"
                yield Problem(message, Setting(datasets[name], "data"), _HINT)
    for name, hashes in data_hashes(plan).items():
        for series, found in hashes.items() if name not in unknown else ():
            if folder.manifest["data"].get(name, {}).get(series, found) != found:
                files = ", ".join(datasets[name].files(series)) or "not from files"
                message = f"series '{series}' of '{name}' has changed ({files})"
                yield Problem(message, Setting(datasets[name], "data"), _HINT)
    for name, found in file_hashes(plan.model).items():
        if folder.manifest["hashes"].get(name, found) != found:
            what = name if name in plan.model.builder.user_files() else f"the file of {name}"
            yield Problem(f"{what} has changed", hint=_HINT)


def _changed_settings(folder: RunFolder, plan: Plan) -> Iterator[Problem]:
    builder = plan.model.builder
    recorded = read_recorded(folder)
    if builder.document.path == recorded.path:
        adapt_document(recorded, folder)
    before, now = writable_sections(recorded)[0], writable_sections(builder.document)[0]
    # A file in the run's folder may have moved with it.
    follow(recorded, recorded.output, builder.document.output)
    followed = writable_sections(recorded)[0]
    secrets_are_named = bool(folder.manifest["secrets"])
    for name in {**before, **now}:
        if name != "main" and name not in builder.objects:
            continue  # Nothing uses it, or the change is in what did.
        old, moved, new = (
            {key.lower(): format_value(value) for key, value in each.get(name, {}).items()}
            for each in (before, followed, now)
        )
        for key in {**old, **new}:
            is_free = name == "main" and key in _FREE_KEYS
            # Format 1 stored the secret where its variable now stands.
            is_free |= key in old and _uses_secret(now.get(name, {}), key) and not secrets_are_named
            if new.get(key) not in (old.get(key), moved.get(key)) and not is_free:
                change = f"was {old.get(key, 'not set')} and is now {new.get(key, 'not set')}"
                setting = Setting(builder.objects.get(name), key)
                yield Problem(f"{name}.{key} {change}", setting, _HINT)


def _uses_secret(values: Mapping[str, Any], key: str) -> bool:
    value = next((value for name, value in values.items() if name.lower() == key), None)
    return any(isinstance(leaf, WithSecrets) for _, leaf in leaves(value))
