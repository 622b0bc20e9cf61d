"""What a passing check says about the experiment."""

from collections.abc import Mapping

from runner.experiment._plan import Plan
from runner.feeding import Field, Tokens
from runner.feeding._corpus import Corpus
from runner.feeding._statistics import Statistics


def summarize(plan: Plan, statistics: Mapping[Corpus, Mapping[Field, Statistics]]) -> list[str]:
    model = plan.model
    rows: dict[str, str] = {}
    for corpus, by_field in statistics.items():
        dataset = corpus.dataset
        series = {field.series: _describe(field, each) for field, each in by_field.items()}
        pieces = [f"{len(corpus):,} examples", *filter(None, series.values())]
        if dataset in plan.feeds and (dropped := plan.feeds[dataset].dropped):
            reasons = ", ".join(f"{number:,} {reason}" for reason, number in dropped.items())
            pieces[0] += f", of which {sum(dropped.values()):,} are dropped ({reasons})"
        rows.setdefault(dataset.name, "; ".join(pieces))
    lines = _table(rows)

    counted: set[int] = set()
    sizes = {}
    for part in model.graph.parts:
        own = [each for each in part.parameters() if id(each) not in counted]
        counted |= set(map(id, own))
        if own:
            frozen = "" if any(each.requires_grad for each in own) else ", not trained"
            sizes[part.name] = f"{sum(each.numel() for each in own):,} parameters{frozen}"
    lines += _table(sizes)
    total = sum(each.numel() for each in model.graph.parameters())
    steps = "" if plan.planned_steps is None else f", {plan.planned_steps:,} in all"
    length = f"{plan.steps_per_epoch:,} steps an epoch{steps}"
    if model.validation_sets:
        extreme = "highest" if model.maximise else "lowest"
        lines.append(f"The best checkpoint is that of the {extreme} {model.main_metric}.")
    return [*lines, f"{total:,} parameters; {length}; {model.hardware}"]


def _describe(field: Field, summary: Statistics) -> str:
    cut = f"{summary.truncated:,} cut" if summary.truncated else ""
    if summary.longest is None:
        return cut and f"{field.series}: {cut}"
    text = f"{field.series}: mean length {summary.mean_length:.1f}, longest {summary.max_length}"
    if isinstance(field, Tokens):
        text += f", {summary.unknown / (summary.tokens or 1):.1%} unknown"
    return f"{text}, {cut}" if cut else text


def _table(rows: Mapping[str, str]) -> list[str]:
    width = max(map(len, rows), default=0)
    return [f"  {name:<{width}}  {text}" for name, text in rows.items()]
