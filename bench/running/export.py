"""Attributions as files: safetensors always, and CSV where the rows are a table."""

import safetensors.torch
import torch
from torch import Tensor

from bench.core.case import Case
from bench.storage.files import csv_text


def exported(answers: list[tuple[Case, Tensor]]) -> dict[str, bytes]:
    """The files' contents, by suffix."""
    tensors = {}
    for case, values in answers:
        parts = {
            "attributions": values,
            "inputs": case.problem.inputs,
            "baseline": case.problem.baseline,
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
        frame = pd.DataFrame(values.cpu().numpy(), columns=list(case.feature_names or ()) or None)
        rows = torch.arange(len(values)) if case.row_numbers is None else case.row_numbers
        frame.insert(0, "row", rows.tolist(), allow_duplicates=True)
        frame.insert(0, "case", case.name, allow_duplicates=True)
        frames.append(frame)
    return csv_text(pd.concat(frames))
