"""Removing features in your own method or metric."""

from .core.coalitions import base_values, drawn_values, drops, players, values

__all__ = ["base_values", "drawn_values", "drops", "players", "values"]
