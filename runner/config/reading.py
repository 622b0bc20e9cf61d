"""From an INI file, or a dict of sections, to a `Document`. Nothing is imported or run."""

from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.config._inheritance import resolve_sections
from runner.config._layers import Layers, assignments_of
from runner.config._overrides import parse_overrides
from runner.config._python_values import blocks_from_mapping
from runner.config._report import Report
from runner.config._source import Source
from runner.config._syntax import DEFAULT, VARS, Assignment, Unreadable
from runner.config._value_parser import parse_whole
from runner.config._variables import Scope
from runner.config.document import Document, current_time
from runner.errors import RunnerError


def read(
    source: str | Path | Mapping[str, Mapping[str, Any]],
    *,
    overrides: Sequence[str] | Mapping[str, Any] = (),
    variables: Sequence[str] | Mapping[str, Any] = (),
    variants: Sequence[str] = (),
    time: str | None = None,
    withheld: Container[str] = (),
) -> Document:
    """Read an experiment. Its mistakes are not raised: they are in the document's `diagnostics`.

    Args:
        source: The path of an INI file, or sections of Python values. Among Python values,
            "<name>" is a reference and a string under "class" is a dotted name.
        overrides: Texts such as "encoder.depth=6", or Python values by "section.key".
        variables: Texts such as "size=64", or Python values by name.
        variants: Which `key[variant]=` lines apply. A later variant beats an earlier one.
        time: The value of `{TIME}`; by default, now.
        withheld: Variables that stand for secrets. One that is not set is no mistake here, but
            is listed in the document's `missing_secrets`.
    """
    report = Report()
    document = Document() if time is None else Document(time=time)
    folder = Path.cwd() if isinstance(source, Mapping) else _folder_of(Path(source))
    changes = parse_overrides(overrides, variables, folder, report)
    chosen = [variants] if isinstance(variants, str) else variants
    layers = Layers(changes, chosen, document.time, report)
    if isinstance(source, Mapping):
        layers.add(blocks_from_mapping(source, report), Path(), outer=(), main=True)
    else:
        document.path = Path(source)
        if file := layers.add_file(document.path):
            document.text = file.text
    layers.finish()

    blocks = layers.blocks
    definitions = assignments_of(blocks, VARS)
    complete = not report.incomplete and not (VARS in blocks and blocks[VARS].damaged)
    all_definitions = [*assignments_of(blocks, DEFAULT), *definitions]
    scope = Scope(all_definitions, document.time, report, complete, withheld)
    document.variables = {entry.key: scope.expand(entry).value for entry in definitions}
    document.sections = resolve_sections(blocks, scope, report)
    document.parents = {s.parent for s in document.sections.values() if s.parent is not None}
    document.files, document.folders = layers.files, layers.folders
    document.environment = layers.environment | scope.environment
    document.missing_secrets = scope.missing_secrets
    document.diagnostics = report.diagnostics()
    document.damaged = report.damaged
    return document


def parse_value(text: str) -> Any:
    """One value of the language. It can use the predefined variables and the environment.

    Raises:
        RunnerError: If the text is not a value.
    """
    source = Source("<value>", text.strip(), Path.cwd())
    node = parse_whole(source)
    if isinstance(node, Unreadable):
        raise RunnerError(node.mistakes)
    report = Report()
    assignment = Assignment("", None, node.location, node, source.folder)
    value = Scope([], current_time(), report).expand(assignment).value
    if mistakes := report.diagnostics():
        raise RunnerError(mistakes)
    return value


def _folder_of(path: Path) -> Path:
    try:
        return path.parent.resolve()
    except (OSError, ValueError, RuntimeError):  # Opening the file will say what is wrong.
        return path.parent
