"""Removing features in your own method or metric."""

from .core.coalitions import drawn_values, drops, values

__all__ = ["drawn_values", "drops", "values"]
