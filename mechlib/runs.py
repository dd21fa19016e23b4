"""The run store: anything slow is computed once, and then found by its config."""

import platform
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import torch
from filelock import FileLock
from torch import Tensor

from mechlib.archives import ARCHIVE, read_packed
from mechlib.configs import Config, describe, key
from mechlib.files import (
    Damaged,
    notify,
    read_record,
    read_tensors,
    tensor_digest,
    write_bytes,
    write_record,
    write_tensors,
)
from mechlib.locations import MissingData, bundled, cache_folder
from mechlib.training import Job

C = TypeVar("C", bound=Config)
Origin = Literal["shipped", "cached", "computed", "failed"]


@dataclass(frozen=True)
class Run(Generic[C]):
    """A config and its result. `about` holds versions, hardware and wall time, or a failed run's "error"."""

    config: C
    origin: Origin
    about: dict[str, Any]
    metrics: dict[str, Any] = field(repr=False)
    arrays: Mapping[str, Tensor] = field(default_factory=dict, repr=False)
    weights: Mapping[str, Tensor] = field(default_factory=dict, repr=False)


def read_entry(path: Path, weights: bool) -> tuple[dict[str, Any], dict[str, dict[str, Tensor]]] | None:
    """The record at `path` and its tensors by part, or None if it (or weights asked for) is absent."""
    if not path.exists():
        return None
    record = read_record(path)
    if weights and "weights" not in record["parts"]:
        return None
    parts = {}
    for part, checksum in record["parts"].items():
        if weights or part != "weights":
            file = path.with_suffix(f".{part}.safetensors")
            if not file.exists():
                raise Damaged(file)
            parts[part] = read_tensors(file)
            if tensor_digest(parts[part]) != checksum:
                raise Damaged(file)
    return record, parts


def read_run(folder: Path, config: C, weights: bool, origin: Origin) -> Run[C] | None:
    """The run as stored under `folder`, or None."""
    name = key(config)
    entry = read_entry(folder / f"{name}.json", weights)
    if not (entry or weights):
        entry = read_packed(folder / f"{config.kind}{ARCHIVE}", name)
    if not entry:
        return None
    record, parts = entry
    return Run(config, origin, record["about"], record["metrics"], **parts)


def write_run(folder: Path, run: Run[Any]) -> None:
    """Store `run` under `folder`. The JSON record goes last, and names the tensors that belong to it."""
    path = folder / f"{key(run.config)}.json"
    parts = {part: tensors for part, tensors in (("arrays", run.arrays), ("weights", run.weights)) if tensors}
    for part, tensors in parts.items():
        write_tensors(path.with_suffix(f".{part}.safetensors"), tensors)
    checksums = {part: tensor_digest(tensors) for part, tensors in parts.items()}
    record = {"config": describe(run.config), "about": run.about, "metrics": run.metrics, "parts": checksums}
    write_record(path, record)


