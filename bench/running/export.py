"""Attributions as files: safetensors always, and CSV where the rows are a table."""

import safetensors.torch
import torch
from torch import Tensor

from bench.core.case import Case, unlike
from bench.storage.files import csv_text


def exported(answers: list[tuple[Case, Tensor]]) -> dict[str, bytes]:
    """The files' contents, by suffix."""
    tensors = {}
    for case, values in answers:
        parts = {
            "attributions": values,
            "inputs": case.problem.inputs,
            "baseline": case.problem.baseline,
            "background": case.problem.background if case.problem.averaged else None,
            "groups": case.problem.groups,
            "targets": case.targets,
            "rows": case.row_numbers,
        }
        for name, part in parts.items():
            if part is not None:
                tensors[f"{case.name}/{name}"] = part.cpu().contiguous().clone()
    files = {".safetensors": safetensors.torch.save(tensors)}
    layouts = {(values.shape[1:], tuple(case.feature_names or ())) for case, values in answers}
    if len(layouts) == 1 and answers[0][1].ndim == 2:
        files[".csv"] = _table(answers).encode()
    return files


def _table(answers: list[tuple[Case, Tensor]]) -> str:
    import pandas as pd

    frames = []
    for case, values in answers:
        labels = case.labels()
        ours = {
            unlike("case", labels): case.name,
            **labels,
            unlike("target", labels): _targets(case),
        }
        about = pd.DataFrame(ours)
        names = list(case.feature_names or ()) or None
        numbers = values.float() if values.dtype == torch.bfloat16 else values  # NumPy lacks it
        by_feature = pd.DataFrame(numbers.cpu().numpy(), columns=names)
        frames.append(pd.concat([about, by_feature], axis=1))
    return csv_text(pd.concat(frames))


def _targets(case: Case) -> list[str | int] | None:
    """Each row's class or output. A model with one output has none."""
    if case.targets is None:
        return None
    return [case.target_names[at] if case.target_names else at for at in case.targets.tolist()]
