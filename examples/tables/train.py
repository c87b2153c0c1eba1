"""Fits a pipeline to raw.csv, and saves it as pipeline.joblib in the working folder.

raw.csv holds 600 made-up loan applications, with text and missing cells. Its label says who paid
late, and was drawn by chance from the arrears, the amount over the income, the job and the home.
"""

from pathlib import Path

import joblib
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

rows = pd.read_csv(Path(__file__).with_name("raw.csv"))
labels = rows.pop("label")
texts = (OneHotEncoder(sparse_output=False), ["job", "home", "purpose"])
pipeline = make_pipeline(
    make_column_transformer(texts, remainder="passthrough"),
    HistGradientBoostingClassifier(max_iter=40, max_depth=3, random_state=0),
)
joblib.dump(pipeline.fit(rows, labels), "pipeline.joblib")
