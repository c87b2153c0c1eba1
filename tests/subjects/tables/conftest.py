import io

import numpy as np
import pandas as pd
import pytest

from bench.subjects.tables.adapting import adapt


@pytest.fixture
def people():
    """A table of every common type, whose categories are not in sorted order."""
    rng, rows = np.random.default_rng(0), 240
    return pd.DataFrame(
        {
            "age in years": rng.normal(40, 10, rows).round(1),
            "visits": rng.integers(0, 9, rows),
            "member": rng.random(rows) < 0.5,
            "town": pd.Categorical(
                rng.choice(["York", "Bath", "Ely"], rows), ["York", "Ely", "Bath"]
            ),
            "plan": pd.Categorical(rng.choice([30, 10, 20], rows), [30, 10, 20]),
            "size": pd.Categorical(
                rng.choice(["S", "M", "L"], rows), ["S", "M", "L"], ordered=True
            ),
        }
    )


@pytest.fixture
def score(people):
    """A number to which every column of `people` matters."""
    numbers = (people["age in years"] - 40) / 10 + people.visits / 4 + people.member
    categories = 2 * (people.town == "Ely") - 2 * (people.plan == 10) + people["size"].cat.codes
    return (numbers + categories - 2.5).to_numpy()


@pytest.fixture
def through_csv():
    def read_back(frame, **options):
        return pd.read_csv(io.StringIO(frame.to_csv(index=False)), **options)

    return read_back


@pytest.fixture
def agrees():
    """agrees(model, rows, expected): check the adapted model's outputs, and return it."""

    def check(model, rows, expected, output=None, **options):
        adapted = adapt(model, rows, output, **options)
        found = adapted(adapted.encode(rows)).numpy()
        expected = np.asarray(expected, dtype=float).reshape(len(found), -1)
        assert expected.std(0).min() > 0
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
        np.testing.assert_allclose(adapted.own_answer(rows), expected, rtol=1e-5, atol=1e-6)
        return adapted

    return check
