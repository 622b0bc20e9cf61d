"""What makes a run folder stand alone: writing it, and reading a model's pieces back from it."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner import secrets, vocabulary
from runner._run_folder import ASSETS, CODE, ORIGINAL_INI, RESOLVED_INI, RunFolder
from runner._storage import atomic, digest, file_digest, write_text
from runner.config._items import references
from runner.config.document import Document
from runner.config.printing import format_document, format_value
from runner.config.reading import read
from runner.config.withholding import withhold_secrets
from runner.dataset import Dataset
from runner.errors import RunnerError
from runner.experiment._labels import earlier_labels
from runner.experiment._model import Model
from runner.experiment._plan import Plan
from runner.experiment._provenance import provenance
from runner.experiment._settings import TRAINING_KEYS
from runner.experiment._written_paths import follow
from runner.vocabulary import Vocabulary


@dataclass(frozen=True)
class Resumed:
    """The step from which a run goes on, and whether its INI, data or code has changed."""

    step: int
    has_changed: bool
    has_other_validation: bool


def writable_sections(document: Document) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """The values that an INI file can hold, and the `section.key` of each that it cannot.

    Secrets are replaced by variables.
    """
    sections, others = withhold_secrets(document).sections, []
    for name, values in sections.items():
        for key in list(values):
            try:
                format_value(values[key])
            except ValueError:
                del values[key]
                others.append(f"{name}.{key}")
    return sections, others


def data_hashes(plan: Plan) -> dict[str, dict[str, str]]:
    return {each.name: each.content_hash() for each in [*plan.corpora, *plan.inferences]}


def listed_hashes(plan: Plan) -> dict[str, dict[str, str]]:
    """For each series that is read from list files, a hash of the files that they name."""
    return {
        dataset.name: {
            series: digest(*map(file_digest, paths))
            for series in dataset.series
            if (paths := dataset.listed_files(series))
        }
        for dataset in dict.fromkeys([*plan.corpora, *plan.inferences])
    }


def has_other_validation(plan: Plan, folder: RunFolder) -> bool:
    """Whether the data that chooses the checkpoint differs from what the run last used."""
    earlier, name = folder.manifest, _scores(plan.model)["validation"]
    listed = listed_hashes(plan)
    return (
        earlier["scores"]["validation"] != name
        or earlier["data"].get(name) != data_hashes(plan).get(name)
        or earlier.get("listed", listed).get(name) != listed.get(name)
    )


def file_hashes(model: Model) -> dict[str, str]:
    """By a module's path, or by the key that names a file."""
    builder = model.builder
    files = {
        f"{name}.{key}{list(index) or ''}": path for name, key, index, path in builder.model_files()
    }
    modules = {name: str(path) for name, path in builder.user_files().items()}
    return {name: file_digest(path) for name, path in (files | modules).items()}


def record_run(folder: RunFolder, plan: Plan, resumed: Resumed | None = None) -> None:
    """Write everything but the results. The manifest comes last, and vouches for the rest."""
    earlier = folder.manifest if resumed else None
    model = plan.model
    builder, document = model.builder, model.builder.document
    sections, python_values = writable_sections(document)
    text = format_document(sections)
    withheld = withhold_secrets(document).secrets
    if earlier is None:  # First, since it marks what follows as a run's.
        write_text(folder / ORIGINAL_INI, secrets.hide(document.text or text, withheld.values()))
    starts = (earlier or {}).get("starts", [])
    defaults = {
        name: [key for key, entry in section.entries.items() if entry.inherited_default]
        for name, section in document.sections.items()
    }
    saved = _save_vocabularies(folder, builder.objects)
    files = [each for each in builder.model_files() if each[0] not in saved]
    copies = [
        {
            "section": section,
            "key": key,
            "index": index,
            "path": _copy(folder, path, f"{ASSETS}/files/{number}"),
        }
        for number, (section, key, index, path) in enumerate(files)
    ]
    for number, part in enumerate(model.graph.parts):
        path, section = f"{ASSETS}/parts/{number}", builder.section_of(part)
        if section is not None and (key := part.save_assets(folder / path)):
            copies.append({"section": section, "key": key, "index": (), "path": path})
    for relative, source in builder.user_files().items():
        _copy(folder, source, f"{CODE}/{Path(relative).parent}")
    write_text(folder / RESOLVED_INI, text)
    scores = _scores(model)
    rescore = _compare_scores(scores, earlier, resumed) if earlier and resumed else False
    folder.write_manifest(
        {
            "time": document.time,
            "seed": model.seed,
            "scores": scores,
            **({"rescore": True} if rescore else {}),
            "vocabularies": saved,
            "files": copies,
            "pipeline": _pipeline(model, [*reversed(model.validation_sets), *plan.corpora]),
            "python_values": python_values,
            "secrets": sorted(withheld),
            "ini_files": list(
                dict.fromkeys([*(earlier or {}).get("ini_files", []), *map(str, document.files)])
            ),
            "defaults": {name: keys for name, keys in defaults.items() if keys},
            "outputs": _outputs_inside(folder, model),
            "data": data_hashes(plan),
            "listed": listed_hashes(plan),
            "hashes": file_hashes(model),
            "starts": [*starts, provenance(model, folder, len(starts), withheld)],
        }
    )


def read_recorded(folder: RunFolder) -> Document:
    """The INI that a run was trained with. Its secrets may be missing."""
    return read(folder / RESOLVED_INI, withheld=folder.manifest["secrets"])


