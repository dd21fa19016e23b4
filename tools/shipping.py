"""Copy runs from the cache into data/runs/.

data/manifests/<stem>.json lists the runs that each committed report uses, and whether it opens their weights.
That is how publishing one report knows which runs are its own to remove.
"""

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mechlib.archives import ARCHIVE, pack, unpack
from mechlib.files import read_record, read_tensors, write_bytes, write_record
from mechlib.runs import read_entry
from tools.tidy import check_paths

DATA_LIMIT = 40_000_000
CHECKPOINT = ".checkpoint.safetensors"


def ship_runs(data: Path, cache: Path, stem: str, used: Mapping[str, Mapping[str, Any]]) -> None:
    """Make the report `stem` ship exactly the runs `used`, which is a store's record of them."""
    if failed := [run["run"] for run in used.values() if run["origin"] == "failed"]:
        raise ValueError(f"{stem} stands on runs that failed: {', '.join(failed)}")
    manifests = {path.stem: json.loads(path.read_bytes()) for path in data.glob("manifests/*.json")}
    before = manifests.get(stem, {})
    manifests[stem] = {
        key: {"run": used[key]["run"], "weights": used[key]["weights"]} for key in sorted(used)
    }
    with _staged(data) as stage:
        for key in {*before, *used}:
            uses = [manifest[key]["weights"] for manifest in manifests.values() if key in manifest]
            for path in stage.glob(f"runs/{key}.*"):  # with its checkpoint: the run has ended
                path.unlink()
            if uses:
                fresh = key in used and used[key]["origin"] != "shipped"
                _copy(key, [cache] if fresh else [data / "runs", cache], stage / "runs", weights=any(uses))
        manifest = json.dumps(manifests[stem], indent=1, ensure_ascii=False) + "\n"
        write_bytes(stage / "manifests" / f"{stem}.json", manifest.encode())


def ship_checkpoints(data: Path, cache: Path, prefix: str) -> list[str]:
    """Ship the checkpoints of the unfinished runs whose keys start with `prefix`, and return those keys.

    A shipped checkpoint under `prefix` whose run has since ended in the cache is dropped.
    """
    unfinished, shipped = _checkpoints(cache, prefix), _checkpoints(data / "runs", prefix)
    if not (unfinished or shipped):
        known = ", ".join(_checkpoints(cache, "")) or "none"
        raise ValueError(f"no unfinished run has a key that starts with {prefix!r}. In the cache: {known}")
    with _staged(data) as stage:
        for key in shipped:
            if (cache / f"{key}.json").exists():
                (stage / "runs" / f"{key}{CHECKPOINT}").unlink()
        for key in unfinished:
            path = stage / "runs" / f"{key}{CHECKPOINT}"
            write_bytes(path, (cache / f"{key}{CHECKPOINT}").read_bytes())
            read_tensors(path)  # refuses a damaged one
    return unfinished


def _checkpoints(folder: Path, prefix: str) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in folder.rglob(f"*{CHECKPOINT}"))
    return sorted(name.removesuffix(CHECKPOINT) for name in names if name.startswith(prefix))


def _copy(key: str, sources: list[Path], target: Path, weights: bool) -> None:
    for source in sources:
        if entry := read_entry(source / f"{key}.json", weights):
            record, parts = entry
            check_paths(f"the run {key}", record)
            for name in (f"{key}.{part}.safetensors" for part in parts):
                write_bytes(target / name, (source / name).read_bytes())
            record["parts"] = {part: record["parts"][part] for part in parts}
            write_record(target / f"{key}.json", record)
            return
    raise FileNotFoundError(f"the run {key}{' with its weights' * weights} is not in {sources[-1]}")


@contextmanager
def _staged(data: Path) -> Iterator[Path]:
    """A copy of `data` to change. The changes reach `data` only if all succeed and it stays small enough."""
    data.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        stage = Path(shutil.copytree(data, Path(scratch) / "data"))
        old, packed = _files(stage), {path: unpack(path) for path in stage.glob(f"runs/*{ARCHIVE}")}
        for member, content in (item for files in packed.values() for item in files.items()):
            (stage / "runs" / member).parent.mkdir(exist_ok=True)
            (stage / "runs" / member).write_bytes(content)
        yield stage
        for folder in stage.glob("runs/*/"):
            archive, files = folder.with_name(folder.name + ARCHIVE), _take_stacked(folder)
            if not files:
                archive.unlink(missing_ok=True)
            elif files != packed.get(archive):
                pack(archive, files)
        new = _files(stage)
    if (size := sum(map(len, new.values()))) > DATA_LIMIT:
        largest = sorted(new, key=lambda name: -len(new[name]))[:3]
        raise ValueError(
            f"data/ would hold {size / 1e6:.1f} MB, over its limit of {DATA_LIMIT / 1e6:g} MB. Largest: "
            + ", ".join(f"{name} ({len(new[name]) / 1e6:.1f} MB)" for name in largest)
        )
    for name in new:
        if new[name] != old.get(name):
            write_bytes(data / name, new[name])
    for name in old.keys() - new.keys():
        (data / name).unlink()


def _take_stacked(folder: Path) -> dict[str, bytes]:
    """Remove and return the files that go in an archive: those of stacked runs without weights."""
    files = {}
    for path in list(folder.glob("*.json")):
        record = read_record(path)
        if "stacked" in record["metrics"] and list(record["parts"]) == ["arrays"]:
            for file in (path, path.with_suffix(".arrays.safetensors")):
                files[f"{folder.name}/{file.name}"] = file.read_bytes()
                file.unlink()
    return files


def _files(folder: Path) -> dict[Path, bytes]:
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
