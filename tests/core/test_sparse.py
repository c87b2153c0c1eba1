"""A sparse matrix gives what its dense copy does, without ever being as wide."""

import numpy as np
import pytest
import scipy.sparse
import torch
from sklearn.ensemble import RandomForestClassifier

import bench
from bench.subjects.tables.model import TableModel

ROWS = scipy.sparse.random(60, 30, 0.2, format="csr", random_state=0)
MODEL = RandomForestClassifier(5, random_state=0).fit(ROWS, np.arange(60) % 3)


@pytest.mark.parametrize("groups", [None, np.arange(30) // 4])
@pytest.mark.parametrize("method", ["shapley-exact", "perturbation", "shapley-gp[budget=40]"])
def test_sparse_rows_equal_dense_ones(method, groups, monkeypatch):
    widths, on_cells = [], TableModel.on_cells

    def watched(self, cells, columns):
        widths.append(cells.shape[1])
        return on_cells(self, cells, columns)

    monkeypatch.setattr(TableModel, "on_cells", watched)
    dense = bench.explain(MODEL, ROWS[:9].toarray(), method, baseline=0, groups=groups)
    assert not widths
    torch.testing.assert_close(bench.explain(MODEL, ROWS[:9], method, groups=groups), dense)
    assert 0 < max(widths) <= ROWS[:9].getnnz(1).max()
