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


@bench.metric(
    "top_reasons",
    better="higher",
    needs="shapley",
    reference=reference,
    role="informs",
    takes="features",
)
def top_reasons(evaluation: bench.Evaluation) -> float:
    """Share of rows whose three largest attributions, with their signs, are the Shapley values'."""
    found, known = (values.double() for values in evaluation.against("shapley"))
    top = min(3, found.shape[1])
    chosen = found.abs().topk(top).indices
    # By their sum, so that any of several equal reasons is right.
    named = (known * found.sign()).gather(1, chosen).sum(1)
    return float((named >= (1 - 1e-6) * known.abs().topk(top).values.sum(1)).double().mean())
