"""What the encoded data says: unknown words, cut input, misaligned series and useless targets."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress, islice
from typing import Any, cast

import numpy as np
from torch import Tensor

from runner.assembly import Assembly
from runner.checking.series import series_setting
from runner.dataset import Dataset, TextWindow
from runner.decoders import Classifier, CTCDecoder, TransformerDecoder, aligned_inputs
from runner.encoders import Pieces
from runner.errors import Problem, Setting, SettingError, warning
from runner.feeding import Arrays, Cell, Corpus, Field, LoaderCorpus, Statistics, Tokens, Window
from runner.graph import Part
from runner.running.limits import Cut
from runner.trainers import Reference, side_by_side
from runner.writers import as_line

WORRYING_SHARE = 0.2
_COMPARED_AT_ONCE = 1024
# The square of a number near this overflows float32, as in a loss, a norm or Adam's moments.
_HUGE = 1e19
# Numbers that files use for "missing": a row of nines, and the limits of integer types.
_MISSING_MARKS = np.array(
    [*(10**digits - 1 for digits in range(4, 19)), 999.9, 9999.9, 32767, 32768, 65535, 2**31]
)


def statistics_problems(
    dataset: Dataset, statistics: Mapping[Field, Statistics], readers: Mapping[Field, Part | None]
) -> Iterator[Problem]:
    """Unknown words, marks for missing numbers, and sentences that were read a token at a time."""
    data = Setting(dataset, "data", remark="the data is named here")
    for field, summary in statistics.items():
        yield from _missing_mark_problems(dataset, field, summary)
        if not isinstance(field, Tokens):
            continue
        if not field.closed:
            yield from _one_token_problems(dataset, field, summary)
        part, where = readers.get(field), f"series '{field.series}' of '{dataset.name}'"
        share = summary.unknown / (summary.tokens or 1)
        first = summary.first_unknown
        if first is not None and field.closed:
            message = f"{summary.unknown} labels in {where} are not in the vocabulary"
            problem = warning(message, Setting(part, "vocabulary"), "they are read as <unk>")
            yield replace(problem, location=dataset.locate(field.series, first))
        elif share > WORRYING_SHARE:
            message = f"{share:.0%} of the tokens in {where} are not in the vocabulary"
            hint = "is it the right vocabulary, and is the text tokenised and cased as it expects?"
            yield warning(message, Setting(part, "vocabulary"), hint, data)


def _missing_mark_problems(
    dataset: Dataset, field: Field, summary: Statistics
) -> Iterator[Problem]:
    """A number that is too large to compute with, or that stands far above all the others."""
    if (index := summary.largest_at) is None:
        return
    magnitude, others = abs(summary.largest), summary.next_largest
    is_usual_mark = np.isclose(magnitude, _MISSING_MARKS, rtol=1e-7).any()
    if magnitude >= _HUGE:
        fault = "which is too large to compute with"
    elif others and magnitude > max(others, 1) * (20 if is_usual_mark else 1e6):
        fault = f"while its other numbers stay within {others:g} of 0"
    else:
        return
    yield Problem(
        f"example {index + 1} of series '{field.series}' in dataset '{dataset.name}' has the "
        f"number {summary.largest:g}, {fault}",
        Setting(dataset, "data"),
        "if it marks a missing value, fill it in or remove the example; otherwise scale the data",
        severity="error" if magnitude >= _HUGE else "warning",
        location=dataset.locate(field.series, index),
    )


def _one_token_problems(dataset: Dataset, field: Tokens, summary: Statistics) -> Iterator[Problem]:
    """A file with a token on each line, and a blank line after each sentence, read as lines."""
    if not 2 <= summary.empty <= 0.4 * summary.examples or not dataset.files(field.series):
        return
    # Subwords hide how many words a line has, so the text itself is read.
    first = list(islice(dataset.get_series(field.series), 500))
    if not all(isinstance(example, str | list) for example in first):
        return
    lengths = [len(_text(example).split()) for example in first]
    if len(set(lengths)) == 2 and lengths.count(0) >= 2:
        yield warning(
            f"series '{field.series}' of '{dataset.name}' seems to hold sentences with one token "
            f"on each line: every line is blank or has {max(lengths)} column(s), and each is read "
            "as an example",
            Setting(dataset, "data"),
            "read such a file with readers.conll_reader, or put each sentence on one line",
        )


def mostly_cut_problems(cuts: Iterable[Cut], dataset: Dataset) -> Iterator[Problem]:
    """In training, a limit is meant to cut a few examples, so warn only if it cuts many."""
    data = Setting(dataset, "data", remark="the data is named here")
    for cut in cuts:
        if (share := len(cut.indices) / len(dataset)) > WORRYING_SHARE:
            where = f"series '{cut.field.series}' of '{dataset.name}'"
            tokens = cut.field.max_length if isinstance(cut.field, Tokens) else None
            length = f" to {tokens} tokens" if tokens else ""
            message = f"{share:.0%} of the examples in {where} are cut{length}"
            yield warning(message, cut.setting, None, data)


def cut_problems(cuts: Iterable[Cut], dataset: Dataset) -> Iterator[Problem]:
    """In new input, each example that is cut matters to someone, so warn of any."""
    for cut in cuts:
        message = (
            f"{len(cut.indices):,} of the {len(dataset):,} examples in series "
            f"'{cut.field.series}' of '{dataset.name}' are {cut.outcome}, being longer than "
            f"{cut.limit}"
        )
        location = dataset.locate(cut.field.series, cut.indices[0])
        yield replace(warning(message, cut.setting), location=location)


def alignment_problems(assembly: Assembly, corpus: Corpus, training: bool) -> Iterator[Problem]:
    """The first example at which series that a part reads position by position differ in length."""
    dataset = corpus.dataset
    for part in assembly.graph.parts:
        fields = [field for field in part.aligned_fields if field in corpus.fields]
        if found := _first_misaligned(corpus.kept() if training else corpus.windows(), fields):
            index, (one, its_length), (other, length) = found
            yield Problem(
                f"example {index + 1} of '{dataset.name}' has {length} positions in series "
                f"'{other.series}' but {its_length} in '{one.series}', and '{part.name}' needs as "
                "many",
                series_setting(part, other.series, f"'{part.name}' reads it here"),
                "check the line, and that both are cut to the same maximum length",
                location=dataset.locate(other.series, index),
            )


def _first_misaligned(
    windows: Iterator[Window], fields: Sequence[Field]
) -> tuple[int, tuple[Field, int], tuple[Field, int]] | None:
    if len(fields) < 2:
        return None
    for window in windows:
        known = [
            (each, found) for each in fields if (found := window.fed_lengths(each)) is not None
        ]
        for other, lengths in known[1:]:
            one, expected = known[0]
            if len(rows := np.flatnonzero(lengths != expected)):
                row = rows[0]
                return (
                    int(window.indices[row]),
                    (one, int(expected[row])),
                    (other, int(lengths[row])),
                )
    return None


def is_textual(field: Field) -> bool:
    """Whether its examples are text or a table's cells, which are cheap to compare."""
    return isinstance(field, Tokens | Cell | Pieces)


