"""Attributions as files: safetensors always, and CSV where the rows are a table."""

import csv
import io
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from bench.core.case import Case, unlike
from bench.core.problem import Attribution
from bench.storage.files import csv_text, write


def exported(answers: list[tuple[Case, Attribution]]) -> dict[str, bytes]:
    """The files' contents, by suffix. Each answer goes with the reference that it is against."""
    tensors = {}
    for case, answer in answers:
        problem = case.problem
        background = problem.population if answer.on_population else problem.background
        parts = {
            "attributions": answer.values,
            "inputs": case.problem.inputs,
            "baseline": None if problem.averaged else problem.baseline,
            "background": background if problem.averaged else None,
            "groups": case.problem.groups,
            "targets": case.targets,
            "rows": case.row_numbers,
        }
        for name, part in parts.items():
            if part is not None:
                tensors[f"{case.name}/{name}"] = part.cpu().contiguous().clone()
    files = {".safetensors": safetensors.torch.save(tensors)}
    layouts = {(one.values.shape[1:], tuple(case.feature_names or ())) for case, one in answers}
    if len(layouts) == 1 and answers[0][1].values.ndim == 2:
        files[".csv"] = _table([(case, one.values) for case, one in answers]).encode()
    return files


def add(file: Path, content: bytes, *, later: bool) -> None:
    """Write one of those files. A `later` round's case joins those that are there."""
    if not later or not file.exists():
        write(file, content)
    elif file.suffix == ".csv":
        old, new = (
            list(csv.reader(io.StringIO(part.decode(), "")))
            for part in (file.read_bytes(), content)
        )
        # Texts of another round have another number of columns.
        header, joined = max(old[0], new[0], key=len), io.StringIO()
        lines = [*(line for line in old[1:] if line[0] != new[1][0]), *new[1:]]
        lines = [header, *sorted(lines, key=lambda line: int(line[1]))]  # by row
        csv.writer(joined, lineterminator="\n").writerows(lines)
        write(file, joined.getvalue())
    else:
        tensors = safetensors.torch.load(file.read_bytes()) | safetensors.torch.load(content)
        write(file, safetensors.torch.save(tensors))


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
