"""Whether features that the model ignores get no credit (Shapley's null-player axiom)."""

import bench


@bench.metric("dummy_mass", better="lower", needs="dummies", role="informs", takes="features")
def dummy_mass(evaluation: bench.Evaluation) -> float:
    """Share of the absolute attributions that lies on features which the model ignores."""
    attributions, dummies = evaluation.against("dummies")
    size = attributions.abs().double()
    total = size.sum(1)
    return float(((size * dummies.bool()).sum(1) / total.where(total > 0, 1.0)).mean())