def leak_problems(train: Corpus, test: Corpus, targets: Sequence[Field] = ()) -> Iterator[Problem]:
    """Validation or test examples that are in the training data too.

    Checksums of the ids find the suspects, so that only those have to be compared as text.
    `targets` are numbers that are compared too.
    """
    shared = [field for field in test.fields if field in train.fields]
    if isinstance(train, LoaderCorpus) or isinstance(test, LoaderCorpus):
        return
    if train.dataset is test.dataset or not any(map(is_textual, shared)):
        return
    if not all(is_textual(field) or field in targets for field in shared):
        return
    series = list(dict.fromkeys(field.series for field in shared))
    unseen: dict[int, list[int]] = {}
    for index, key in enumerate(_keys(_rows(test.dataset, series))):
        if key is not None:
            unseen.setdefault(key, []).append(index)
    if not unseen or not (suspects := _suspects(train, test, shared)):
        return
    keys = _keys(compress(_rows(train.dataset, series), suspects))
    leaked = [index for key in keys for index in unseen.pop(key or 0, ())]
    if leaked:
        name = test.dataset.name
        message = (
            f"{len(leaked)} of the {len(test)} examples of '{name}' also occur in "
            f"'{train.dataset.name}'; the first is example {min(leaked) + 1}"
        )
        training = Setting(train.dataset, "data", remark="the training data is named here")
        problem = warning(message, Setting(test.dataset, "data"), None, training)
        # The parts of a split share a section, so only the line in the file tells them apart.
        place = test.dataset.built_by and test.dataset.locate(series[0], min(leaked))
        yield replace(problem, location=place or None)


def _suspects(train: Corpus, test: Corpus, fields: Sequence[Field]) -> bytes:
    """A flag for each training example, up to the last whose ids may be a test example's."""
    known = np.unique(np.concatenate([window.checksums(fields) for window in test.windows()]))
    flags = []
    for window in train.windows():
        checksums = window.checksums(fields)
        flags.append(known.take(np.searchsorted(known, checksums), mode="clip") == checksums)
    return b"".join(each.tobytes() for each in flags).rstrip(b"\0")


def _rows(dataset: Dataset, series: list[str]) -> Iterator[tuple[Any, ...]]:
    return zip(*map(dataset.get_series, series), strict=True)


def _keys(rows: Iterable[tuple[Any, ...]]) -> Iterator[int | None]:
    """A hash of each example, or None for an empty one."""
    for row in rows:
        yield hash(texts) if any(texts := tuple(map(_text, row))) else None


