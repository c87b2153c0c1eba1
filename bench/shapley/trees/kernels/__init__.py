"""The compiled loops. Importing any of these modules imports numba.

Rows reach a kernel as (columns, rows) float64, and values leave it as (players, rows).
"""
