"""Makes an INI file describe the model that its run trained, whatever the file says today.

Weights fit many models: one with other heads, activations or preprocessing loads them without
complaint, and gives wrong outputs.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from runner import secrets
from runner.config import ClassSymbol
from runner.config.document import Document, Entry, Section
from runner.config.printing import format_value, withhold_secrets
from runner.config.values import leaves, references
from runner.errors import Diagnostic, Location
from runner.run_folder.layout import CODE, ORIGINAL_INI, RunFolder
from runner.run_folder.record import (
    adapt_document,
    read_recorded,
    sections_for_running,
    writable_sections,
)
from runner.storage import file_digest

# The section that gets the run's own readers and preprocessors. No INI file can have this name.
TRAINED_PIPELINE = "input, as trained"

# These say where the run is and which machine it is on.
_LOCAL_KEYS = {"output", "device", "threads"}
# These arguments of a part do not change what its weights mean, so an edit of them counts.
_EDITABLE_KEYS = {
    "data_id",
    "data_ids",
    "load_checkpoint",
    "max_input_len",
    "max_length",
    "max_output_len",
    "save_checkpoint",
}


def restore_trained_model(document: Document, folder: RunFolder, has_choices: bool) -> None:
    """Put the run's values into the document, with a warning for each edit that is set aside.

    The sections that training used are always restored. The others, such as runners and beams,
    are restored only while the INI is unedited, since editing them is how one decodes
    differently. An override always wins.

    Args:
        has_choices: Whether variables or variants were given, which count as an edit.
    """
    recorded = read_recorded(folder)
    before, now = _as_text(recorded), _as_text(document)
    adapt_document(recorded, folder)
    trained = _trained_sections(recorded, folder)
    is_edited = has_choices or _was_edited(document, folder)
    needed = sections_for_running(document)
    copied = {(each["section"], each["key"].lower()) for each in folder.manifest["files"]}
    _keep_pipeline(document, recorded, folder)
    for name, section in recorded.sections.items():
        own = document.sections.setdefault(name, section)
        if own is section or (is_edited and name not in trained):
            continue
        for key in {**before[name], **now[name]}:
            entry = own.entry(key)
            if _stays(name, key, entry, name in trained, is_edited, folder):
                continue
            old, new = before[name].get(key, "not set"), now[name].get(key, "not set")
            if old != new or (name, key) in copied:
                _replace(own, entry, section.entry(key))
            if old != new and is_edited and name in needed:
                message = f"{name}.{key} is {new} here, but the run was trained with {old}"
                hint = f"the run's value is used; to change it all the same, pass -s {name}.{key}"
                _warn(document, message, entry.locate() if entry else own.location, hint)
    document.missing_secrets |= recorded.missing_secrets
    _restore_code(document, recorded, trained, folder)


def _as_text(document: Document) -> dict[str, dict[str, str]]:
    return {
        name: {key.lower(): format_value(value) for key, value in values.items()}
        for name, values in writable_sections(document)[0].items()
    }


def _trained_sections(recorded: Document, folder: RunFolder) -> set[str]:
    """What the trainers and the preprocessing refer to. A saved vocabulary ends the search."""
    sections = recorded.plain()
    trainer = recorded.sections["main"].entry("trainer")
    waiting = [trainer and trainer.value, sections.get(folder.manifest["pipeline"])]
    found: set[str] = set()
    while waiting:
        for name in {each.name for _, each in references(waiting.pop())} & sections.keys() - found:
            if name not in folder.manifest["vocabularies"]:
                found.add(name)
                waiting.append(sections[name])
    return found


def _was_edited(document: Document, folder: RunFolder) -> bool:
    original = folder / ORIGINAL_INI
    text = secrets.hide(document.text, withhold_secrets(document).secrets.values())
    if not original.is_file() or original.read_bytes().decode() not in (text, document.text):
        return True
    # The run has no copy of the included files, so their age must tell.
    return any(path.stat().st_mtime > original.stat().st_mtime for path in document.files[1:])


def _keep_pipeline(document: Document, recorded: Document, folder: RunFolder) -> None:
    """The INI's own dataset stays too, since its files may have moved."""
    if (pipeline := recorded.sections.get(folder.manifest["pipeline"])) is not None:
        own = document.sections.get(pipeline.name, pipeline)
        overrides = {key: entry for key, entry in own.entries.items() if entry.from_override}
        document.sections[TRAINED_PIPELINE] = replace(
            pipeline, name=TRAINED_PIPELINE, entries=pipeline.entries | overrides
        )


def _stays(
    name: str, key: str, entry: Entry | None, is_trained: bool, is_edited: bool, folder: RunFolder
) -> bool:
    """Whether the INI's own value counts, or its lack of one."""
    if (name == "main" and key in _LOCAL_KEYS) or (is_edited and key in _EDITABLE_KEYS):
        return True
    if f"{name}.{key}" in map(str.lower, folder.manifest["python_values"]):
        return True
    # The environment can change a beam or the place of the data without an edit.
    return entry is not None and (
        entry.from_override or (bool(entry.outside_values) and not is_trained)
    )


def _replace(section: Section, entry: Entry | None, recorded: Entry | None) -> None:
    if entry is not None:
        del section.entries[entry.key]
    if recorded is not None:
        section.entries[recorded.key] = recorded


def _restore_code(
    document: Document, recorded: Document, trained: set[str], folder: RunFolder
) -> None:
    """Use the run's copies of the user's modules, if the model's own code has changed."""
    copies = [path.relative_to(folder / CODE) for path in (folder / CODE).rglob("*.py")]
    changed = [each for each in copies if _has_changed(each, document, folder)]
    if not changed:
        return
    roots = {each.parts[0].removesuffix(".py") for each in copies}
    defines_model = _dotted_names(map(recorded.sections.__getitem__, trained), roots)
    # The copies lack what was written after training.
    known = _dotted_names(recorded.sections.values(), roots)
    uses_copies = defines_model and _dotted_names(document.sections.values(), roots) <= known
    if uses_copies:
        document.folders = [folder / CODE, *document.folders]
    hint = "the run's own copy is used" if uses_copies else f"'{folder.path}' runs its own copy"
    _warn(document, f"{', '.join(map(str, changed))} has changed since the training", None, hint)


def _has_changed(module: Path, document: Document, folder: RunFolder) -> bool:
    places = (home / module for home in [*document.folders, Path.cwd()])
    current = next((path for path in places if path.is_file()), None)
    return current is not None and file_digest(current) != file_digest(folder / CODE / module)


def _dotted_names(sections: Iterable[Section], roots: set[str]) -> set[str]:
    """The classes and functions that these sections take from the modules `roots`."""
    values = [entry.value for section in sections for entry in section.entries.values()]
    names = (leaf.name for _, leaf in leaves(values) if isinstance(leaf, ClassSymbol))
    return {name for name in names if name.partition(".")[0] in roots}


def _warn(document: Document, message: str, place: Location | None, hint: str) -> None:
    document.diagnostics.append(Diagnostic(message, place, hint, severity="warning"))
