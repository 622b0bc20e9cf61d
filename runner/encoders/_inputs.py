"""Parts that read the data: tokens to embed, or ready-made vectors, frames and maps."""

from typing import Annotated, cast

import torch
from torch import Tensor, nn

from runner.arguments import Fraction, NonEmpty, PositiveInt
from runner.errors import Setting, SettingError
from runner.feeding import Array, Batch, Frames, Tokens
from runner.graph import Given, Grid, SequencePart, SpatialPart, States, VectorPart
from runner.hardware import Hardware
from runner.nn import Dropout, dense, embedding_table
from runner.vocabulary import Vocabulary


class EmbeddedFactorSequence(SequencePart):
    """Several series of equal length, such as words and tags, embedded side by side.

    Args:
        vocabularies: One for each series.
        data_ids: The series. The first gives the mask.
        embedding_sizes: One for each series.
        max_length: Longer examples are cut.
        add_start_symbol: Begin each example with `<s>`.
        add_end_symbol: End each example with `</s>`.
        scale_embeddings_by_depth: Multiply by the square root of the size, as Transformers do.
        trainable: Whether training changes the tables.
        embeddings_source: Another sequence, whose tables this one uses.
    """

    kind_description = "an embedded sequence"

    def __init__(
        self,
        vocabularies: list[Vocabulary],
        data_ids: Annotated[list[str], NonEmpty()],
        embedding_sizes: list[PositiveInt],
        max_length: PositiveInt | None = None,
        add_start_symbol: bool = False,
        add_end_symbol: bool = False,
        scale_embeddings_by_depth: bool = False,
        trainable: bool = True,
        embeddings_source: "EmbeddedFactorSequence | None" = None,
    ) -> None:
        for argument, items in ("vocabularies", vocabularies), ("embedding_sizes", embedding_sizes):
            if len(items) != len(data_ids):
                raise SettingError(
                    f"{len(data_ids)} series need as many {argument}, not {len(items)}",
                    argument,
                    related=[Setting(None, "data_ids", remark="the series are listed here")],
                )
        self.fields = [
            Tokens(series, vocabulary, max_length, add_start_symbol, add_end_symbol)
            for series, vocabulary in zip(data_ids, vocabularies, strict=True)
        ]
        super().__init__(factors=self.fields)
        self.aligned_fields = self.fields
        self.vocabularies, self.data_ids = vocabularies, data_ids
        self.embedding_sizes, self.max_length = embedding_sizes, max_length
        self.scale_embeddings_by_depth, self.trainable = scale_embeddings_by_depth, trainable
        self.size = sum(embedding_sizes)
        self.size_source = Setting(self, "embedding_sizes")
        self.embeddings_source = embeddings_source
        if embeddings_source is not None:
            embeddings_source.require_tables(vocabularies, embedding_sizes)
            if not trainable and embeddings_source.trainable:
                raise SettingError(
                    f"the tables belong to '{embeddings_source.name}', which trains them",
                    "trainable",
                    hint="set trainable=False there",
                )
        else:
            self.embeddings = nn.ModuleList(
                embedding_table(len(vocabulary), size, scale_embeddings_by_depth)
                for vocabulary, size in zip(vocabularies, embedding_sizes, strict=True)
            ).requires_grad_(trainable)

    @property
    def tables(self) -> list[nn.Embedding]:
        """The embedding table of each series: its own, or those of `embeddings_source`."""
        if self.embeddings_source is not None:
            return self.embeddings_source.tables
        return cast(list[nn.Embedding], list(self.embeddings))

    def require_tables(self, vocabularies: list[Vocabulary], sizes: list[int]) -> None:
        """Check that a part with these vocabularies and sizes can share this one's tables.

        The error points at the `embeddings_source` setting of the part that is being built.
        """
        here = [Setting(self, remark="its tables are defined here")]
        if sizes != self.embedding_sizes:
            raise SettingError(
                f"'{self.name}' has embeddings of size {_listed(self.embedding_sizes)}, "
                f"not {_listed(sizes)}",
                "embeddings_source",
                related=here,
            )
        for own, other in zip(self.vocabularies, vocabularies, strict=True):
            if own.fingerprint != other.fingerprint:
                raise SettingError(
                    f"'{self.name}' embeds another vocabulary ({len(own)} entries, against "
                    f"{len(other)} here), so its table cannot be shared",
                    "embeddings_source",
                    hint="give both parts the same vocabulary",
                    related=here,
                )

    def forward(self, factors: list[Tensor]) -> States:
        vectors = [table(ids) for table, ids in zip(self.tables, factors, strict=True)]
        if self.scale_embeddings_by_depth:
            vectors = [each * each.shape[2] ** 0.5 for each in vectors]
        mask = factors[0] != self.vocabularies[0].special.pad
        values = vectors[0] if len(vectors) == 1 else torch.cat(vectors, dim=2)
        return States(values * mask[..., None], mask)


