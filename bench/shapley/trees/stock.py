"""SHAP's own TreeExplainer, for comparison."""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from bench.core.problem import Attribution, Problem
from bench.errors import Skip, describe

from .. import steps
from .explaining import BY_PATHS, rescaling_note, targets_of
from .links import SOFTMAX, centred
from .reading import Reading, reading_of


def tree_explainer(problem: Problem, paths: bool) -> Attribution:
    """SHAP explains the last step's columns. Their values are summed by feature."""
    reading = reading_of(problem)
    if reading.rescaled and (paths or problem.adapter.output != "probability"):
        raise Skip("SHAP's TreeExplainer gives only the margin here; leave out stock=true")
    if not paths and len(problem.reference) > 1:
        raise Skip("SHAP's TreeExplainer takes one reference for all rows")
    try:
        by_column, bases = _by_column(problem, reading, paths)
    except Exception as error:  # SHAP refuses many models, each in a way of its own
        raise Skip(f"SHAP's TreeExplainer cannot explain this model: {describe(error)}") from None
    outputs = problem.outputs(problem.inputs).cpu().numpy()
    if mismatch := reading.mismatch(bases + by_column.sum(1), outputs):
        raise Skip(f"SHAP misses the output: its values add up to {mismatch}; drop stock=true")

    origins = reading.step_origins
    summed = torch.zeros_like(problem.inputs).index_add_(
        1, torch.from_numpy(origins), torch.from_numpy(by_column).to(problem.inputs)
    )
    notes = [BY_PATHS] if paths else []
    if reading.rescaled:
        notes.append(rescaling_note(problem))
    if problem.features < problem.width or len(set(origins)) < len(origins):
        notes.append("values are sums over a feature's columns, and not the feature's exact value")
    return Attribution(problem.by_feature(summed), torch.from_numpy(bases), tuple(notes))


def _by_column(problem: Problem, reading: Reading, paths: bool) -> tuple[np.ndarray, np.ndarray]:
    import shap

    def table(rows: Tensor) -> Any:
        made = steps.transform(reading.steps, problem.adapter.given(rows))
        return made.toarray() if sparse.issparse(made) else made

    background = None
    if not paths:  # left to itself, SHAP would thin the background to 100 rows
        rows = problem.reference[0]
        background = shap.maskers.Independent(table(rows), max_samples=len(rows))
    explainer = shap.TreeExplainer(
        steps.unwrap(problem.original)[1],
        background,
        model_output="probability" if reading.rescaled else "raw",
        feature_perturbation="tree_path_dependent" if paths else "interventional",
    )
    found = explainer.shap_values(table(problem.inputs), check_additivity=False)
    found, bases = np.atleast_3d(found).astype(np.float64), np.ravel(explainer.expected_value)
    if reading.mirrored and found.shape[2] == 1:
        found = np.concatenate([-found, found], axis=2)
        bases = np.array([1 - bases[0] if reading.rescaled else -bases[0], bases[0]])
    if problem.adapter.predictor.source is not None and reading.forest.link is SOFTMAX:
        found, bases = centred(found), centred(bases)
    targets = targets_of(problem)
    return found[np.arange(len(targets)), :, targets], bases[targets].astype(np.float64)
