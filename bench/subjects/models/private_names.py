"""The private names that we use of transformers, statsmodels and onnxruntime."""

from pathlib import Path
from typing import Any


def tokenizer_settings(pipeline: Any) -> dict[str, Any]:
    """What a pipeline of transformers was told about its inputs."""
    return dict(pipeline._preprocess_params)


def function_to_apply(pipeline: Any) -> Any:
    """What a classifying pipeline was told to make of its logits, or None."""
    return pipeline._postprocess_params.get("function_to_apply")


def multinomial_classes(model: Any) -> list[Any]:
    """The labels of statsmodels' MNLogit."""
    return list(model._ynames_map.values())


def design_matrix(results: Any, rows: Any) -> Any:
    """What the formula of a result of statsmodels makes of a DataFrame."""
    return results._transform_predict_exog(rows)[0]


def graph_of(session: Any) -> bytes | Path:
    """What an InferenceSession was made from."""
    return session._model_bytes or Path(session._model_path)
