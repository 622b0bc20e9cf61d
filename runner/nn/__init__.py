"""Layers and tensor functions that know nothing of experiments. The fast paths live here."""

from runner.nn._additive import additive_energies
from runner.nn._attention import MultiHeadProjections, attend, visible
from runner.nn._batched import batched_tensordot, broadcast_index
from runner.nn._cross_entropy import projected_cross_entropy
from runner.nn._discrete import sample_logits, straight_through
from runner.nn._dropout import Dropout
from runner.nn._initializers import get_initializer
from runner.nn._layers import (
    Activation,
    Block,
    FeedForward,
    LayerNorm,
    Perceptron,
    dense,
    embedding_table,
    sinusoids,
)
from runner.nn._linear import Linear, fixed_weights, linear
from runner.nn._numpy_op import NumpyOp, as_op
from runner.nn._packing import Packing
from runner.nn._recurrence import Recurrence
from runner.nn._recurrent import Cell, Direction, RecurrentLayer, recurrent_cell
from runner.nn._scan import LazyTensors, Scanned, foreach, scan
from runner.nn._shapes import specify_shape
from runner.nn._step import Step, StepLayer
from runner.nn._tanh import tanh
from runner.nn._tensors import compute_dtype, lengths_of, map_tensors, masked_softmax, shift_right
from runner.nn._top import top_scores
from runner.nn._transformer import KeysValues, Remembered, TransformerAttention

__all__ = [
    "Activation",
    "Block",
    "Cell",
    "Direction",
    "Dropout",
    "FeedForward",
    "KeysValues",
    "LayerNorm",
    "LazyTensors",
    "Linear",
    "MultiHeadProjections",
    "NumpyOp",
    "Packing",
    "Perceptron",
    "Recurrence",
    "RecurrentLayer",
    "Remembered",
    "Scanned",
    "Step",
    "StepLayer",
    "TransformerAttention",
    "additive_energies",
    "as_op",
    "attend",
    "batched_tensordot",
    "broadcast_index",
    "compute_dtype",
    "dense",
    "embedding_table",
    "fixed_weights",
    "foreach",
    "get_initializer",
    "lengths_of",
    "linear",
    "map_tensors",
    "masked_softmax",
    "projected_cross_entropy",
    "recurrent_cell",
    "sample_logits",
    "scan",
    "shift_right",
    "sinusoids",
    "specify_shape",
    "straight_through",
    "tanh",
    "top_scores",
    "visible",
]
