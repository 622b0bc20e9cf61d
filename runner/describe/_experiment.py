"""An experiment or a run: its configuration with the defaults filled in, and its graph."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runner.config.builder import Builder
from runner.config.display import printable
from runner.config.printing import format_document
from runner.describe._documented import written
from runner.describe._picture import as_svg
from runner.describe._structure import as_tree, boxes_of
from runner.errors import RunnerError
from runner.experiment._assembly import assemble_for_training
from runner.experiment._record import writable_sections
from runner.experiment._settings import Main
from runner.experiment._source import Changes, Source
from runner.experiment._trained import Trained


@dataclass(frozen=True)
class Description:
    """What an experiment is made of.

    Attributes:
        configuration: An INI file that means the same, with each default written out and marked.
        tree: The parts, from the outputs down to the data, with their shapes and parameters.
        svg: The same as a picture.
    """

    configuration: str
    tree: str
    svg: str


def describe_experiment(
    config_path: str | os.PathLike[str] | Mapping[str, Mapping[str, Any]],
    config_changes: Changes = (),
    *,
    variables: Changes = (),
    variants: Sequence[str] = (),
    strict: bool = False,
) -> Description:
    """Check an experiment and describe it. The arguments are those of `Experiment`.

    A run whose data is gone is described too, with widths in place of shapes.
    """
    source = Source(config_path, config_changes, variables, variants)
    try:
        plan, _ = assemble_for_training(source.read(), strict, resuming=source.run is not None)
    except RunnerError as error:
        if source.run is None:
            raise
        note = printable(f"No shapes, since {error.diagnostics[0].message}") + "\n"
        model, corpora = Trained.from_source(source, None, strict).model, []
        builder = Builder(source.read(), data_files=False)
        builder.check(Main)
    else:
        model, builder, note = plan.model, plan.model.builder, ""
        corpora = [*plan.corpora.values(), *(each.corpus for each in plan.inferences.values())]
    boxes = boxes_of(model, corpora)
    return Description(_configuration(builder), as_tree(boxes) + note, as_svg(boxes))


def _configuration(builder: Builder) -> str:
    paragraphs = []
    for name, values in writable_sections(builder.document)[0].items():
        if (bound := builder._bound_keys(name)) is None:
            continue
        # A key of [DEFAULT] means nothing in a section that has no such argument.
        lines = [format_document({name: {k: v for k, v in values.items() if k.lower() in bound}})]
        for key, value in builder._defaults(name).items():
            text = written(value)
            lines.append(f"{key}={text}  ; default\n" if text else f"; {key} has its default\n")
        paragraphs.append("".join(lines))
    return "\n".join(paragraphs)
