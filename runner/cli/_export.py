"""`runner export`."""

import argparse
import sys

from runner.config.diagnostics import printable
from runner.experiment import Experiment
from runner.export import export


def execute(options: argparse.Namespace) -> int:
    checkpoints = options.checkpoint or None
    model = Experiment.load(options.model, [*options.set, 'device="cpu"'], checkpoints=checkpoints)
    result = export(
        model,
        options.folder,
        series=options.series,
        int8=options.int8,
        inputs=options.input,
        overwrite=options.overwrite,
    )
    search = f" with {result.search}" if result.search else ""
    print(
        printable(f"{result.folder} holds the model for {result.kind}."),
        f"On {result.examples} {result.source} examples,",
        f"{result.agreement:.1%} of its outputs{search} are ours,",
        f"and its scores differ by {result.difference:.2g}.",
    )
    if differing := round((1 - result.agreement) * result.examples):
        warning = f"warning: {differing} of the export's {result.examples} outputs are not ours"
        print(f"{warning}; score it on your own data before you rely on it", file=sys.stderr)
    for step in result.left_out:
        print(printable(f"warning: the export leaves out {step}"), file=sys.stderr)
    return 0
