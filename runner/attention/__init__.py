"""Attention for the recurrent decoder."""

from runner.attention._base import Attended, BaseAttention, Query
from runner.attention._combination import FlatMultiAttention, HierarchicalMultiAttention
from runner.attention._constant import StatefulContext
from runner.attention._coverage import CoverageAttention
from runner.attention._dot_product import MultiHeadAttention, ScaledDotProdAttention
from runner.attention._feed_forward import Attention

__all__ = [
    "Attended",
    "Attention",
    "BaseAttention",
    "CoverageAttention",
    "FlatMultiAttention",
    "HierarchicalMultiAttention",
    "MultiHeadAttention",
    "Query",
    "ScaledDotProdAttention",
    "StatefulContext",
]