def _text(example: Any) -> str:
    return as_line(str(example) if isinstance(example, str) else example)


def target_problems(assembly: Assembly, corpus: Corpus) -> Iterator[Problem]:
    """Training targets of which a decoder would learn only a part, or nothing."""
    for part in assembly.graph.parts:
        if isinstance(part, Classifier) and part.targets in corpus.fields:
            yield from _cut_labels(part, corpus)
        elif isinstance(part, CTCDecoder) and part.targets in corpus.fields:
            yield from _overlong_references(part, corpus)
        elif isinstance(part, TransformerDecoder) and part.targets in corpus.fields:
            yield from _untrained_context(part, corpus)


def _untrained_context(part: TransformerDecoder, corpus: Corpus) -> Iterator[Problem]:
    """A model of windows never stops by itself, so it would write at positions it never learnt."""
    first = next(corpus.dataset.get_series(part.data_id), None)
    longest = corpus.statistics()[part.targets].max_length
    if isinstance(first, TextWindow) and part.context_length > max(longest, 2):
        yield Problem(
            f"'{part.name}' would write with up to {part.context_length} tokens of context, and "
            f"the windows of '{corpus.dataset.name}' train it on at most {longest}",
            Setting(part, "context_length"),
            f"set context_length={longest}, or make the windows longer",
        )


def tie_problems(assembly: Assembly, corpus: Corpus) -> Iterator[Problem]:
    """Pairs whose chosen and rejected answers reach the model as the same tokens."""
    dataset = corpus.dataset
    for part in assembly.graph.parts:
        if not isinstance(part, Reference) or not {part.chosen, part.rejected} <= {*corpus.fields}:
            continue
        if not (ties := [index for window in corpus.windows() for index in _ties(part, window)]):
            continue
        are_all = len(ties) == len(corpus)
        hint = "such a pair teaches nothing, and never counts as ranked right"
        if are_all:
            hint = f"do '{part.chosen.series}' and '{part.rejected.series}' read the same data?"
        if part.chosen.max_length is not None:
            hint += f" (answers are compared up to max_output_len={part.chosen.max_length})"
        yield Problem(
            f"in {len(ties):,} of the {len(corpus):,} pairs of '{dataset.name}', the chosen answer "
            f"is the same as the rejected one; the first is example {min(ties) + 1}",
            part.setting,
            hint,
            severity="error" if are_all else "warning",
            location=dataset.locate(part.rejected.series, min(ties)),
        )


def _ties(part: Reference, window: Window) -> Iterator[int]:
    for start in range(0, len(window), _COMPARED_AT_ONCE):
        batch = window[start : start + _COMPARED_AT_ONCE].collate([part.chosen, part.rejected])
        chosen, rejected = cast(Tensor, batch[part.chosen]), cast(Tensor, batch[part.rejected])
        pairs = side_by_side(chosen, rejected, part.decoder.pad_id)
        yield from batch.indices[(pairs[:, 0] == pairs[:, 1]).all(dim=1).numpy()].tolist()


def _cut_labels(part: Classifier, corpus: Corpus) -> Iterator[Problem]:
    dataset, series = corpus.dataset, part.data_id
    for window in corpus.kept():
        labels = cast(Arrays, window.columns[part.targets]).arrays
        for row, index in zip(window.rows, window.indices.tolist(), strict=True):
            if len(labels[row]) > 1:
                problem = warning(
                    f"example {index + 1} of '{dataset.name}' has several tokens in series "
                    f"'{series}', and this run has learnt to take only the first as its label",
                    series_setting(part, series, f"'{part.name}' reads it here"),
                    "a new run with vocabulary.labels keeps each label whole",
                )
                yield replace(problem, location=dataset.locate(series, index))
                return


def _overlong_references(part: CTCDecoder, corpus: Corpus) -> Iterator[Problem]:
    try:
        inputs, states_per_input = aligned_inputs([part.encoder])
    except SettingError:
        return  # The number of states does not follow from the input's length.
    # Merged targets are shorter than the data says.
    if not inputs or part.merge_repeated_targets:
        return
    overlong = examples = 0
    for window in corpus.kept():
        positions, tokens = window.fed_lengths(inputs[0]), window.fed_lengths(part.targets)
        if positions is None or tokens is None:
            return
        overlong += int(np.count_nonzero(tokens > positions * states_per_input))
        examples += len(window)
    if overlong > WORRYING_SHARE * examples:
        yield Problem(
            f"{overlong} of the {examples} references in '{corpus.dataset.name}' have more tokens "
            f"than '{part.encoder.name}' gives states, so '{part.name}' learns nothing from them",
            Setting(part, "encoder"),
            "cut the input less, or make more states with encoders.SequenceSplitter",
            severity="error" if overlong == examples else "warning",
        )
