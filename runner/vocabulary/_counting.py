"""Vocabularies of the words or the characters that the data has."""

import json
from collections import Counter
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Annotated

from runner.arguments import Count, NonEmpty, Range
from runner.errors import SettingError
from runner.readers import read_lines
from runner.storage import cached, digest
from runner.vocabulary._files import wordlist_lines
from runner.vocabulary._vocabulary import (
    SPECIAL_TOKENS,
    Characters,
    Datasets,
    ExactCharacters,
    Labels,
    SeriesIds,
    Texts,
    Vocabulary,
    sorted_labels,
)
from runner.writers import as_line

_COUNTS_VERSION = 1


def from_dataset(
    datasets: Datasets,
    series_ids: SeriesIds,
    max_size: Annotated[int, Range(above=len(SPECIAL_TOKENS))] | None = None,
    save_file: Annotated[str, NonEmpty()] | None = None,
    overwrite: bool = False,
    min_freq: Count | None = None,
    unk_sample_prob: Annotated[float, Range(at_least=0, at_most=1)] = 0.5,
) -> Vocabulary:
    """The words of some series, in the order in which they first appear.

    Args:
        datasets: Where the series are read from.
        series_ids: The series to read, from each of `datasets` that has them.
        max_size: The most ids, the four special tokens included. The rarest words go first, and
            of equally rare ones those that sort first.
        save_file: Where training writes the vocabulary as a word list.
        overwrite: Whether that may replace a file with other content.
        min_freq: Words that occur fewer times are left out.
        unk_sample_prob: How often training shows a word that occurs once as `<unk>`.
    """
    counts = _word_counts(Texts(datasets, series_ids))
    words = [word for word in counts if word not in SPECIAL_TOKENS]
    words = [word for word in words if counts[word] >= (min_freq or 0)]
    if min_freq and not words:
        message = f"no word occurs {min_freq} times; the most is {max(counts.values())}"
        raise SettingError(message, "min_freq")
    if max_size is not None and (excess := len(words) + len(SPECIAL_TOKENS) - max_size) > 0:
        dropped = set(sorted(words, key=lambda word: (counts[word], word))[:excess])
        words = [word for word in words if word not in dropped]
    singletons = [word for word in words if counts[word] == 1]
    vocabulary = Vocabulary(words, singletons=singletons, unk_sample_prob=unk_sample_prob)
    if save_file is not None:
        lines = wordlist_lines(vocabulary.words, counts)
        if not overwrite and _holds_other_content(save_file, lines):
            raise SettingError(
                f"{save_file} exists, and is not this vocabulary",
                "save_file",
                hint="choose another path, or set overwrite=True",
            )
        vocabulary.requested_files[save_file] = lines
    return vocabulary


def characters(datasets: Datasets, series_ids: SeriesIds, exact: bool | None = None) -> Vocabulary:
    """The characters of some series. It spells text out, and joins its output into words again.

    Args:
        datasets: Where the series are read from.
        series_ids: The series to read, from each of `datasets` that has them.
        exact: Keep every space and line break, as it does by default for `dataset.from_text`.
    """
    texts = Texts(datasets, series_ids)
    if texts.has_windows() if exact is None else exact:
        if not (found := set(chain.from_iterable(texts.exact_strings()))):
            raise texts.empty_error()
        return ExactCharacters(sorted(found))
    words = _word_counts(texts)
    return Characters(sorted({" ", *chain.from_iterable(words)}))


def labels(datasets: Datasets, series_ids: SeriesIds) -> Vocabulary:
    """The classes or tags of some series, sorted. A model predicts nothing but these.

    For a classifier a label is a whole example, spaces included, and for a labeler a token.
    -100 is no label: it marks what is neither learnt nor scored.

    Args:
        datasets: Where the series are read from.
        series_ids: The series to read, from each of `datasets` that has them.
    """
    texts = Texts(datasets, series_ids)
    if not (found := sorted_labels(_word_counts(texts))):
        raise texts.empty_error()
    return Labels(found, texts)


def _word_counts(texts: Texts) -> dict[str, int]:
    """How often each word occurs, in the order of first appearance."""
    key = texts.fingerprint()
    counts = Counter(chain.from_iterable(texts)) if key is None else _cached_counts(texts, key)
    if not counts:
        raise texts.empty_error()
    return counts


def _cached_counts(texts: Texts, key: str) -> dict[str, int]:
    def write(path: Path) -> None:
        path.write_text(json.dumps(Counter(chain.from_iterable(texts))), encoding="ascii")

    name = digest(key, _COUNTS_VERSION)
    path = cached("counts", name, write)
    with suppress(ValueError):
        return dict(json.loads(path.read_bytes()))
    path.unlink(missing_ok=True)  # The cached file is damaged, so count again.
    return dict(json.loads(cached("counts", name, write).read_bytes()))


def _holds_other_content(path: str, lines: list[str]) -> bool:
    # A file with the same content may be replaced, so that an experiment can be run twice.
    try:
        return Path(path).is_file() and list(read_lines(path)) != list(map(as_line, lines))
    except SettingError:
        return True
