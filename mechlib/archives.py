"""Many runs' files in one compressed archive. A census of thousands ships so, at a third of the size."""

import io
import lzma
import tarfile
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from mechlib.files import Damaged, read_record, tensor_digest, write_bytes

ARCHIVE = ".tar.xz"


def pack(path: Path, files: Mapping[str, bytes]) -> None:
    """The same files always give the same bytes."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:xz") as archive:
        for name in sorted(files, key=lambda name: (Path(name).suffix, name)):  # like next to like is smaller
            member = tarfile.TarInfo(name)
            member.size = len(files[name])
            archive.addfile(member, io.BytesIO(files[name]))
    write_bytes(path, buffer.getvalue())


def unpack(path: Path) -> Mapping[str, bytes]:
    """Each file's content by its name. Nothing is written to disk."""
    return _unpack(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=4)
def _unpack(path: Path, _changed: int) -> Mapping[str, bytes]:
    try:
        with tarfile.open(fileobj=io.BytesIO(lzma.decompress(path.read_bytes()))) as archive:
            return {member.name: file.read() for member in archive if (file := archive.extractfile(member))}
    except (lzma.LZMAError, tarfile.TarError) as error:
        raise Damaged(path) from error


def read_packed(path: Path, key: str) -> tuple[dict[str, Any], dict[str, dict[str, Tensor]]] | None:
    """The record and the arrays of the run `key`, or None if there is no such archive or run."""
    if not path.exists() or f"{key}.json" not in (files := unpack(path)):
        return None
    record = read_record(path, files[f"{key}.json"])
    arrays = safetensors.torch.load(files[f"{key}.arrays.safetensors"])
    if tensor_digest(arrays) != record["parts"]["arrays"]:
        raise Damaged(path)
    return record, {"arrays": arrays}
