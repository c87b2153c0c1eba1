"""The records of one task, and what can be read from them without ranking anything."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean

from bench.registry.entries import YARDSTICK
from bench.storage.records import CellRecord, MethodInfo, MetricInfo, Record, TaskInfo, TaskRecord

Unit = tuple[int, str]  # the seed, and the unit's name


@dataclass
class TaskResults:
    """Everything that was stored about one task.

    cells: by method, then seed; None where a cell has not finished.
    prepared: by seed.
    """

    label: str
    info: TaskInfo
    methods: dict[str, MethodInfo]
    metrics: dict[str, MetricInfo]
    cells: dict[str, dict[int, CellRecord | None]] = field(default_factory=dict)
    prepared: dict[int, TaskRecord] = field(default_factory=dict)

    @property
    def control(self) -> str | None:
        """The method that stands for chance: `random`, even where a plugin adds another."""
        controls = [name for name in self.cells if self.methods[name].control]
        return min(controls, key=lambda name: (name != "random", name), default=None)

    def finished(self, method: str) -> list[CellRecord]:
        return [cell for cell in self.cells.get(method, {}).values() if cell is not None]

    def values(self) -> dict[str, dict[str, dict[Unit, float]]]:
        """By metric, method and unit. Seeds that repeat the same units are averaged first."""
        sources: dict[str, list[Record]] = {name: [*self.finished(name)] for name in self.cells}
        sources[YARDSTICK] = [*self.prepared.values()]
        values: dict[str, dict[str, dict[Unit, float]]] = defaultdict(lambda: defaultdict(dict))
        for name, records in sources.items():
            repeats: dict[tuple[str, int, str], list[float]] = defaultdict(list)
            for record in records:
                for unit, metric, value in record.values:
                    shared = self.info.shared_units and self.metrics[metric].role != "cost"
                    repeats[metric, 0 if shared else record.seed, unit].append(value)
            for (metric, seed, unit), found in repeats.items():
                values[metric][name][seed, unit] = fmean(found)
        return values

    def zeros(self, metric: str) -> float | None:
        """What attributions of all zeros score, if the metric is an error."""
        found = [v for record in self.prepared.values() for _, m, v in record.zeros if m == metric]
        return fmean(found) if found else None

    def circular(self, metric: str) -> set[str]:
        """The methods that are the procedure behind the metric or its reference."""
        procedures = {record.procedures.get(metric) for record in self.prepared.values()}
        procedures = (procedures | {self.metrics[metric].procedure}) - {None}
        return {name for name in self.cells if self.methods[name].procedure in procedures}

    def is_overall(self, metric: str) -> bool:
        """Whether the metric judges one ranking of the features, and not each row's."""
        return any(metric in record.overall for record in self.prepared.values())

    def rows_by_unit(self) -> dict[Unit, int]:
        """How many rows each stored cost is for."""
        rows: dict[Unit, int] = defaultdict(int)
        for seed, record in self.prepared.items():
            for case in record.cases.values():
                rows[seed, case.unit] += case.rows
        return dict(rows)

    def tops(self, method: str) -> dict[tuple[int, str], list[list[int]]]:
        """By seed and case, the top features of a sample of its rows."""
        cells = self.finished(method)
        return {(cell.seed, case): rows for cell in cells for case, rows in cell.top.items()}

    def bad_rows(self) -> dict[str, float]:
        """By method, the share of rows that are all zeros or no better than chance.

        Where even the yardstick does not beat chance, as on a row that equals its baseline, there
        is no order to find, and only zeros count.
        """
        shares = {}
        for method in self.cells:
            bad = rows = 0
            for cell in self.finished(method):
                task = self.prepared.get(cell.seed)
                for case, zero in cell.zero_rows.items():
                    if task is None or case not in task.cases:
                        continue
                    chance = set(cell.chance_rows.get(case, ()))
                    bad += len(chance.difference(task.chance_rows.get(case, ())).union(zero))
                    rows += task.cases[case].rows
            if rows:
                shares[method] = bad / rows
        return shares
