"""A run's config, and the key that it is stored under."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from torch import Tensor

from mechlib.files import digest
from mechlib.training import Job


@dataclass(frozen=True)
class Result:
    """What a run computes. `metrics` are JSON values; `weights` are stored only when asked for."""

    metrics: dict[str, Any]
    arrays: Mapping[str, Tensor] = field(default_factory=dict)
    weights: Mapping[str, Tensor] = field(default_factory=dict)


class Config(Protocol):
    """A frozen dataclass that defines an experiment wholly, and nothing about where it executes.

    Its fields hold JSON values, tuples, other dataclasses, or inputs with a `name` and a content
    `fingerprint` (a group, a corpus). `str(config)` names the run to a reader.
    """

    kind: ClassVar[str]

    def compute(self, job: Job) -> Result: ...


def added(absent: Any, **settings: Any) -> Any:
    """Declare a field that stored runs predate: `absent` is the value that they in effect had.

    At that value the field stays out of the key, so those runs are still found. Every other field is always
    in the key, so a changed default never serves a stale run. `settings` go to `dataclasses.field`.
    """
    return field(metadata={"absent": absent}, **({"default": absent} | settings))


def describe(value: Any, names: bool = True) -> Any:
    """A config as JSON values. Without `names`, inputs appear by content alone."""
    if hasattr(value, "fingerprint"):
        return {"fingerprint": value.fingerprint} | ({"name": value.name} if names else {})
    if dataclasses.is_dataclass(value):
        fields = [(f, getattr(value, f.name)) for f in dataclasses.fields(value)]
        return {f.name: describe(v, names) for f, v in fields if f.metadata.get("absent", ...) != v}
    if isinstance(value, tuple | list):
        return [describe(item, names) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)  # a decay of 1 and of 1.0 are one experiment
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"a config cannot hold a {type(value).__name__} ({value!r}); a file needs a fingerprint")


def key(config: Config) -> str:
    """For example "group/0f3a…": the run's path in a store, less the suffix."""
    return f"{config.kind}/{digest(describe(config, names=False))}"
