"""How a dataset is batched, filtered and written."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

from runner.arguments import Count, NonEmpty, PositiveInt, Range
from runner.errors import SettingError
from runner.writers import AutoWriter, Writer

Ratio = Annotated[float, Range(at_least=1)]
OutputPath = Annotated[str, NonEmpty()]
OutputEntry = tuple[str, OutputPath] | tuple[str, OutputPath, Writer]


class Output(NamedTuple):
    """A series that a runner produces, and where and how it is written.

    Args:
        series: The name of the series.
        path: The file to write.
        writer: Takes the path and the examples, and writes them.
    """

    series: str
    path: str
    writer: Writer = AutoWriter


@dataclass(frozen=True)
class LengthFilter:
    """Limits on training examples, in the tokens that the model reads. None is no limit.

    Args:
        min_length: Training drops an example if one of its series has fewer tokens.
        max_length: Training drops an example if one of its series has more tokens.
        max_length_ratio: Training drops an example if one series is over this many times as long as
            another.
    """

    min_length: int | None = None
    max_length: int | None = None
    max_length_ratio: float | None = None

    def __post_init__(self) -> None:
        if self.max_length is not None and (self.min_length or 0) > self.max_length:
            raise SettingError(
                f"min_length ({self.min_length}) is above max_length ({self.max_length}), "
                "so no example would be left",
                "min_length",
                related=["max_length"],
            )


class BatchingScheme:
    """How examples are grouped: by `batch_size`, by `bucket_boundaries` or by `batch_tokens`.

    An example's length is that of its longest series among those that the model reads.

    Args:
        batch_size: Examples in a batch.
        drop_remainder: Training leaves out the examples that fill no whole batch or bucket.
        bucket_boundaries: The greatest length in each bucket. One more bucket takes the rest.
        bucket_batch_sizes: Examples in a batch of each bucket.
        ignore_series: Series that do not count towards an example's length.
        batch_tokens: The most that a batch's examples times its longest length may come to.
    """

    kind_description = "a batching scheme"

    def __init__(
        self,
        batch_size: PositiveInt | None = None,
        drop_remainder: bool = False,
        bucket_boundaries: list[Count] | None = None,
        bucket_batch_sizes: list[PositiveInt] | None = None,
        ignore_series: list[str] | None = None,
        batch_tokens: PositiveInt | None = None,
    ) -> None:
        self.batch_size = batch_size
        self.drop_remainder = drop_remainder
        self.bucket_boundaries = bucket_boundaries
        self.bucket_batch_sizes = bucket_batch_sizes
        self.ignore_series = list(ignore_series or ())
        self.batch_tokens = batch_tokens
        self._check_one_way()
        self._check_sizes()

    def __repr__(self) -> str:
        given = ", ".join(f"{key}={value!r}" for key, value in vars(self).items() if value)
        return f"BatchingScheme({given})"

    def _check_one_way(self) -> None:
        ways = ("batch_size", "bucket_boundaries", "batch_tokens")
        given = [way for way in ways if getattr(self, way) is not None]
        if len(given) != 1:
            raise SettingError(
                "a batching scheme needs exactly one of batch_size, bucket_boundaries and "
                f"batch_tokens, and this has {' and '.join(given) or 'none'}",
                given[-1] if given else None,
                related=given[:-1],
            )
        if self.drop_remainder and self.batch_tokens is not None:
            raise SettingError(
                "drop_remainder has no meaning with batch_tokens, whose batches vary in size",
                "drop_remainder",
                related=["batch_tokens"],
            )

    def _check_sizes(self) -> None:
        sizes = self.bucket_batch_sizes or []
        if self.bucket_boundaries is None:
            if self.bucket_batch_sizes is not None:
                message = "bucket_batch_sizes needs bucket_boundaries"
                raise SettingError(message, "bucket_batch_sizes")
        elif len(sizes) != len(self.bucket_boundaries) + 1:
            raise SettingError(
                f"bucket_batch_sizes needs {len(self.bucket_boundaries) + 1} sizes, "
                f"and has {len(sizes)}",
                "bucket_batch_sizes" if sizes else "bucket_boundaries",
                hint="give one size for each boundary, and one more for longer examples",
                related=["bucket_boundaries"] if sizes else [],
            )
        # Python callers are not checked against the annotations.
        for argument, least in [
            ("batch_size", self.batch_size),
            ("batch_tokens", self.batch_tokens),
            ("bucket_batch_sizes", min(sizes, default=None)),
        ]:
            if least is not None and least < 1:
                raise SettingError(f"{argument} must be at least 1", argument)
