"""Attention for the recurrent decoder."""

from runner.attention._base import Attended, BaseAttention, Query
from runner.attention._feed_forward import Attention

__all__ = ["Attended", "Attention", "BaseAttention", "Query"]
