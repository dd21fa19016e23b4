"""Tiny runs and tiny notebooks, for the tests of the shared modules and the commands."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch

from mechlib.configs import Result


@dataclass(frozen=True)
class Square:
    """Squares `x`. Each computation adds a line to the file `log`; `gate` holds it until that file exists."""

    kind: ClassVar[str] = "square"
    x: int
    log: str | None = None
    gate: str | None = None

    def __str__(self):
        return f"square of {self.x}"

    def compute(self, job):
        if self.log:
            with Path(self.log).open("a") as log:
                log.write(f"{self.x} {os.getpid()}\n")
        if self.gate:
            wait_until(Path(self.gate).exists)
        if self.x < 0:
            raise ArithmeticError("no negatives")
        return Result(
            {"y": self.x**2}, {"range": torch.arange(self.x + 1)}, {"w": torch.full((3,), self.x / 2)}
        )


def computed(log):
    """The (x, process id) of every computation that `log` has seen."""
    return [tuple(map(int, line.split())) for line in log.read_text().splitlines()] if log.exists() else []


def wait_until(condition):
    """The limit only keeps a broken test from hanging."""
    for _ in range(9000):
        if condition():
            return
        time.sleep(0.02)
    raise TimeoutError(condition)