class EmbeddedSequence(EmbeddedFactorSequence):
    """One series of tokens, embedded.

    Args:
        vocabulary: Gives the tokens their ids.
        data_id: The series.
        embedding_size: The width of the vectors.
        max_length: Longer examples are cut.
        add_start_symbol: Begin each example with `<s>`.
        add_end_symbol: End each example with `</s>`.
        scale_embeddings_by_depth: Multiply by the square root of the size, as Transformers do.
        trainable: Whether training changes the table.
        embeddings_source: Another sequence, whose table this one uses.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        data_id: str,
        embedding_size: PositiveInt,
        max_length: PositiveInt | None = None,
        add_start_symbol: bool = False,
        add_end_symbol: bool = False,
        scale_embeddings_by_depth: bool = False,
        trainable: bool = True,
        embeddings_source: EmbeddedFactorSequence | None = None,
    ) -> None:
        super().__init__(
            [vocabulary],
            [data_id],
            [embedding_size],
            max_length,
            add_start_symbol,
            add_end_symbol,
            scale_embeddings_by_depth,
            trainable,
            embeddings_source,
        )
        self.vocabulary, self.data_id, self.embedding_size = vocabulary, data_id, embedding_size
        self.size_source = Setting(self, "embedding_size")


class StatefulFiller(VectorPart):
    """One vector for each example.

    Args:
        dimension: The width of the vectors in the data.
        data_id: The series.
        output_shape: Another width, to which a dense layer projects them.
    """

    def __init__(
        self, dimension: PositiveInt, data_id: str, output_shape: PositiveInt | None = None
    ) -> None:
        super().__init__(vectors=Array(data_id, (dimension,)))
        self.dimension, self.data_id = dimension, data_id
        self.size = output_shape or dimension
        self.size_source = Setting(self, "output_shape" if output_shape else "dimension")
        self.projection = nn.Identity() if self.size == dimension else dense(dimension, self.size)

    def forward(self, vectors: Tensor) -> Tensor:
        return self.projection(vectors)


class Noise(VectorPart):
    """Numbers from the standard normal distribution, drawn anew for each example, for a generator.

    Args:
        shape: How many an example has, or their shape, such as [100, 1, 1].
    """

    def __init__(self, shape: PositiveInt | Annotated[list[PositiveInt], NonEmpty()]) -> None:
        super().__init__(batch=Given.BATCH)
        self.shape = [shape] if isinstance(shape, int) else shape
        self.size, self.size_source = self.shape[-1], Setting(self, "shape")
        self._device = torch.device("cpu")

    def prepare(self, hardware: Hardware) -> None:
        self._device = hardware.device

    def forward(self, batch: Batch) -> Tensor:
        return torch.randn(len(batch), *self.shape, device=self._device)


class TemporalFiller(SequencePart):
    """An array [time, input_size] for each example, such as the features of speech.

    Args:
        data_id: The series.
        input_size: The width of a frame.
        max_input_len: Longer examples are cut.
        dropout: Applies to the frames.
    """

    def __init__(
        self,
        data_id: str,
        input_size: PositiveInt,
        max_input_len: PositiveInt | None = None,
        dropout: Fraction = 0.0,
    ) -> None:
        super().__init__(frames=Frames(data_id, input_size, max_input_len))
        self.data_id, self.input_size, self.max_input_len = data_id, input_size, max_input_len
        self.size, self.size_source = input_size, Setting(self, "input_size")
        self.dropout = Dropout(dropout)

    def forward(self, frames: tuple[Tensor, Tensor]) -> States:
        values, mask = frames
        return States(self.dropout(values), mask)


class SpatialFiller(SpatialPart, VectorPart):
    """A map for each example, such as the features of an image. Its vector is the spatial mean.

    Args:
        input_shape: Height, width and channels.
        data_id: The series.
        projection_dim: The width of a linear projection of each position.
        ff_hidden_dim: The width of a ReLU layer before that.
    """

    def __init__(
        self,
        input_shape: list[PositiveInt] | tuple[PositiveInt, PositiveInt, PositiveInt],
        data_id: str,
        projection_dim: PositiveInt | None = None,
        ff_hidden_dim: PositiveInt | None = None,
    ) -> None:
        if len(input_shape) != 3:
            message = f"expected [height, width, channels], not {len(input_shape)} numbers"
            raise SettingError(message, "input_shape")
        super().__init__(maps=Array(data_id, tuple(input_shape)))
        self.input_shape, self.data_id = input_shape, data_id
        self.size, self.size_source = input_shape[2], Setting(self, "input_shape", (2,))
        self.layers = nn.Sequential()
        if ff_hidden_dim is not None:
            self.layers.append(dense(self.size, ff_hidden_dim)).append(nn.ReLU())
            self.size, self.size_source = ff_hidden_dim, Setting(self, "ff_hidden_dim")
        if projection_dim is not None:
            self.layers.append(dense(self.size, projection_dim))
            self.size, self.size_source = projection_dim, Setting(self, "projection_dim")

    def forward(self, maps: Tensor) -> Grid:
        return whole_grid(self.layers(maps))


def whole_grid(values: Tensor, output: Tensor | None = None) -> Grid:
    """A `Grid` in which no position is padding. Its vector defaults to the spatial mean."""
    mask = values.new_ones(values.shape[:3], dtype=torch.bool)
    return Grid(values, mask, values.mean(dim=(1, 2)) if output is None else output)


def _listed(sizes: list[int]) -> str:
    return " and ".join(map(str, sizes))
