"""Attention for the recurrent decoder."""

from runner.attention._base import BaseAttention
from runner.attention._combination import FlatMultiAttention, HierarchicalMultiAttention
from runner.attention._constant import StatefulContext
from runner.attention._coverage import CoverageAttention
from runner.attention._dot_product import MultiHeadAttention, ScaledDotProdAttention
from runner.attention._feed_forward import Attention

__all__ = [
    "Attention",
    "BaseAttention",
    "CoverageAttention",
    "FlatMultiAttention",
    "HierarchicalMultiAttention",
    "MultiHeadAttention",
    "ScaledDotProdAttention",
    "StatefulContext",
]
