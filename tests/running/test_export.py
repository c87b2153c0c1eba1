import io

import pandas as pd
import pytest
import torch

import bench
from bench.running.export import exported


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_the_table_holds_the_values_in_any_precision(dtype):
    values = torch.tensor([[0.5, -2.0], [3.0, 0.125]], dtype=dtype)
    case = bench.Case("rows", bench.Problem(torch.sum, values), feature_names=["a", "b"])
    table = pd.read_csv(io.BytesIO(exported([(case, bench.Attribution(values))])[".csv"]))
    assert table[["a", "b"]].to_numpy().tolist() == [[0.5, -2.0], [3.0, 0.125]]
