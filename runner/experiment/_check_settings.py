"""Settings of `[main]` that do not fit one another or the length of the run."""

from collections.abc import Iterator

from runner.errors import Problem, Setting
from runner.experiment._model import Evaluation, Model
from runner.experiment._plan import Plan, dataset_of, training_nodes
from runner.runners import Runner
from runner.schedules import LinearDecay, Schedule
from runner.trainers import GenericTrainer, SelfCriticalObjective
from runner.trainers._blocks import blocks_of
from runner.trainers._updater import waits_for_plateaus

_SAMPLED_UPDATES = 1000
# A rate below this share of the highest one changes no float32 weight.
_NO_RATE = 1e-9
_MOST_IDLE_SHARE = 0.1


def warning(message: str, setting: Setting, hint: str | None = None, *related: Setting) -> Problem:
    return Problem(message, setting, hint, related, severity="warning")


def runner_problems(model: Model) -> Iterator[Problem]:
    yield from (problem for part in model.graph.parts for problem in part.warnings)
    first: dict[str, Runner] = {}
    for runner in model.runners:
        if (series := runner.output_series) in first:
            other = Setting(first[series], "output_series", remark="the other one is here")
            same = first[series] is runner
            setting = Setting(None, "runners") if same else Setting(runner, "output_series")
            yield Problem(f"two runners make series '{series}'", setting, related=(other,))
        first[series] = runner
    named: dict[str, Evaluation] = {}
    for each in model.evaluations:
        if named.setdefault(each.name, each) is not each:
            yield warning(
                f"two evaluations are logged as {each.name}, and only the later one is kept",
                Setting(None, "evaluation", (each.index,)),
                "give one evaluator a section, and so a name, of its own",
            )
    manager = model.main.tf_manager
    if manager is not None and not manager.gpu_allow_growth:
        message = "torch takes GPU memory as it needs it, whatever gpu_allow_growth says"
        yield warning(message, Setting(manager, "gpu_allow_growth"))


def training_problems(model: Model) -> Iterator[Problem]:
    """A key that has a mistake of its own is not also said to be missing."""
    main, manager = model.main, model.main.tf_manager
    if any(dataset_of(model, trainer) is None for trainer in model.shares):
        if model.is_sound("train_dataset"):
            yield Problem("[main] needs 'train_dataset'", hint="or give each trainer a dataset")
    elif model.shares and main.train_dataset not in (None, *training_nodes(model)):
        message = "every trainer has a dataset of its own, so none reads this one"
        yield warning(message, Setting(None, "train_dataset"))
    for key in "compile", "recompute_activations":
        is_asked = getattr(main, key) and model.is_sound("runners", "trainer")
        if is_asked and not blocks_of(model.graph):
            message = f"{key} applies to Transformer layers and nn.Blocks, and this model has none"
            yield warning(message, Setting(None, key))
    limits = "epochs", "max_steps", "patience"
    if model.is_sound(*limits) and all(getattr(main, key) is None for key in limits):
        yield Problem("[main] needs 'epochs', 'max_steps' or 'patience', to know when to stop")
    if manager is not None and manager.num_sessions != 1:
        hint = "an ensemble is made of trained checkpoints, by `runner run`"
        yield Problem("training needs num_sessions=1", Setting(manager, "num_sessions"), hint)
    if isinstance(main.initial_variables, list) and len(main.initial_variables) != 1:
        yield Problem("training starts from one checkpoint", Setting(None, "initial_variables"))
    if (
        main.average_checkpoints
        and model.save_n_best == 1
        and model.is_sound("save_n_best", "tf_manager")
    ):
        setting, hint = Setting(None, "average_checkpoints"), "set save_n_best to the number wanted"
        yield Problem("there is one checkpoint to average", setting, hint)
    if not model.validation_sets and model.is_sound("val_dataset"):
        for key in "patience", "average_checkpoints":
            if getattr(main, key):
                yield Problem(f"'{key}' needs a val_dataset", Setting(None, key))
        for trainer in model.shares:
            if waits_for_plateaus(trainer):
                yield Problem("this scheduler needs a val_dataset", Setting(trainer, "schedule"))
    elif model.is_sound("runners", "evaluation", "minimize_metric", "tf_manager"):
        yield from _selection_problems(model)
    objectives = [each for trainer in model.shares for each in trainer.objectives]
    if objectives and all(
        isinstance(x, SelfCriticalObjective) and not x.sampled for x in objectives
    ):
        message = "this form never tries another output, so alone it cannot raise the reward"
        hint = "set sampled=True, or add a CostObjective beside it"
        yield Problem(message, Setting(objectives[0], "sampled"), hint)


