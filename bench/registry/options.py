"""A plugin's options: its keyword-only parameters, checked against their annotations."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Annotated, Any, get_type_hints

from pydantic import Field, PydanticSchemaGenerationError, TypeAdapter, ValidationError

from bench.errors import UsageError

Count = Annotated[int, Field(ge=1)]
"""The annotation for an option that is a whole number, at least 1."""

Share = Annotated[float, Field(gt=0, lt=1)]

REQUIRED = inspect.Parameter.empty
_WORDS = {"true": True, "false": False, "none": None}


@dataclass(frozen=True)
class Option:
    default: Any
    annotation: Any
    group: str | None = None


def options_of(function: Callable[..., Any]) -> dict[str, Option]:
    """By name. A parameter whose default is a dataclass stands for that dataclass's fields."""
    found: dict[str, Option] = {}
    hints = _hints(function)
    for name, parameter in inspect.signature(function).parameters.items():
        default = parameter.default
        if parameter.kind is not parameter.KEYWORD_ONLY:
            continue
        if is_dataclass(default):
            inner = _hints(type(default))
            for part in fields(default):
                found[part.name] = Option(getattr(default, part.name), inner.get(part.name), name)
        else:
            found[name] = Option(default, hints.get(name))
    return found


def _hints(owner: Any) -> dict[str, Any]:
    try:
        return get_type_hints(owner, include_extras=True)
    except (NameError, TypeError):  # annotations that only a type checker can resolve
        return {}


def arguments(
    function: Callable[..., Any], options: Mapping[str, Option], values: Mapping[str, Any]
) -> dict[str, Any]:
    """The keyword arguments that give `function` these option values."""
    result: dict[str, Any] = {}
    for name, value in values.items():
        if (group := options[name].group) is None:
            result[name] = value
        else:
            so_far = result.get(group) or inspect.signature(function).parameters[group].default
            result[group] = replace(so_far, **{name: value})
    return result


def convert(text: str, option: Option) -> Any:
    """The value that `text` stands for. Raises UsageError with what was expected."""
    quoted = text[0] in "'\""
    literal = text[1:-1] if quoted else _literal(text)
    annotation = option.annotation
    if annotation is None:
        plain = isinstance(option.default, bool | str)
        annotation = type(option.default) if plain else Any
        if isinstance(option.default, int | float) and not plain:
            annotation = int | float
    try:
        adapter = TypeAdapter(annotation)
    except PydanticSchemaGenerationError:
        raise UsageError("this option cannot be set from text") from None
    with suppress(ValidationError):
        return adapter.validate_python(literal, strict=True)
    try:
        value = adapter.validate_python(literal if quoted else text)
    except ValidationError as error:
        for problem in error.errors():
            if isinstance(own := problem.get("ctx", {}).get("error"), ValueError):
                raise UsageError(str(own)) from None  # from the option's own validator
        wanted = (problem["msg"].split(", unable")[0] for problem in error.errors())
        message = " or ".join(dict.fromkeys(w.removeprefix("Input should be ") for w in wanted))
        raise UsageError(f"expected {message}") from None
    if isinstance(value, float) and not math.isfinite(value):
        raise UsageError("expected a finite number")
    return value


def _literal(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for number in (int, float):
        with suppress(ValueError):
            if math.isfinite(value := number(text)):
                return value
    return text


def spell(value: Any) -> str:
    """A value as a spec writes it; `convert` reads it back."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    text = str(getattr(value, "value", value))
    if isinstance(value, int | float):
        return text
    if text and _literal(text) == text and not set(text) & set("[],='\" "):
        return text
    return f'"{text}"' if "'" in text else f"'{text}'"
