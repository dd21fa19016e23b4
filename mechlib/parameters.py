"""Check a notebook's parameters, so that a misspelt name or a bad value stops a rerun at once."""

import ast
import dataclasses
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import torch
from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

from mechlib.text import suggest

Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Probability = Annotated[float, Field(ge=0, lt=1)]
T = TypeVar("T")
Some = Annotated[
    tuple[T, ...], Field(min_length=1), AfterValidator(lambda items: tuple(dict.fromkeys(items)))
]
"""One or more values, without repeats."""


class ParameterError(ValueError):
    """A parameter that is unknown or has a bad value."""


@dataclass(frozen=True)
class Common:
    """The parameters of every notebook. A notebook's own dataclass extends this one."""

    preset: Literal["smoke", "laptop", "paper"]
    seed: Annotated[int, Field(ge=0)]
    device: str
    out_dir: Path
    retrain: bool
    full: bool


P = TypeVar("P", bound=Common)


def default_preset() -> str:
    """MECHLIB_PRESET (for nbval, which cannot pass parameters), or "laptop"."""
    return os.environ.get("MECHLIB_PRESET", "laptop")


def check(schema: type[P], namespace: Mapping[str, Any], presets: Mapping[str, Mapping[str, Any]]) -> P:
    """Read `schema`'s fields from a notebook's `globals()`; a value of None takes the preset's."""
    types = get_type_hints(schema, include_extras=True)
    names = [field.name for field in dataclasses.fields(schema)]
    for name in _injected(namespace.get("In", [])):
        if name not in names:
            raise ParameterError(
                f"unknown parameter {name!r}.{suggest(name, names)} Known: {', '.join(names)}"
            )
    preset = presets[_convert("preset", types["preset"], namespace["preset"])]
    values = {name: preset.get(name) if namespace[name] is None else namespace[name] for name in names}
    checked = schema(**{name: _convert(name, types[name], value) for name, value in values.items()})
    _check_device(checked.device)
    return checked


def _injected(cells: Iterable[str]) -> list[str]:
    """The names that papermill set, from the latest run of its injected cell."""
    for source in reversed(list(cells)):
        if source.startswith("# Parameters\n"):
            assignments = [node for node in ast.parse(source).body if isinstance(node, ast.Assign)]
            return [ast.unparse(target) for node in assignments for target in node.targets]
    return []


def _convert(name: str, kind: Any, value: Any) -> Any:
    """papermill passes `-p NAME 7` as a number and `[1,2]` as text, whatever the parameter's type."""
    kinds = _parts(kind)
    if isinstance(value, bool) and bool not in kinds:
        raise ParameterError(f"bad value for {name}: {value!r} is a truth value, which this parameter is not")
    if isinstance(value, int) and kinds & {str, Path} and not kinds & {int, float}:
        value = str(value)
    elif kinds & {tuple, list} and isinstance(value, str | int | float):
        value = [item.strip(" '\"") for item in str(value).strip("[]() ").split(",") if item.strip()]
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]
        hint = suggest(str(problem["input"]), [k for k in kinds if isinstance(k, str)])
        raise ParameterError(f"bad value for {name}: {value!r}. {problem['msg']}.{hint}") from None


def _parts(kind: Any) -> set[Any]:
    """Every type and literal that an annotation mentions."""
    inner = get_args(kind)[:1] if get_origin(kind) is Annotated else get_args(kind)
    return {get_origin(kind) or kind}.union(*map(_parts, inner))


def _check_device(device: str) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ParameterError(f"bad value for device: {device!r}. {str(error).splitlines()[0]}") from None


def as_json(parameters: Common) -> dict[str, Any]:
    """The parameters as JSON values, less `out_dir`: where a report is written is not part of it."""
    values = json.loads(json.dumps(dataclasses.asdict(parameters), default=str))
    return {name: value for name, value in values.items() if name != "out_dir"}