def plateau_problems(model: Model) -> Iterator[Problem]:
    right, better = ("max", "higher") if model.maximise else ("min", "lower")
    for trainer in filter(waits_for_plateaus, model.shares):
        if (mode := getattr(trainer.schedule, "keywords", {}).get("mode", right)) != right:
            yield Problem(
                f'{model.main_metric} is better when {better}, so mode="{mode}" lowers the rate '
                "while the model improves",
                Setting(trainer.schedule, "mode"),
                "leave it out",
            )


def _selection_problems(model: Model) -> Iterator[Problem]:
    metric, natural = model.main_metric, model.natural_direction
    last = Setting(None, "evaluation", (-1,), "the main metric is the last evaluation")
    if metric is None:
        hint = "add an evaluation, or end with a runner that has a loss"
        yield Problem("nothing can choose the best checkpoint", Setting(None, "runners"), hint)
    elif natural is None and model.stated_direction is None:
        message = f"{metric} does not say which way is better, and higher is assumed"
        yield warning(message, last, "set minimize_metric to True or False")
    elif natural not in (None, model.maximise):
        owner = model.main.tf_manager if model.main.minimize_metric is None else None
        better = "higher" if natural else "lower"
        message = f"{metric} is better when {better}, so this keeps the worst checkpoints"
        yield warning(message, Setting(owner, "minimize_metric"), "leave it out", last)
    elif not model.evaluations and natural:
        message = f"checkpoints are chosen by {metric}, which never sees a reference"
        yield warning(message, Setting(None, "runners"), "add an evaluation")


def length_problems(plan: Plan) -> Iterator[Problem]:
    model, steps = plan.model, plan.planned_steps
    main = model.main
    limit = Setting(None, "max_steps" if steps == main.max_steps else "epochs")
    length = Setting(None, limit.argument, remark="the run's length is set here")
    period = main.validation_period
    if model.validation_sets and steps and isinstance(period, int) and steps < period:
        yield warning(
            f"the run ends after {steps} steps, before its first validation at step {period}",
            Setting(None, "validation_period"),
            "it will validate once, at the end; lower validation_period to see a curve",
            length,
        )
    for trainer in model.shares:
        schedule, updates = trainer.schedule, plan.planned_updates
        if steps and (plan.batches_of(trainer) or 0) < trainer.batches_per_update:
            message = f"the run ends after {steps} steps, before this trainer's first full update"
            yield Problem(message, Setting(trainer, "batches_per_update"), related=(length,))
        elif isinstance(schedule, LinearDecay) and updates is None and not schedule.total_steps:
            message = "the run has no set length, so this schedule needs total_steps"
            yield Problem(message, Setting(schedule), "or set epochs or max_steps")
        elif isinstance(schedule, Schedule) and updates and updates < schedule.warmup_steps:
            yield warning(
                f"the run ends after {updates} updates, before the warm-up of "
                f"{schedule.warmup_steps} does",
                Setting(schedule, "warmup_steps"),
                None,
                length,
            )
        elif isinstance(schedule, Schedule) and updates:
            sampled = range(1, updates + 1, max(1, updates // _SAMPLED_UPDATES))
            with model.blaming(schedule, "trying the schedule"):
                rates = [schedule.factor(update, updates) for update in sampled]
            yield from idle_problems(trainer, rates, updates)


def idle_problems(trainer: GenericTrainer, rates: list[float], updates: int) -> Iterator[Problem]:
    """`rates` are spread evenly over the run's `updates`."""
    floor = _NO_RATE * max(rates, default=0.0)
    idle = sum(rate <= floor for rate in rates)
    if idle > max(1, _MOST_IDLE_SHARE * len(rates)):
        is_set = getattr(trainer.schedule, "total_steps", None) is not None
        yield Problem(
            f"the learning rate is 0 for {idle / len(rates):.0%} of the run's {updates} updates",
            Setting(trainer.schedule, "total_steps" if is_set else None),
            "a schedule counts updates, not epochs; make it as long as the run, or the run shorter",
        )