class Store:
    """Looks a run up in the shipped runs, then in the cache, and computes it if it is in neither.

    With `retrain`, this store computes each run afresh the first time it is asked for it.
    """

    def __init__(
        self,
        retrain: bool = False,
        device: str = "cpu",
        cache: Path | None = None,
        shipped: Path | None = None,
    ) -> None:
        self.retrain, self.device = retrain, device
        self.cache = cache or cache_folder() / "runs"
        self.shipped = shipped or bundled("data/runs")
        self.used: dict[str, dict[str, Any]] = {}  # by key: "run", "origin", "weights", "seconds"
        self._damaged: set[str] = set()

    def find(self, config: C, weights: bool = False) -> Run[C] | None:
        """The run if it needs no computing, else None."""
        fresh = self.used.get(key(config), {}).get("origin") == "computed"
        if self.retrain and not fresh:
            return None
        return self._stored(config, weights, shipped=not fresh)

    def has(self, config: Config, weights: bool = False) -> bool:
        """Whether the run is stored, even under `retrain`."""
        return self._stored(config, weights, shipped=True) is not None

    def missing(self, configs: Iterable[C], weights: bool = False) -> list[C]:
        """Those of `configs` that `get` would have to compute."""
        return [config for config in configs if self.find(config, weights) is None]

    def get(self, config: C, weights: bool = False, show_progress: bool = True) -> Run[C]:
        """The run for `config`, computed if need be. A killed computation resumes from its checkpoint."""
        if run := self.find(config, weights):
            return self.note(run)
        with self._lock(config):
            if run := self.find(config, weights):  # another process has just computed it
                return self.note(run)
            try:
                return self.note(self._compute(config, weights, show_progress))
            except MissingData as error:
                if not (run := self._stored(config, weights, shipped=True)):
                    raise
                notify(f"keeping the stored run of {config}: {error}")
                return self.note(run)

    def available(self, configs: Iterable[C], weights: bool = False) -> list[Run[C]]:
        """The runs of `configs` that are already stored, even under `retrain`. Computes nothing."""
        runs = (
            self.find(config, weights) or self._stored(config, weights, shipped=True) for config in configs
        )
        return [self.note(run) for run in runs if run]

    def add(self, run: Run[C]) -> None:
        """Put a run that was computed elsewhere into the cache."""
        with self._lock(run.config):
            write_run(self.cache, run)

    def note(self, run: Run[C]) -> Run[C]:
        """Enter `run` in `used`, which a report prints and `make publish` ships."""
        entry = self.used.setdefault(key(run.config), {"run": str(run.config), "weights": False})
        entry["weights"] |= bool(run.weights)
        if entry.get("origin") != "computed":
            entry |= {"origin": run.origin, "seconds": run.about.get("seconds", 0.0)}
        return run

    def _lock(self, config: Config) -> FileLock:
        path = self.cache / f"{key(config)}.lock"
        path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(path)

    def _stored(self, config: C, weights: bool, shipped: bool) -> Run[C] | None:
        places: list[tuple[Path, Origin]] = [(self.shipped, "shipped"), (self.cache, "cached")]
        for folder, origin in places[not shipped :]:
            try:
                if run := read_run(folder, config, weights, origin):
                    return run
            except Damaged as error:
                if str(error) not in self._damaged:
                    notify(f"{error}; it will be computed again.")
                self._damaged.add(str(error))
        return None

    def _compute(self, config: C, weights: bool, show_progress: bool) -> Run[C]:
        name = f"{key(config)}.checkpoint.safetensors"
        checkpoint = self.cache / name
        if not (checkpoint.exists() or self.retrain) and (self.shipped / name).exists():
            write_bytes(checkpoint, (self.shipped / name).read_bytes())
        started = time.monotonic()
        result = config.compute(Job(self.device, checkpoint, label=str(config) if show_progress else None))
        seconds = max(time.monotonic() - started, result.metrics.get("training_seconds", 0.0))
        kept = (
            result.weights if weights or (self.cache / f"{key(config)}.weights.safetensors").exists() else {}
        )
        write_run(
            self.cache,
            Run(config, "computed", about(self.device, seconds), result.metrics, result.arrays, kept),
        )
        checkpoint.unlink(missing_ok=True)
        # Read it back, so that the first reader sees what every later one does.
        run = read_run(self.cache, config, weights and bool(kept), "computed")
        assert run is not None
        return run


def about(device: str, seconds: float) -> dict[str, Any]:
    """The versions and hardware that a run is stored with."""
    try:
        ours = version("mechlib")
    except PackageNotFoundError:  # a bare copy of the source, as on a cluster
        ours = "source"
    cpu = (
        f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"
    )
    return {
        "seconds": round(seconds, 2),
        "hardware": torch.cuda.get_device_name(device) if device.startswith("cuda") else cpu,
        "versions": {"mechlib": ours, "python": platform.python_version()}
        | {name: version(name) for name in ("torch", "numpy")},
    }
