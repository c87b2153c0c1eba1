"""The compiled loops. Importing any of these modules imports numba.

Rows reach a kernel as (columns, rows) float64, and values leave it as (players, rows).
Given a result (players, players, rows), `tables` and `joints` add each pair's Shapley interaction
index in place of the values, once, below the diagonal.
"""
