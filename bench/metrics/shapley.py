"""How far attributions are from the Shapley values for the same reference."""

import bench
from bench.shapley.reference import reference


# The reference names its own procedure, since a task may give one that was made otherwise.
@bench.metric(
    "shapley_error",
    better="lower",
    error=True,
    needs=("shapley", "contributions"),
    reference=reference,
    takes="features",
)
def shapley_error(evaluation: bench.Evaluation) -> float:
    """Relative squared error against Shapley values φ: Σ‖a − φ‖² / Σ‖φ‖² on a sample of rows."""
    found, known = (values.double() for values in evaluation.against("shapley"))
    size = float(known.square().sum())
    if size == 0:
        raise bench.Skip("the Shapley values of the sampled rows are all 0")
    return float((found - known).square().sum()) / size
