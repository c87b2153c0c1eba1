"""What a run stores. These classes are the stored format: changing one needs a migration."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, model_validator

from bench.core.figures import Figure

FORMAT = 4
OF_ROWS = ("data", "background", "baseline", "target")  # arguments that may be rows themselves

Status = Literal["ok", "skipped", "failed", "timeout"]
Value = tuple[str, str, float]  # unit, metric, value

_TILE_KEYS = {"stones": "dots", "saliency": "values", "marked": "rings", "move": "arrow"}


def _boards_as_tiles(figure: Any) -> Any:
    """Format 1 stored tiles as the kind "boards", in Connect Four's own words."""
    if not isinstance(figure, dict) or figure.get("kind") != "boards":
        return figure
    try:
        records = [{_TILE_KEYS.get(k, k): v for k, v in old.items()} for old in figure["records"]]
    except (AttributeError, KeyError, TypeError):
        return figure  # which is then refused as damaged
    legend = "Black stones are the mover's, and the triangle is the move."
    caption = f"{figure.get('caption', '')} {legend}".strip()
    return figure | {"kind": "tiles", "records": records, "caption": caption}


StoredFigure = Annotated[Figure, BeforeValidator(_boards_as_tiles)]


class Machine(BaseModel, frozen=True):
    """Where a cell ran. Times are comparable only where all of this is equal."""

    processor: str
    threads: int
    device: str = "cpu"

    def __str__(self) -> str:
        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        return f"{self.processor}, {threads}"


class Work(BaseModel, frozen=True):
    """What a round took, by which the next ones are sized.

    seconds, passes: of the part that grows with the rows: a method's call, or the shared scoring.
    setup_seconds, setup_passes: what any round would take again, however few its rows.
    """

    seconds: float = 0.0
    passes: int = 0
    setup_seconds: float = 0.0
    setup_passes: int = 0


class Record(BaseModel):
    """What is stored of one method, or of a task itself, on one seed and in one round.

    rows: how many it covers; 0 before format 4.
    seconds: what its job took, scoring included, once the task was prepared; 0 before format 4.
    importance: global importances, by case.
    zero_rows: by case, the rows whose attributions are all 0 although the output has moved.
    chance_rows: by case, the rows whose features are ordered no better than by chance.
    """

    task: str
    seed: int
    round: int = 0
    rows: int = 0
    seconds: float = 0.0
    work: Work = Work()
    status: Status = "ok"
    reason: str = ""
    values: list[Value] = []
    notes: list[str] = []
    importance: dict[str, list[float]] = {}
    zero_rows: dict[str, list[int]] = {}
    chance_rows: dict[str, list[int]] = {}
    figures: list[StoredFigure] = []

    @property
    def failed(self) -> bool:
        return self.status in ("failed", "timeout")


class CaseInfo(BaseModel):
    """A case's size. unit: the one that its cost counts towards. digest: a hash of its rows.

    kind: as `Problem.kind`.
    below_reference: the texts or images whose output is lower than with every feature removed.
    """

    unit: str
    rows: int
    digest: str
    kind: str = ""
    below_reference: int = 0


class TaskRecord(Record):
    """One seed of a task. `values` are the yardsticks', and `importance` is the reference's.

    procedures: by metric, how its reference was made.
    yardsticks: by metric, what its yardstick is.
    probe: a few of the models' outputs, which tell whether another process has the same cases.
    zeros: what attributions of all zeros score, on the metrics that are errors.
    cases: by name. Empty in a run of format 1.
    overall: the metrics that judge one ranking of the features, and not each row's.
    shareable: the notes that are known to quote none of a user's data.
    """

    facts: list[Value] = []
    feature_names: list[str] = []
    procedures: dict[str, str] = {}
    yardsticks: dict[str, str] = {}
    zeros: list[Value] = []
    probe: list[float] = []
    cases: dict[str, CaseInfo] = {}
    overall: list[str] = []
    shareable: list[str] = []


def same_cases(probe: list[float], other: list[float]) -> bool:
    """Whether two probes differ by no more than rounding. An empty one contradicts nothing."""
    if not (probe and other):
        return True
    allowed = 1e-3 * max(map(abs, probe))
    return len(probe) == len(other) and all(
        abs(a - b) <= allowed for a, b in zip(probe, other, strict=True)
    )


class CellRecord(Record):
    """One method on one seed of a task.

    gaps: by metric, why it has no value.
    curves: by metric.
    top: by case, for a sample of its rows, the indices of the largest absolute attributions.
    on_population: it explained against a whole background, where other methods get a few rows.
    """

    method: str
    machine: Machine | None = None
    gaps: dict[str, str] = {}
    curves: dict[str, list[float]] = {}
    top: dict[str, list[list[int]]] = {}
    on_population: bool = False


class Info(BaseModel):
    """A task, method or metric as it was run. Equal options and fingerprints mean the same one.

    spec: what runs it again. Merged runs may label it "ig (run 2)", and its spec stays "ig".
    """

    name: str
    spec: str = ""
    summary: str = ""
    options: dict[str, Any] = {}
    fingerprint: dict[str, str] = {}


class RowCounts(BaseModel, frozen=True):
    """Of a user's data: how many rows it has, and the most that the run takes.

    in_rounds: the run looks at its verdict after each round, and stops methods that have lost.
    """

    given: int
    most: int
    in_rounds: bool


class TaskInfo(Info):
    metrics: list[str]
    shown: list[str]
    rank_by: str | None
    units: str
    shared_units: bool
    rows: RowCounts | None = None

    @property
    def is_own_model(self) -> bool:
        """Whether `--model` made this task."""
        return "model outputs" in self.fingerprint


class MethodInfo(Info):
    procedure: str | None
    control: bool


class MetricInfo(Info):
    better: Literal["higher", "lower"]
    role: Literal["quality", "decides", "informs", "cost"]
    procedure: str | None


class Manifest(BaseModel):
    """run.json.

    request: what was asked for, from which `--resume` makes the plan again.
    objects: the arguments of a user's model that were given in memory.
    chosen: up to format 3, what a forecast of time chose and left out.
    """

    format: int = FORMAT
    started: str
    command: str
    directory: str
    request: dict[str, Any]
    versions: dict[str, str]
    machine: Machine
    sources: dict[str, str]
    tasks: dict[str, TaskInfo]
    methods: dict[str, MethodInfo]
    metrics: dict[str, MetricInfo]
    cells: list[tuple[str, str, int]]
    objects: list[str] = []
    chosen: dict[str, Any] = {}

    @property
    def listed_rows(self) -> list[str]:
        """The arguments that were given as lists, and so may hold rows of the data."""
        own = self.request.get("own") or {}
        return [name for name in OF_ROWS if isinstance(own.get(name), list)]

    @property
    def unprintable(self) -> list[str]:
        """The arguments that advice names in place of giving their values."""
        return [*self.objects, *self.listed_rows]

    @model_validator(mode="after")
    def _keep_old_defaults(self) -> "Manifest":
        """Up to format 2, a table's reference was 16 rows, and a booster gave probabilities."""
        if self.format < 3 and any(info.is_own_model for info in self.tasks.values()):
            self.request["own"] = {**(self.request.get("own") or {}), "defaults": "0.2"}
        return self

    @model_validator(mode="after")
    def _name_specs(self) -> "Manifest":
        for label, info in (*self.tasks.items(), *self.methods.items(), *self.metrics.items()):
            info.spec = label
        return self
