"""A user's model, set up once to explain any rows of one kind."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.core.case import Case
from bench.core.models import call
from bench.core.seeding import seeded
from bench.errors import UsageError, describe

from .options import Options
from .targets import Outputs


class Subject(ABC):
    """Building one is deterministic: a worker builds its own from the same model, rows and options.

    outputs: what the model returns.
    reference: what a removed feature becomes, in words that follow "the reference is".
    notes: what was left out or assumed, for reports.
    picks: for `Options.picks`, where the reference was chosen among rows.
    precision: as the options give it.
    """

    outputs: Outputs
    reference: str
    notes: list[str]
    picks: tuple[int, ...] | None = None
    precision: str | None = None

    @abstractmethod
    def case(self, rows: Any, positions: Tensor | None = None) -> Case:
        """The user's `rows` as a case without targets, whose model returns (rows, outputs).

        The model is the subject's own, never copied here. `positions` are the rows' places in the
        user's data, for messages.
        """

    def prepared(self, rows: Any, options: Options) -> Any:
        """Rows that a user gives in memory, in the form that `case` takes."""
        return rows

    def cells(self, rows: Any) -> np.ndarray | None:
        """For a table, (rows, features): each feature's value as the user gave it."""
        return None

    def aimed(self, rows: Any, target: Any, positions: Tensor | None = None) -> tuple[Case, Tensor]:
        """The case with each row's target, and the model's output (rows,) for it."""
        case = self.case(rows, positions)
        count, device = len(case.problem.inputs), case.problem.inputs.device
        positions = torch.arange(count) if positions is None else positions
        targets = self.outputs.columns(target, count)
        found, largest = [], []
        for start, part in zip(
            range(0, count, case.problem.batch_rows), case.problem.chunks(), strict=True
        ):
            try:
                with seeded(0), torch.no_grad():  # noise must not move the user's random state
                    outputs = call(part.model, part.inputs.clone()).reshape(len(part.inputs), -1)
            except UsageError:
                raise
            except Exception as error:
                self.explain_failure(part.inputs, positions[start : start + len(part.inputs)])
                raise UsageError(f"the model fails on the data: {describe(error)}") from error
            if targets is None:
                value, column = outputs.max(1)
                largest.append(column)
            else:
                column = targets[start : start + len(outputs)].to(device)
                value = outputs.gather(1, column[:, None])[:, 0]
            found.append(value)
        values = torch.cat(found)
        if not values.isfinite().all():
            row = int(values.isfinite().logical_not().nonzero()[0])
            self.explain_failure(case.problem.inputs[row : row + 1], positions[row : row + 1])
            raise UsageError(
                f"the model returns NaN or infinity for row {int(positions[row])} (counting from 0)"
            )
        targets = torch.cat(largest) if targets is None else targets.to(device)
        aimed = replace(
            case,
            targets=None if self.outputs.count == 1 else targets,
            target_names=self.outputs.names,
            row_numbers=positions.to(device),
        )
        return aimed, values

    def explain_failure(self, inputs: Tensor, positions: Tensor) -> None:
        """The model fails on these inputs. Raise an error that names the cell, if possible."""
        return None
