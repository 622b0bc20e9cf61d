"""`runner serve`."""

import argparse
from dataclasses import fields

from runner.experiment import Experiment
from runner.server import Limits, serve


def execute(options: argparse.Namespace) -> int:
    given = {field.name: getattr(options, field.name) for field in fields(Limits)}
    limits = Limits(**{name: value for name, value in given.items() if value is not None})
    model = Experiment.load(
        options.model, options.set, checkpoints=options.checkpoint or None, int8=options.int8
    )
    trust = options.trust_preprocessing
    serve(model, options.host, options.port, limits=limits, trust_preprocessing=trust)
    return 0
