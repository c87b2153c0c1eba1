import numpy as np
import pytest
import shap
from matplotlib import pyplot

import bench

pytestmark = pytest.mark.filterwarnings("ignore:treeshap")


@pytest.fixture(autouse=True)
def no_window():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def labels():
    found = [tick.get_text() for tick in pyplot.gcf().axes[0].get_yticklabels()]
    pyplot.close("all")
    return found


def test_a_table_draws_with_its_own_cells(pipeline, loans):
    explanation = bench.Explainer(pipeline, loans)(loans[:40])
    for one in (explanation.to_shap()[7], explanation[7].to_shap()):
        shap.plots.waterfall(one, show=False)
        assert {"none = job", "46700 = income"} <= set(labels())
    shap.plots.beeswarm(explanation.to_shap(), show=False)
    assert set(labels()) == set(loans)


def test_a_column_of_text_with_missing_cells_scatters(pipeline, loans):
    shap.plots.scatter(bench.Explainer(pipeline, loans)(loans).to_shap()[:, "job"], show=False)
    ticks = {tick.get_text() for tick in pyplot.gcf().axes[0].get_xticklabels()}
    assert ticks == {*loans.job.dropna(), "missing"}


def test_texts_swarm_by_word():
    explainer = bench.Explainer(lambda texts: [2.0 * text.count("good") for text in texts])
    by_word = explainer(["good and good", "not good"]).to_shap(flat=True)
    assert np.allclose(by_word.values, [[4, 0, 0], [2, 0, 0]])
    shap.plots.beeswarm(by_word, show=False)
    assert set(labels()) == {"good", "and", "not"}


@pytest.mark.parametrize("rows", [[0, 1, 3], [3], [3, 3]])
def test_texts_draw(bert, texts, rows):
    explanation = bench.Explainer(bert[0], tokenizer=bert[1])([texts[row] for row in rows])
    assert "food" in shap.plots.text(explanation.to_shap(), display=False)
    for one in (explanation.to_shap()[len(rows) - 1], explanation[-1].to_shap()):
        assert np.allclose(one.values, explanation[-1].values)
        assert "food" in shap.plots.text(one, display=False)
        shap.plots.waterfall(one, show=False)
        assert any("food" in label for label in labels())


def test_images_draw_with_each_value_on_its_patch(cnn, photos):
    explanation = bench.Explainer(cnn[0], processor=cnn[1])(photos[:2])
    maps = explanation.to_shap()
    patches = maps.values.reshape(2, 7, 5, 7, 5, 3).sum((2, 4, 5))
    assert np.allclose(patches.reshape(2, -1), explanation.values, atol=1e-6)
    for drawn, count in ((maps, 2), (explanation[1].to_shap(), 1)):
        shap.plots.image(drawn, show=False)
        assert sum(len(axes.images) for axes in pyplot.gcf().axes) == 3 * count
        pyplot.close("all")
    shap.plots.waterfall(explanation[0].to_shap(flat=True), show=False)
    assert any("patch" in label for label in labels())
    shap.plots.beeswarm(explanation.to_shap(flat=True), show=False)
    assert any("patch" in label for label in labels())
