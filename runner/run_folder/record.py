"""Reads an experiment back from the record in its run folder."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from runner import vocabulary
from runner.config import ClassSymbol, ObjectRef
from runner.config.document import Document, Section
from runner.config.printing import format_value, withhold_secrets
from runner.config.reading import read
from runner.config.values import Index, leaves, map_leaves, references
from runner.errors import RunnerError
from runner.run_folder.layout import CODE, RESOLVED_INI, RunFolder
from runner.settings import TRAINING_KEYS
from runner.vocabulary import Vocabulary, load, load_earlier_labels

# Besides `outputs`, these keys name a file that a run writes.
_WRITTEN = re.compile(r"save_checkpoint|save_file|s_.+_out")


def is_writing_key(key: str) -> bool:
    return key.lower() == "outputs" or bool(_WRITTEN.fullmatch(key.lower()))


def written_paths(document: Document) -> list[str]:
    """Each path that the document tells a run to write, as it is spelled there."""
    return [
        leaf
        for values in document.plain().values()
        for key, value in values.items()
        for index, leaf in leaves(value)
        if _is_written_path(key, index, leaf)
    ]


def _is_written_path(key: str, index: Index, leaf: Any) -> bool:
    is_path = index[1:] == (1,) if key.lower() == "outputs" else is_writing_key(key)
    return is_path and isinstance(leaf, str)


def moved_values(
    document: Document, move: Callable[[str, str], str]
) -> Iterator[tuple[str, str, Any]]:
    """The section, key and new value of each entry with a path that a run writes.

    `move` gives the new path from the section's name and the old path.
    """
    for name, values in document.plain().items():
        for key, value in values.items():

            def change(index: Index, leaf: Any, name: str = name, key: str = key) -> Any:
                return move(name, leaf) if _is_written_path(key, index, leaf) else leaf

            bare = document.sections[name].entries[key].bare
            if bare and value is not None and _WRITTEN.fullmatch(key.lower()):
                value = bare.text  # `encoder.ckpt` has the form of a dotted name.
            if (new := map_leaves(value, change)) != value:
                yield name, key, new


def rehomed(path: str, old: object, new: object) -> str | None:
    """Where a path in the folder `old` is in `new`, or None if it is not in `old`."""
    whole, home = (Path(os.path.abspath(str(each))) for each in (path, old))  # noqa: PTH100
    return str(str(new) / whole.relative_to(home)) if whole.is_relative_to(home) else None


def follow(document: Document, old: object, new: object) -> None:
    """Redirect what would be written in the folder `old` to `new`, unless an override names it."""
    if str(old) != str(new):
        for name, key, value in list(
            moved_values(document, lambda _, x: rehomed(x, old, new) or x)
        ):
            if (entry := document.sections[name].entry(key)) and not entry.from_override:
                entry.value = value


def earlier_labels(document: Document, folder: RunFolder) -> dict[str, Vocabulary]:
    """The saved vocabularies, by section, that a run of format 1 must go on with.

    Built again from its data, they would now come out differently.
    """
    of_classifiers = {
        entry.value.name
        for section in document.sections.values()
        if _class_name(section) == "Classifier" and (entry := section.entry("vocabulary"))
        if isinstance(entry.value, ObjectRef)
    }
    found = {}
    for name, path in folder.manifest["vocabularies"].items():
        section = document.sections.get(name)
        if section is None or any(entry.from_override for entry in section.entries.values()):
            continue
        closed = _class_name(section) == "labels"
        if closed or name in of_classifiers:
            found[name] = load_earlier_labels(str(folder / path), closed)
        if found.get(name) is None and _may_have_lost_a_word(section):
            found[name] = load(str(folder / path))
    return {name: labels for name, labels in found.items() if labels is not None}


def _may_have_lost_a_word(section: Section) -> bool:
    """Runs of format 1 took the first line of a plain word list for a header, without asking."""
    counts = section.entry("contains_frequencies")
    is_plain_list = _class_name(section) == "from_wordlist" and counts and not counts.value
    return bool(is_plain_list) and section.entry("contains_header") is None


def _class_name(section: Section) -> str:
    entry = section.entry("class")
    return str(getattr(entry and entry.value, "name", "")).rpartition(".")[2]


def writable_sections(document: Document) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """The values that an INI file can hold, and the `section.key` of each that it cannot.

    Secrets are replaced by variables.
    """
    sections, others = withhold_secrets(document).sections, []
    for name, values in sections.items():
        for key, value in list(values.items()):
            if _is_writable(value):
                continue
            del values[key]
            others.append(f"{name}.{key}")
            # One evaluator that is a Python object need not take the others with it.
            is_evaluation = (name, key.lower()) == ("main", "evaluation") and isinstance(
                value, list
            )
            if is_evaluation and (kept := list(filter(_is_writable, value))):
                values[key] = kept
    return sections, others


def _is_writable(value: Any) -> bool:
    try:
        format_value(value)
    except ValueError:
        return False
    return True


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


def leave_out_lost_evaluators(document: Document, folder: RunFolder) -> None:
    """Do without the evaluators that only the training's own process had, as in a notebook."""
    entry = _own_entry(document, "main", "evaluation")
    if entry is None or not isinstance(entry.value, list):
        return
    lacking = {name.partition(".")[0] for name in folder.manifest["python_values"]} - {"main"}
    sections = document.plain()

    def is_lost(value: Any, seen: frozenset[str] = frozenset()) -> bool:
        for _, leaf in leaves(value):
            if isinstance(leaf, ClassSymbol) and leaf.name.startswith("__main__."):
                if not hasattr(sys.modules["__main__"], leaf.name.split(".")[1]):
                    return True
            elif isinstance(leaf, ObjectRef) and leaf.name not in seen:
                own = document.sections.get(leaf.name)
                is_mended = own is not None and any(x.from_override for x in own.entries.values())
                values = list(sections.get(leaf.name, {}).values())
                if (leaf.name in lacking and not is_mended) or is_lost(values, seen | {leaf.name}):
                    return True
        return False

    entry.value = [each for each in entry.value if not is_lost(each)]


def require_python_values(document: Document, folder: RunFolder) -> None:
    """Refuse to run without values that were Python objects, which the folder cannot hold."""
    needed = sections_for_running(document)
    absent = [
        name
        for name in folder.manifest["python_values"]
        for section, _, key in [name.partition(".")]
        if section in needed and section not in folder.manifest["vocabularies"]
        if not (section == "main" and key in (*TRAINING_KEYS, "evaluation"))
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
    """The entry as the run recorded it, or None if it is absent or overridden."""
    entry = document.sections[section].entry(key) if section in document.sections else None
    return None if entry is None or entry.from_override else entry


def _replaced(value: Any, index: list[int], item: str) -> Any:
    if not index:
        return item
    items = list(value)
    items[index[0]] = _replaced(items[index[0]], index[1:], item)
    return type(value)(items)
