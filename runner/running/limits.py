"""Input that is longer than a part reads: it is cut and counted, split, or refused."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from runner.dataset import Dataset
from runner.decoders import EmbeddingsLabeler, SequenceLabeler, positions_read_by
from runner.errors import Problem, Setting
from runner.feeding import Corpus, Field, Tokens
from runner.graph import Node, Part, fields_of, in_order, readers_of
from runner.nn import RecurrentLayer, TransformerAttention
from runner.pretrained import Prompt
from runner.runners import Runner

# One example that is much longer than this would take minutes. Self-attention has the lower limit
# because its cost grows with the square of the length.
MAX_ATTENDED_POSITIONS = 10_000
MAX_POSITIONS = 50_000

_LENGTH_ARGUMENTS = ("max_output_len", "max_input_len", "max_length")


@dataclass(frozen=True)
class Cut:
    """The examples of a dataset that lose their end to one field's limit.

    Attributes:
        indices: Their places in the dataset, in rising order.
        part: The part that reads the field.
        in_pieces: A labeler tags these examples piece by piece, so they lose only context.
    """

    field: Field
    indices: list[int]
    part: Part | None
    in_pieces: bool = False

    @property
    def outcome(self) -> str:
        return "tagged in pieces" if self.in_pieces else "cut"

    @property
    def setting(self) -> Setting:
        if isinstance(self.field, Prompt):  # Its decoder's max_output_len limits only answers.
            argument = "max_length" if getattr(self.part, "max_length", None) else None
            return Setting(self.part, argument, remark="the limit is set here")
        return length_setting(self.part)

    @property
    def limit(self) -> str:
        """The limit in words, such as "the max_length of 'encoder' (50)"."""
        owner, argument = self.setting.owner, self.setting.argument
        name = getattr(owner, "name", "the model")
        if argument is None:
            return f"'{name}' reads"
        return f"the {argument} of '{name}' ({getattr(owner, argument)})"


def length_setting(reader: Part | None) -> Setting:
    """The argument that sets the length at which this part's data is cut."""
    owner = reader and (reader.built_by or reader)
    named = (each for each in _LENGTH_ARGUMENTS if getattr(owner, each, None) is not None)
    return Setting(owner, next(named, None), remark="the limit is set here")


def find_cuts(nodes: Iterable[Node], corpus: Corpus) -> list[Cut]:
    """What computing these nodes would leave unread."""
    cuts = []
    for field, part in readers_of(nodes).items():
        if field in corpus.fields and corpus.statistics()[field].truncated:
            found = [window.indices[window.are_cut(field)] for window in corpus.windows()]
            cuts.append(Cut(field, np.concatenate(found).tolist(), part))
    return cuts


def overlong_problems(
    nodes: Sequence[Node], corpus: Corpus, training: bool = False
) -> Iterator[Problem]:
    """An error for each series with examples that a part cannot take, or not in sensible time."""
    tightest: dict[Field, tuple[int, Part]] = {}
    for part in (node for node in in_order(nodes) if isinstance(node, Part)):
        fields, states_per_position = positions_read_by(part)
        for field in fields:
            if field in corpus.fields and (limit := _limit(part, field)) is not None:
                limit //= states_per_position
                if field not in tightest or limit < tightest[field][0]:
                    tightest[field] = limit, part
    for field, (limit, part) in tightest.items():
        if corpus.statistics()[field].max_length > limit:
            yield from _refusal(corpus, field, limit, part, training)


def _limit(part: Part, field: Field) -> int | None:
    if part.max_positions is not None:
        return part.max_positions
    # Whoever sets a length has decided how long an example may take.
    if getattr(field, "max_length", None) is not None:
        return None
    if _contains(part, TransformerAttention, nn.MultiheadAttention):
        return MAX_ATTENDED_POSITIONS
    if isinstance(field, Tokens) or _contains(part, RecurrentLayer, nn.RNNBase):
        return MAX_POSITIONS
    return None


def _contains(part: Part, *kinds: type[nn.Module]) -> bool:
    return any(isinstance(module, kinds) for module in part.modules())


def _refusal(
    corpus: Corpus, field: Field, limit: int, part: Part, training: bool
) -> Iterator[Problem]:
    overlong: list[tuple[int, int]] = []
    for window in corpus.kept() if training else corpus.windows():
        if (lengths := window.fed_lengths(field)) is not None:
            rows = lengths > limit
            overlong += zip(window.indices[rows].tolist(), lengths[rows].tolist(), strict=True)
    if not overlong:
        return
    (index, length), dataset = overlong[0], corpus.dataset
    message = (
        f"an example in series '{field.series}' of '{dataset.name}' has {length:,} positions, "
        f"and the limit of '{part.name}' is {limit:,}"
    )
    if len(overlong) > 1:
        message += f"; {len(overlong):,} examples are too long"
    hint = "split it into shorter examples"
    if part.max_positions is None:
        hint += ", or give the part that reads the series a max_length, which replaces this limit"
    setting = Setting(part, remark="the part is defined here")
    yield Problem(message, setting, hint, location=dataset.locate(field.series, index))


def tagged_fields(runner: Runner) -> list[Field]:
    """The inputs for each of whose tokens the runner outputs a label, if it is a labeler's."""
    decoder = runner.decoder
    if isinstance(decoder, SequenceLabeler | EmbeddingsLabeler) and runner.fetch is decoder.decoded:
        return [field for field in decoder.aligned_fields if field is not decoder.targets]
    return []


def unsplittable_problems(cuts: Iterable[Cut], dataset: Dataset) -> Iterator[Problem]:
    """An error for the examples that a labeler can read neither whole nor in pieces."""
    for cut in (each for each in cuts if each.in_pieces):
        series = cut.field.series
        # Labels of subwords or characters would not line up if their text were split between words.
        if isinstance(cut.field, Tokens) and cut.field.vocabulary.segments:
            refused, limit = cut.indices, cut.limit
        else:
            examples = map(_splittable, dataset.subset(cut.indices).get_series(series))
            lengths = zip(cut.indices, map(len, examples), strict=True)
            refused = [index for index, length in lengths if length > MAX_POSITIONS]
            limit = f"{MAX_POSITIONS:,} positions"
        if refused:
            yield Problem(
                f"{len(refused):,} of the examples in series '{series}' of '{dataset.name}' are "
                f"longer than {limit}, so they cannot be tagged in full",
                cut.setting,
                "split them into shorter examples",
                location=dataset.locate(series, refused[0]),
            )


def _splittable(example: Any) -> Any:
    return example.split() if isinstance(example, str) else example


def halved(dataset: Dataset, runner: Runner) -> tuple[Dataset, list[int]]:
    """The examples with the tagged series split in the middle, and how many pieces each gave."""
    tagged = [field.series for field in tagged_fields(runner)]
    names = list(dict.fromkeys(field.series for field in fields_of([runner.fetch])))
    pieces: dict[str, list[Any]] = {name: [] for name in names}
    counts = []
    for row in zip(*map(dataset.get_series, names), strict=True):
        example = {
            name: _splittable(each) if name in tagged else each
            for name, each in zip(names, row, strict=True)
        }
        middle = len(example[tagged[0]]) // 2
        spans = [slice(middle), slice(middle, None)] if middle else [slice(None)]
        counts.append(len(spans))
        for name, each in example.items():
            pieces[name] += [each[span] if name in tagged else each for span in spans]
    return Dataset(dataset.name, pieces, dataset.batching), counts
