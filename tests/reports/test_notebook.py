import re

import pandas as pd
import torch

import bench


def assert_self_contained(html):
    assert not re.search(r"<(script|style|link)\b| id=|src=\"(?!data:)", html)


def test_a_tables_rows_draw_as_bars(hostile):
    rows = pd.DataFrame(torch.arange(18.0).view(6, 3).numpy(), columns=hostile)
    explanation = bench.Explainer(lambda x: x.sum(axis=1), method="perturbation", baseline=0)(rows)
    several, one = explanation._repr_html_(), explanation[5]._repr_html_()
    assert "The first 4 of 6 rows" in several
    assert re.findall(r"\+\d+\.\d", one) == ["+17.0", "+16.0", "+15.0"]
    assert "is 48 here, and 0 on the reference" in one
    assert "&lt;script&gt;" in one
    assert "No rows" in explanation[:0]._repr_html_()
    assert_self_contained(several)


def test_texts_draw_as_words_and_images_as_maps(reviews, photos):
    model, texts = reviews
    words = bench.Explainer(model, method="perturbation")(texts)[1]._repr_html_()
    assert re.search(r'title="\+1.00"[^>]*>good<', words)
    model, folder, processor = photos
    maps = bench.Explainer(model, method="ig[steps=2]", processor=processor)(folder)[:2]
    assert maps._repr_html_().count("<img") == 4
    assert_self_contained(words + maps._repr_html_())


def test_results_draw_their_verdicts_and_summary(hostile_run):
    html = hostile_run._repr_html_()
    assert html.count("from best</th>") == 2
    assert "Summary of 2 tasks" in html
    assert "@task&lt;b&gt;" in html
    assert_self_contained(html)
