"""Files that are written whole or not at all, and that know when they are damaged."""

import hashlib
import json
import os
import sys
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

FORMAT = 1


class Damaged(OSError):
    """A stored file is cut short or no longer matches its checksum."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged")


def notify(message: str) -> None:
    print(f"mechlib: {message}", file=sys.stderr)


def write_bytes(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def digest(value: Any) -> str:
    """A short hash of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def tensor_digest(tensors: Mapping[str, Tensor]) -> str:
    total = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        total.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
        total.update(flat.view(torch.uint8).numpy().data)
    return total.hexdigest()[:16]


def write_record(path: Path, record: dict[str, Any]) -> None:
    """Write a JSON object, with the format version and a checksum."""
    record = json.loads(json.dumps({"format": FORMAT} | record))
    write_bytes(
        path, json.dumps(record | {"checksum": digest(record)}, separators=(",", ":")).encode() + b"\n"
    )


def read_record(path: Path, content: bytes | None = None) -> dict[str, Any]:
    """The record at `path`, whose `content` may have been read already."""
    try:
        record = dict(json.loads(content or path.read_bytes()))
        checksum, version = record.pop("checksum"), record["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(path) from error
    if checksum != digest(record):
        raise Damaged(path)
    _check_format(path, version)
    return record


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write a safetensors file, with the format version and a checksum in its metadata."""
    # Copies, because safetensors refuses tensors that share memory.
    tensors = {
        n: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for n, t in tensors.items()
    }
    stamp = json.dumps({"format": FORMAT, "checksum": tensor_digest(tensors)})
    write_bytes(path, safetensors.torch.save(tensors, {"mechlib": stamp}))


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            stamp = json.loads(file.metadata()["mechlib"])
            checksum, version = stamp["checksum"], stamp["format"]
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise Damaged(path) from error
    if checksum != tensor_digest(tensors):
        raise Damaged(path)
    _check_format(path, version)
    return tensors


def _check_format(path: Path, version: int) -> None:
    if version > FORMAT:
        raise ValueError(
            f"{path} is in format {version}, from a newer mechlib; this one reads up to {FORMAT}"
        )


def visible_files(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """The files under `folder` with one of `suffixes` in any case, sorted, less the hidden ones."""
    shown = (f for f in folder.rglob("*") if not any(part[0] == "." for part in f.relative_to(folder).parts))
    return sorted(file for file in shown if file.suffix.lower() in suffixes and file.is_file())
