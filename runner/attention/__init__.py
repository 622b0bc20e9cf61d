"""Attention for the recurrent decoder."""

from runner.attention._base import Attended, BaseAttention, Query
from runner.attention._combination import FlatMultiAttention, HierarchicalMultiAttention
from runner.attention._single import (
    Attention,
    CoverageAttention,
    MultiHeadAttention,
    ScaledDotProdAttention,
    StatefulContext,
)

# What users may name. The other imports above are for runner's own packages.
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
