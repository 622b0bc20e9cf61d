"""Layers and tensor functions that know nothing of experiments. The fast paths live here."""

from runner.nn._additive import additive_energies
from runner.nn._attention import attend
from runner.nn._batched import batched_tensordot, broadcast_index
from runner.nn._cross_entropy import projected_cross_entropy
from runner.nn._discrete import sample_logits, straight_through
from runner.nn._dropout import Dropout
from runner.nn._initializers import get_initializer
from runner.nn._layers import Activation, Block, FeedForward, LayerNorm, dense, sinusoids
from runner.nn._linear import Linear, fixed_weights, linear
from runner.nn._numpy_op import NumpyOp, as_op
from runner.nn._packing import Packing
from runner.nn._recurrent import Cell, Direction, RecurrentLayer
from runner.nn._scan import Scanned, foreach, scan
from runner.nn._shapes import specify_shape
from runner.nn._step import Step
from runner.nn._tanh import tanh
from runner.nn._tensors import lengths_of, masked_softmax, shift_right
from runner.nn._transformer import TransformerAttention

__all__ = [
    "Activation",
    "Block",
    "Cell",
    "Direction",
    "Dropout",
    "FeedForward",
    "LayerNorm",
    "Linear",
    "NumpyOp",
    "Packing",
    "RecurrentLayer",
    "Scanned",
    "Step",
    "TransformerAttention",
    "additive_energies",
    "as_op",
    "attend",
    "batched_tensordot",
    "broadcast_index",
    "dense",
    "fixed_weights",
    "foreach",
    "get_initializer",
    "lengths_of",
    "linear",
    "masked_softmax",
    "projected_cross_entropy",
    "sample_logits",
    "scan",
    "shift_right",
    "sinusoids",
    "specify_shape",
    "straight_through",
    "tanh",
]
