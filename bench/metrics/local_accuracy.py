"""Whether attributions add up to the change in output (Lundberg and Lee 2017).

Sharing the change out evenly would score 0, so these inform a verdict and never decide it.
"""

from torch import Tensor

import bench


@bench.metric(
    "local_accuracy",
    better="lower",
    needs="contributions",
    per_row=True,
    role="informs",
    error=True,
    takes="features",
)
def local_accuracy(evaluation: bench.Evaluation) -> Tensor:
    """Mean violation: |sum of attributions − (f(x) − base value)|."""
    total = evaluation.attributions.flatten(1).double().sum(1)
    return (total - (evaluation.output.double() - evaluation.base_value.double())).abs()


@bench.metric(
    "local_accuracy_max",
    better="lower",
    needs="contributions",
    per_row=True,
    reduce="max",
    role="informs",
    error=True,
    takes="features",
)
def local_accuracy_max(evaluation: bench.Evaluation) -> Tensor:
    """Largest violation of local accuracy in any row."""
    return local_accuracy(evaluation)
