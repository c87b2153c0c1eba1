"""What a user may say about their own model and data. Nothing here needs torch."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from math import inf
from numbers import Integral
from typing import Any, Literal, Self

from bench.errors import UsageError, unknown

_CHOICES = {
    "output": ("probability", "margin", "prediction"),
    "precision": ("float32", "tf32", "bfloat16"),
    "defaults": ("0.2",),
}
_LEAST = {"rows": 2, "batch": 1, "passes": 1}


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def is_file(value: Any) -> bool:
    return is_path(value) and os.path.isfile(value)  # noqa: PTH113 (Path's raises on a long word)


def _names(given: Any) -> list[str]:
    return [str(name) for name in ([given] if isinstance(given, str | Integral) else given)]


def check_device(device: object) -> None:
    name = str(device)
    if name.startswith("mps"):
        raise UsageError("the device mps lacks the float64 that scores need; use the device cpu")
    if name.startswith("cuda:"):
        raise UsageError(
            f"for {name}, give the device cuda and set CUDA_VISIBLE_DEVICES={name[5:]}"
        )
    if name not in ("cpu", "cuda"):
        raise unknown("device", name, ("cpu", "cuda"))


@dataclass(frozen=True)
class Options:
    """The options of `run` and `explain`; docs/own-model.md describes each.

    baseline, background: as given or, in a recipe, with files read into a `Sample`.
    group: "NAME=PATTERN" texts, or "auto". groups: patterns by name, or integers in a row's shape.
    device: where the model is to run; by default, where it is.
    defaults: "0.2" for the reference and the output of that release, as its stored runs have them.
    """

    target: Any = None
    baseline: Any = None
    background: Any = None
    drop: str | int | Sequence[Any] = ()
    id: str | int | None = None
    as_text: str | int | Sequence[Any] = ()
    rows: int | None = None
    time: float | None = None
    passes: int | None = None
    shape: str | Sequence[int] | None = None
    by: str | None = None
    fixed: str | int | None = None
    prompt: str | None = None
    group: str | Sequence[str] = ()
    groups: Any = None
    output: Literal["probability", "margin", "prediction"] | None = None
    batch: int | None = None
    precision: Literal["float32", "tf32", "bfloat16"] | None = None
    device: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    tokenizer: Any = None
    processor: Any = None
    defaults: Literal["0.2"] | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any], others: Sequence[str] = ()) -> Self:
        """From keywords. `others` are the caller's own, to suggest for a misspelt one."""
        known = [part.name for part in fields(cls)]
        for name in given:
            if name not in known:
                raise unknown("argument", name, [*known, *others])
        return cls(**{name: value for name, value in given.items() if value is not None})

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) is not None and value not in choices:
                raise unknown(name, str(value), choices)
        if self.device is not None:
            check_device(self.device)
            object.__setattr__(self, "device", str(self.device))  # it may be a torch.device
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is not None and (not isinstance(value, Integral) or int(value) < least):
                raise UsageError(f"{name} must be a whole number, at least {least}, not {value!r}")
        if self.time is not None and not (
            isinstance(self.time, int | float) and 0 < self.time < inf
        ):
            raise UsageError(f"time must be a number of seconds above 0, not {self.time!r}")
        if self.time is not None and self.passes is not None:
            raise UsageError("give time or passes as the limit, not both")
        if not isinstance(self.by, str | None):
            raise UsageError(f'by must be text, such as "axis:1" or "word", not {self.by!r}')
        if not isinstance(self.id, str | Integral | None):
            raise UsageError(f"id must name one column, not {type(self.id).__name__}")
        if not isinstance(self.prompt, str | None):
            raise UsageError(f"prompt must be text, not {type(self.prompt).__name__}")
        if isinstance(self.shape, Integral):
            raise UsageError(f"shape must be several numbers, such as (1, 8, 8), not {self.shape}")
        if self.group and self.groups is not None:
            raise UsageError("give group or groups, not both")
        if self.sample_size == 0:
            raise UsageError(
                f"write the baseline as sample:N, with at least 1 row, not {self.baseline!r}"
            )

    @property
    def dropped(self) -> list[str]:
        return _names(self.drop)

    @property
    def text_columns(self) -> list[str]:
        return _names(self.as_text)

    @property
    def id_column(self) -> str | None:
        return None if self.id is None else str(self.id)

    @property
    def scale(self) -> Literal["probability", "margin"] | None:
        """The output, for a network or a function, whose prediction is what it returns."""
        return None if self.output == "prediction" else self.output

    @property
    def named_groups(self) -> list[str]:
        """The texts of `group`, but for "auto"."""
        return [text for text in _names(self.group) if text.strip().lower() != "auto"]

    @property
    def groups_related(self) -> bool:
        """Whether `group` holds "auto"."""
        return len(self.named_groups) < len(_names(self.group))

    @property
    def word(self) -> str | None:
        """The baseline, where it is a word such as "mean". That of "sample:N" is "sample"."""
        word = self.baseline.strip().lower() if isinstance(self.baseline, str) else None
        return "sample" if word and word.startswith("sample:") else word

    @property
    def sample_size(self) -> int | None:
        """N, where the baseline is "sample:N"."""
        if self.word != "sample" or ":" not in self.baseline:
            return None
        number = self.baseline.partition(":")[2].strip()
        return int(number) if number.isdecimal() else 0

    @property
    def wants_population(self) -> bool:
        """Whether a table's reference is all its rows, or a sample:N of them all."""
        is_sample = self.baseline is None or self.word == "sample"
        return is_sample and self.shape is None and self.defaults is None

    def refuse(self, kind: str, *names: str) -> None:
        """Options that mean nothing for this kind of data are refused, never ignored."""
        for name in names:
            value = getattr(self, name)
            if value is not None and not (isinstance(value, tuple | list) and not value):
                raise UsageError(f"the option {name} does not apply to {kind}")

    def refuse_gpu(self, kind: str) -> None:
        if self.device == "cuda":
            raise UsageError(f"the device cuda does not apply to {kind}; leave the option out")
