"""A trained model's loss on each token of a few rows, for reading them as text."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from mechlib.configs import Result
from mechlib.ngram.experiment import Experiment, Replay
from mechlib.training import Job


@dataclass(frozen=True)
class Passages:
    """Trains `experiment` again, since its own run keeps no weights.

    The arrays "train" and "validation" hold the final model's losses on the first `rows` rows of each side.
    """

    kind: ClassVar[str] = "ngram-passages"
    experiment: Experiment
    rows: int = 24

    def __str__(self) -> str:
        return f"passages under {self.experiment}"

    def compute(self, job: Job) -> Result:
        replay = Replay(self.experiment, job.device)
        metrics = replay.run(job).metrics
        losses = {
            side: replay.losses(replay.data.rows[side][: self.rows]) for side in ("train", "validation")
        }
        return Result(
            {name: metrics[name] for name in ("first_losses", "diverged")},
            {side: torch.tensor(each, dtype=torch.float32) for side, each in losses.items()},
        )
