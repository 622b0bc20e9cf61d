"""`runner train`."""

import argparse
import os
import time

from torch import distributed

from runner.cli._reporting import require_json_path, show_diagnostics, show_scores
from runner.config import ConfigBuildException
from runner.experiment import Experiment
from runner.workers import Workers

_GRACE_SECONDS = 5


def execute(options: argparse.Namespace) -> int:
    require_json_path(options.json)
    workers = Workers.join()
    experiment = Experiment(
        options.ini,
        train_mode=True,
        overwrite_output_dir=options.overwrite,
        config_changes=options.set,
        variables=options.var,
        variants=options.variant,
        strict=options.strict,
    )
    try:
        if options.init:
            show_diagnostics(experiment.check())
            workers.by_leader(experiment.initialize)
        else:
            scores = experiment.train(options.resume, options.allow_changes)
            if workers.leads:
                require_json_path(options.json)  # The run may have written that very file.
                show_scores(scores.items(), options.json)
    except ConfigBuildException:
        # Every worker finds the same mistake, and once for each node is enough.
        if workers.rank > 0 and os.environ.get("LOCAL_RANK") != "0":
            time.sleep(_GRACE_SECONDS)  # Or torchrun would kill the one that is about to say it.
            return 1
        raise
    if workers.size > 1:
        distributed.destroy_process_group()
    return 0
