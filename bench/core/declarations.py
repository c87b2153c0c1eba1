"""What a method or metric declares. It imports no torch, so that registering needs none."""

from typing import Literal

Returns = Literal["contributions", "sensitivities", "mask"]
"""Contributions add up to a change in output. Sensitivities and masks do not."""

Takes = Literal["numbers", "rows", "features"]
"""How much of a problem it deals with itself. The core does the rest.

numbers: rows of one target, one baseline at a time, real numbers, and no groups.
rows: the same, but with all targets at once, since it keeps rows with their model.
features: the whole problem, with its groups, its reference and any categories.
"""
