"""Old dotted paths, each with today's. Both are written without the package's name."""

OLD_NAMES: dict[str, str] = {
    "model.sequence.EmbeddedSequence": "encoders.EmbeddedSequence",
}

# Names that are known and not offered, each with what to use in its place.
REFUSED_NAMES: dict[str, str] = {}
