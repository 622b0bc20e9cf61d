"""Parts, the values that pass between them, and the graph that runs them."""

from runner.graph._exposing import Exposing
from runner.graph._graph import Graph, PartError
from runner.graph._kinds import SequencePart, SpatialPart, VectorPart
from runner.graph._part import BATCH, Fetch, Initializer, Node, Part
from runner.graph._sizes import require_divisible, require_equal_sizes
from runner.graph._values import Encoded, Grid, Loss, States, states_of, vector_of
from runner.graph._walk import fields_of, parts_of, readers_of

__all__ = [
    "BATCH",
    "Encoded",
    "Exposing",
    "Fetch",
    "Graph",
    "Grid",
    "Initializer",
    "Loss",
    "Node",
    "Part",
    "PartError",
    "SequencePart",
    "SpatialPart",
    "States",
    "VectorPart",
    "fields_of",
    "parts_of",
    "readers_of",
    "require_divisible",
    "require_equal_sizes",
    "states_of",
    "vector_of",
]
