"""Checks the files that a run will write, and that its writers can encode its outputs."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from runner.assembly import Assembly
from runner.checking.series import produced_series, series_hint
from runner.dataset import Dataset
from runner.errors import Problem, Setting, warning
from runner.run_folder.layout import weights_file
from runner.runners import Runner
from runner.running.outputs import OutputFiles
from runner.storage import is_stream, why_unwritable
from runner.training.plan import training_nodes
from runner.vocabulary import Vocabulary
from runner.writers import as_line

# A path that will be written, and where the INI names it.
Target = tuple[str, Setting]


def output_problems(files: OutputFiles, tests: Sequence[Dataset]) -> Iterator[Problem]:
    """Check the paths as they are written. `written_file_problems` follows after the rehearsal."""
    assembly, targets = files.assembly, []
    for dataset in dict.fromkeys(tests):
        produced = produced_series(assembly, dataset)
        for index, (series, path, _) in enumerate(dataset.outputs):
            if series in produced or not assembly.runners:
                targets.append((path, Setting(dataset, "outputs", (index, 1))))
            else:
                message = f"no runner makes series '{series}' here, so '{path}' is not written"
                setting = Setting(dataset, "outputs", (index, 0))
                yield warning(message, setting, series_hint(series, produced))
        yield from _encoding_problems(assembly, dataset)
    for dataset in dict.fromkeys([*training_nodes(assembly), *assembly.validation_sets]):
        if dataset.outputs and dataset not in tests:
            message = f"only test sets write outputs, and '{dataset.name}' is not one"
            yield warning(message, Setting(dataset, "outputs"), "add it to test_datasets")
    if assembly.trainers and (cause := why_unwritable(assembly.main.output, folder=True)):
        yield Problem(f"cannot write '{assembly.main.output}': {cause}", Setting(None, "output"))
        return
    for path, setting in [*targets, *_saved_parts(assembly), *_saved_vocabularies(assembly)]:
        if cause := files.why_forbidden(path, tests):
            yield Problem(cause, setting)


def written_file_problems(
    files: OutputFiles, tests: Sequence[Dataset], rehearsed: Sequence[Target]
) -> Iterator[Problem]:
    """What is wrong with the files that the writers were seen to make, and with the parts' own."""
    targets = [*rehearsed, *_saved_parts(files.assembly)]
    yield from filter(None, (files.problem(path, setting, tests) for path, setting in targets))
    # A vocabulary has an `overwrite` of its own, so its file can only clash with the others.
    yield from _clashes([*targets, *_saved_vocabularies(files.assembly)])


def _clashes(targets: Iterable[Target]) -> Iterator[Problem]:
    """Outputs that need the same name."""
    earlier: list[tuple[Path, str, Setting]] = []
    for path, setting in targets:
        if is_stream(path):
            continue
        file = Path(path).resolve()
        for other_file, other_path, other_setting in earlier:
            related = (replace(other_setting, remark="the other one is here"),)
            if file == other_file and _are_same_outputs(setting, other_setting):
                yield warning(f"two outputs are written to '{path}'", setting, None, *related)
            elif file == other_file:
                message = f"two outputs are written to '{path}', so one of them would be lost"
                yield Problem(message, setting, related=related)
            elif file.is_relative_to(other_file) or other_file.is_relative_to(file):
                message = f"'{path}' and '{other_path}' need one name for a file and for a folder"
                yield Problem(message, setting, related=related)
        earlier.append((file, path, setting))


def _are_same_outputs(one: Setting, other: Setting) -> bool:
    """Whether both are one series for the same examples, so that nothing is lost."""
    if not (isinstance(one.owner, Dataset) and isinstance(other.owner, Dataset)):
        return False
    first, second = one.owner, other.owner
    if first.outputs[one.index[0]].series != second.outputs[other.index[0]].series:
        return False
    shared = [name for name in first.series if name in second]
    # The examples themselves are compared, since they may be divided among files differently.
    pairs = (zip(first.get_series(x), second.get_series(x), strict=True) for x in shared)
    is_comparable = bool(shared) and len(first) == len(second)
    return is_comparable and all(as_line(x) == as_line(y) for x, y in chain.from_iterable(pairs))


def _saved_parts(assembly: Assembly) -> Iterator[Target]:
    for part in assembly.graph.parts:
        if assembly.trainers and part.save_checkpoint is not None:
            yield str(weights_file(part.save_checkpoint)), Setting(part, "save_checkpoint")


def _saved_vocabularies(assembly: Assembly) -> Iterator[Target]:
    for built in assembly.builder.objects.values():
        if assembly.trainers and isinstance(built, Vocabulary):
            yield from ((path, Setting(built, "save_file")) for path in built.requested_files)


def _encoding_problems(assembly: Assembly, dataset: Dataset) -> Iterator[Problem]:
    """Try every word of the vocabulary, since the rehearsal's outputs hold only a few."""
    runners = {runner.output_series: runner for runner in assembly.runners}
    for index, (series, _, writer) in enumerate(dataset.outputs):
        encoding = getattr(writer, "encoding", None)
        if series not in runners or not encoding or codecs.lookup(encoding).name.startswith("utf"):
            continue
        try:
            _all_words(runners[series]).encode(encoding)
        except UnicodeEncodeError as error:
            character = error.object[error.start]
            yield Problem(
                f"series '{series}' can hold {character!r}, which {encoding} cannot encode",
                Setting(dataset, "outputs", (index, 2)),
                "give the writer another `encoding`, such as utf-8",
            )


def _all_words(runner: Runner) -> str:
    """The words that the runner can give, as its `postprocess` leaves them."""
    vocabulary = getattr(runner.decoder, "vocabulary", None)
    if not isinstance(vocabulary, Vocabulary):
        return ""
    outputs = [vocabulary.decode([index]) for index in range(len(vocabulary))]
    try:
        outputs = list(runner.postprocess(outputs)) if runner.postprocess else outputs
    except Exception:  # It expects other outputs than lone words, so nothing can be said.
        return ""
    return " ".join(map(as_line, outputs))
