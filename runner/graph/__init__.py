"""Parts, the values that pass between them, and the graph that runs them."""

from runner.graph._exposing import Exposing
from runner.graph._graph import Graph
from runner.graph._kinds import SequencePart, SpatialPart, VectorPart
from runner.graph._part import Fetch, Initializer, Node, Part
from runner.graph._values import Encoded, Grid, Loss, States, states_of, vector_of

__all__ = [
    "Encoded",
    "Exposing",
    "Fetch",
    "Graph",
    "Grid",
    "Initializer",
    "Loss",
    "Node",
    "Part",
    "SequencePart",
    "SpatialPart",
    "States",
    "VectorPart",
    "states_of",
    "vector_of",
]
