"""A pretrained model as a part of a run's config."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from mechlib.files import digest
from mechlib.repe.models import Model, Tokenizer, load


@dataclass(frozen=True)
class Checkpoint:
    """A hub model enters a run's key by its name, and a folder by its content."""

    source: str
    dtype: str
    fingerprint: str

    @classmethod
    def of(cls, source: str, dtype: str = "float32") -> "Checkpoint":
        folder = Path(source).expanduser()
        if not folder.is_dir():
            return cls(source, dtype, f"{source} {dtype}")
        hashes = []
        for path in sorted(folder.iterdir()):
            if path.suffix in (".safetensors", ".json", ".jinja", ".model", ".txt"):
                with path.open("rb") as file:
                    hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
        return cls(str(folder.resolve()), dtype, f"{digest(hashes)} {dtype}")

    @property
    def name(self) -> str:
        return Path(self.source).name

    def open(self, device: str = "cpu") -> tuple[Model, Tokenizer]:
        """The model and its tokenizer. The latest one opened is shared, so leave it as you find it."""
        return _opened(self, device)


@lru_cache(maxsize=1)
def _opened(checkpoint: Checkpoint, device: str) -> tuple[Model, Tokenizer]:
    return load(checkpoint.source, device, checkpoint.dtype)
