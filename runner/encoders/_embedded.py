"""Tokens as vectors."""

from typing import Annotated, cast

import torch
from torch import Tensor, nn

from runner.arguments import NonEmpty, PositiveInt
from runner.errors import Setting, SettingError
from runner.feeding import Tokens
from runner.graph import SequencePart, States
from runner.nn import embedding_table
from runner.vocabulary import PAD, Vocabulary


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
        """The table of each series, wherever it is kept."""
        if self.embeddings_source is not None:
            return self.embeddings_source.tables
        return cast(list[nn.Embedding], list(self.embeddings))

    def require_tables(self, vocabularies: list[Vocabulary], sizes: list[int]) -> None:
        """Refuse, as the `embeddings_source` of the part being built, tables that do not fit."""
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
        mask = factors[0] != PAD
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


def _listed(sizes: list[int]) -> str:
    return " and ".join(map(str, sizes))