def adapt_document(document: Document, folder: RunFolder) -> None:
    """Point a run's own INI at the folder's copies, wherever the folder now is."""
    manifest = folder.manifest
    document.folders = [folder / CODE]
    document.time = manifest["time"]
    for section, keys in manifest["defaults"].items():
        for key in keys:
            if entry := _own_entry(document, section, key):
                entry.inherited_default = True
    for copy in manifest["files"]:
        if entry := _own_entry(document, copy["section"], copy["key"]):
            entry.value = _replaced(entry.value, copy["index"], str(folder / copy["path"]))
    entry = _own_entry(document, "main", "output")
    recorded = entry.value if entry else read_recorded(folder).output
    if entry:
        entry.value = str(folder.path)
    follow(document, recorded, document.output)


def saved_vocabularies(document: Document, folder: RunFolder) -> dict[str, Any]:
    """The run's vocabularies, for the sections that the user has not just overridden."""
    saved = {
        name: vocabulary.load(str(folder / path))
        for name, path in folder.manifest["vocabularies"].items()
        if name in document.sections
        if not any(entry.from_override for entry in document.sections[name].entries.values())
    }
    return saved | earlier_labels(document, folder)


def require_python_values(document: Document, folder: RunFolder) -> None:
    """Refuse to run without values that were Python objects, which the folder cannot hold."""
    needed = sections_for_running(document)
    absent = [
        name
        for name in folder.manifest["python_values"]
        for section, _, key in [name.partition(".")]
        if section in needed and section not in folder.manifest["vocabularies"]
        if not (section == "main" and key in TRAINING_KEYS)
        if not document.sections[section].entry(key)
    ]
    if absent:
        raise RunnerError(
            f"the run was given Python objects for {', '.join(absent)}, and cannot keep them",
            f"pass them again: Experiment.load(folder, config_changes={{'{absent[0]}': ...}})",
        )


def sections_for_running(document: Document) -> set[str]:
    """`[main]` and all that it refers to outside the keys of training."""
    sections = document.plain()
    main = sections.get("main", {})
    found, values = {"main"}, [value for key, value in main.items() if key not in TRAINING_KEYS]
    while values:
        for name in {each.name for _, each in references(values.pop())} & sections.keys() - found:
            found.add(name)
            values += sections[name].values()
    return found & sections.keys()


def _own_entry(document: Document, section: str, key: str) -> Any:
    entry = document.sections[section].entry(key) if section in document.sections else None
    return None if entry is None or entry.from_override else entry


def _replaced(value: Any, index: list[int], item: str) -> Any:
    if not index:
        return item
    items = list(value)
    items[index[0]] = _replaced(items[index[0]], index[1:], item)
    return type(value)(items)


def _save_vocabularies(folder: RunFolder, objects: dict[str, Any]) -> dict[str, str]:
    saved: dict[str, str] = {}
    for name, built in objects.items():
        # A class of the user's own would come back without its methods, so its section reruns.
        if isinstance(built, Vocabulary) and type(built).__module__.startswith("runner."):
            saved[name] = f"{ASSETS}/vocabularies/{len(saved)}.json"
            built.save(folder / saved[name])
            built.write_requested_files()
    return saved


def _copy(folder: RunFolder, source: str | Path, into: str) -> str:
    relative = (Path(into) / Path(source).name).as_posix()
    target = folder / relative
    target.parent.mkdir(parents=True, exist_ok=True)
    if not (target.exists() and target.samefile(source)):
        with atomic(target) as scratch:
            shutil.copyfile(source, scratch)
    return relative


def _scores(model: Model) -> dict[str, Any]:
    """What `metrics.jsonl` means, for readers that do not build the model."""
    return {
        "main": model.main_metric,
        "maximise": model.maximise,
        "validation": model.validation_sets[-1].name if model.validation_sets else None,
        "evaluations": [each.name for each in model.evaluations],
        "definitions": {
            each.name: getattr(each.evaluator, "definition", 1) for each in model.evaluations
        },
    }


def _compare_scores(scores: dict[str, Any], earlier: dict[str, Any], resumed: Resumed) -> bool:
    """Whether the kept weights must be scored again. Notes in `scores` which ones are void."""
    old = earlier["scores"]
    redefined = any(
        old.get("definitions", {}).get(name, 1) != number
        for name, number in scores["definitions"].items()
    )
    if redefined or resumed.has_other_validation:
        scores["since"] = resumed.step
    elif "since" in old:
        scores["since"] = old["since"]
    return redefined or resumed.has_changed or "rescore" in earlier


def _pipeline(model: Model, datasets: list[Dataset]) -> str | None:
    """The section whose readers and preprocessors new inputs go through, if it has any."""
    return model.builder.section_of(datasets[0]) if datasets[0].has_pipeline else None


def _outputs_inside(folder: RunFolder, model: Model) -> list[str]:
    paths = [output.path for dataset in model.test_sets for output in dataset.outputs]
    paths += [part.save_checkpoint for part in model.graph.parts if part.save_checkpoint]
    home = folder.path.resolve()
    resolved = (Path(path + suffix).resolve() for path in paths for suffix in _SUFFIXES)
    return [path.relative_to(home).as_posix() for path in resolved if path.is_relative_to(home)]


# What a writer may add to the name that it is given.
_SUFFIXES = ("", ".npy", ".npz", ".safetensors")
