"""New inputs for a trained model, treated as its training data was."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner.dataset import Dataset
from runner.decoders import AutoregressiveDecoder, BeamSearchDecoder, TextDecoder
from runner.errors import RunnerError, did_you_mean
from runner.graph import Part
from runner.graph._walk import fields_of, readers_of
from runner.runners import BeamSearchRunner, NBestRunner, Runner, XentRunner

Inputs = Sequence[Any] | Mapping[str, Sequence[Any]]


def root_series(pipeline: Dataset, runners: Sequence[Runner], targets: bool = True) -> list[str]:
    """The series that a user must give for these runners."""
    read = (field.series for field in readers_of([each.fetch for each in runners], targets))
    roots = (
        root for each in read for root in (pipeline.roots(each) if each in pipeline else [each])
    )
    return list(dict.fromkeys(roots))


def target_series(pipeline: Dataset, runners: Sequence[Runner]) -> str:
    """The series that a scoring runner scores."""
    sources = root_series(pipeline, runners, targets=False)
    targets = [each for each in root_series(pipeline, runners) if each not in sources]
    return (targets or sources)[-1]


def by_series(inputs: Inputs, needed: Sequence[str]) -> dict[str, Sequence[Any]]:
    if isinstance(inputs, str):
        raise RunnerError("expected a list of inputs, not one string", f"write [{inputs[:30]!r}]")
    if isinstance(inputs, Mapping):
        return dict(inputs)
    if len(needed) != 1:
        raise RunnerError(
            f"the model reads {len(needed)} series ({', '.join(needed)}), so each must be named",
            "give --input SERIES=PATH for each or, from Python, a dict of lists",
        )
    return {needed[0]: inputs}


def dataset_of_inputs(
    pipeline: Dataset,
    runners: Sequence[Runner],
    given: Mapping[str, Sequence[Any]],
    files: Mapping[str, str],
) -> Dataset:
    """Strings are lines of a file, for the series' own reader. Anything else is an example."""
    fields = fields_of(node for each in runners for node in (each.fetch, *each.losses.values()))
    known = [*pipeline.series, *(field.series for field in fields)]
    for series in *given, *files:
        if series not in known:
            hint = did_you_mean(series, known) or f"it reads: {', '.join(dict.fromkeys(known))}"
            raise RunnerError(f"the model knows no series '{series}'", hint)
    if strings := [series for series, examples in given.items() if isinstance(examples, str)]:
        raise RunnerError(f"series '{strings[0]}' must be a list of inputs, not one string")
    given = {key: each if isinstance(each, list) else list(each) for key, each in given.items()}
    lines = {key: each for key, each in given.items() if all(isinstance(x, str) for x in each)}
    examples_given = {key: each for key, each in given.items() if key not in lines}
    dataset = pipeline.with_inputs(files, lines, examples_given)
    dataset.name = "input"
    require_inputs(pipeline, runners, dataset)
    return dataset


def require_inputs(pipeline: Dataset, runners: Sequence[Runner], dataset: Dataset) -> None:
    if any(field.series not in dataset for field in fields_of(each.fetch for each in runners)):
        missing = [each for each in root_series(pipeline, runners) if each not in dataset]
        raise RunnerError(f"the model also needs series {', '.join(map(repr, missing))}")


def runner_of(runners: Sequence[Runner], series: str | None) -> Runner:
    by_name = {runner.output_series: runner for runner in runners}
    if series is not None and series not in by_name:
        hint = did_you_mean(series, by_name) or f"they make: {', '.join(by_name)}"
        raise RunnerError(f"no runner makes series '{series}'", hint)
    return runners[0] if series is None else by_name[series]


def n_best_runner(runner: Runner, size: int) -> NBestRunner:
    """The runner's own beam search, made wide enough, or else a new one over its decoder."""
    decoder = runner.decoder
    if size < 1:
        raise RunnerError(f"an n-best list needs at least 1 entry, not {size}")
    if isinstance(runner, BeamSearchRunner) and isinstance(decoder, BeamSearchDecoder):
        width = max(size, decoder.beam_size)
        search = BeamSearchDecoder(
            decoder.parent_decoder, width, decoder.max_steps, decoder.asked_normalization
        )
    elif isinstance(decoder, AutoregressiveDecoder):
        search = BeamSearchDecoder(decoder, size, length_normalization=0.0)
    else:
        raise RunnerError(f"'{decoder.name}' does not search, so it has no n-best lists")
    return NBestRunner(runner.output_series, search, size, runner.postprocess)


def decoder_of(runner: Runner) -> Part:
    """Its decoder, or the one that its beam searches."""
    return getattr(runner.decoder, "parent_decoder", runner.decoder)


def scoring_runner(runner: Runner) -> XentRunner:
    decoder = decoder_of(runner)
    if not isinstance(decoder, TextDecoder) or decoder.xents is None:
        raise RunnerError(f"'{decoder.name}' cannot score given targets")
    return XentRunner(runner.output_series, decoder)
