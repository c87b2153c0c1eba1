"""What a method's own work costs, for all the rows of a unit."""

import bench


@bench.metric("cpu_seconds", better="lower", role="cost", reduce="sum", takes="features")
def cpu_seconds(evaluation: bench.Evaluation) -> float:
    """Processor time, with imports and first-call costs warmed away."""
    return evaluation.cost.cpu_seconds


@bench.metric("wall_seconds", better="lower", role="cost", reduce="sum", takes="features")
def wall_seconds(evaluation: bench.Evaluation) -> float:
    """Elapsed time; on a GPU, until the device has finished."""
    return evaluation.cost.wall_seconds


@bench.metric("model_rows", better="lower", role="cost", reduce="sum", takes="features")
def model_rows(evaluation: bench.Evaluation) -> float:
    """Rows passed through the model. Unlike times, this carries over between machines."""
    return evaluation.cost.model_rows


@bench.metric("peak_memory_mb", better="lower", role="cost", reduce="max", takes="features")
def peak_memory_mb(evaluation: bench.Evaluation) -> float:
    """The most memory held during the call, beyond what was held before it."""
    if evaluation.cost.peak_memory_mb is None:
        raise bench.Skip("peak memory is read only on Linux and on a GPU")
    return evaluation.cost.peak_memory_mb
