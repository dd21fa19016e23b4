"""One arm and seed of a replay experiment: what is trained, and what is recorded on the way."""

import hashlib
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mechlib.configs import Result
from mechlib.ngram.census import GROUPINGS, counted, tally
from mechlib.ngram.counts import BUCKETS
from mechlib.ngram.kneser_ney import Losses, best_weight, mixed
from mechlib.ngram.memory import Memory, Tables
from mechlib.ngram.model import MemoryModel
from mechlib.ngram.rmsprop import SparseRMSProp
from mechlib.ngram.text import Rows, Text
from mechlib.optimizers import Recipe
from mechlib.sites import edited, recorded
from mechlib.training import History, Job, Schedule, generator, seeded, train
from mechlib.transformer import Shape, Transformer

LOOKS = 4  # measurements an epoch
PROBE_ROWS = 64


def rise_and_fall(step: int, steps: int) -> float:
    """The source's schedule: from 0.1 up to 1 over 35% of the run, then down to 0.05."""
    return float(np.interp(step / steps, (0, 0.35, 1), (0.1, 1, 0.05)))


@dataclass(frozen=True)
class Experiment:
    """A language model trained for `epochs` on `text`, in one order throughout unless `shuffle` is set.

    The seed sets the starting weights and that order; arms with one seed share both. With `patience`,
    training stops once that many measurements in a row have not lowered the validation loss.
    """

    kind: ClassVar[str] = "ngram"
    text: Text
    memory: Memory | None = None
    layers: int = 2
    width: int = 64
    heads: int = 2
    attention: bool = True
    batch: int = 16
    epochs: int = 5
    shuffle: bool = False
    rate: float = 0.004
    decay: float = 0.1
    dropout: float = 0.0
    patience: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if min(self.layers, self.width, self.heads, self.batch, self.epochs) < 1:
            raise ValueError("layers, width, heads, batch and epochs must each be at least 1")
        if self.shape.width % 2:
            raise ValueError(f"width ({self.width}) must be even: a table has two halves")
        if self.text.train_rows % (LOOKS * self.batch):
            steps = self.text.train_rows / self.batch
            raise ValueError(
                f"epoch_steps ({steps:g}) must be a multiple of {LOOKS}, the measurements an epoch"
            )
        if self.memory and self.memory.site != "input" and not self.attention:
            raise ValueError(f"the site {self.memory.site!r} is inside attention, which this model lacks")
        if self.memory and self.memory.folds > 1 and self.shuffle:
            raise ValueError(
                f"{self.memory.remedy!r} takes its folds from a fixed order, so it cannot shuffle"
            )

    @property
    def shape(self) -> Shape:
        text = self.text
        return Shape(
            text.vocab, text.vocab, text.context, self.layers, self.width, self.heads, 4 * self.width
        )

    @property
    def epoch_steps(self) -> int:
        return self.text.train_rows // self.batch

    @property
    def steps(self) -> int:
        return self.epochs * self.epoch_steps

    def __str__(self) -> str:
        words = [
            self.text.corpus.name,
            f"{self.layers} × {self.width}{' MLP' * (not self.attention)}",
            str(self.memory or "no table"),
            f"rate {self.rate:g}, decay {self.decay:g}" + f", dropout {self.dropout:g}" * (self.dropout > 0),
            f"{self.epochs}{' shuffled' * self.shuffle} epochs{' at most' * bool(self.patience)}",
            f"seed {self.seed}",
        ]
        return ", ".join(words)

    def check_fits(self, device: str = "cpu") -> None:
        """Refuse tables that, with RMSProp's state, would take over half of the device's memory."""
        if memory := self.memory:
            contexts = self.text.train_rows * self.text.context
            rows = sum(
                memory.rows or min(contexts, self.text.vocab**n) for n, _ in memory.places(self.layers)
            )
            needed = memory.folds * rows * (self.width + 1) * 8
            on_gpu = device.startswith("cuda")
            total = torch.cuda.mem_get_info(device)[1] if on_gpu else psutil.virtual_memory().total
            if needed > total / 2:
                raise ValueError(
                    f"{memory.folds * rows:,} table rows of width {self.width} need {needed / 1e9:,.1f} GB "
                    f"with RMSProp's state, over half of the {total / 1e9:,.1f} GB of memory on {device}; "
                    "lower table_rows or width"
                )

    def compute(self, job: Job) -> Result:
        return Replay(self, job.device).run(job)


class Replay(nn.Module):
    """An `Experiment` in progress. Its buffers are the bookkeeping that a resumed run needs.

    After `run`, `model` is the trained `MemoryModel`.
    """

    batch_hash: Tensor  # chained over every batch trained on so far
    recent: Tensor  # the tally of training losses since the last measurement

    def __init__(self, experiment: Experiment, device: str = "cpu") -> None:
        super().__init__()
        experiment.check_fits(device)
        e = self.experiment = experiment
        self.data, self.device = counted(e.text), device
        with seeded(e.seed, "weights"):
            backbone = Transformer(e.shape, e.dropout)
            tables = (
                Tables(e.memory, e.layers, e.width, e.text.vocab, self.data.contexts) if e.memory else None
            )
        self.model = MemoryModel(backbone, tables, e.attention).to(device)
        self.register_buffer("batch_hash", torch.zeros(8, dtype=torch.uint8))
        self.register_buffer("recent", torch.zeros(2, len(GROUPINGS), len(BUCKETS), dtype=torch.float64))
        self.orders = [
            torch.randperm(e.text.train_rows, generator=generator(e.seed, "order", epoch * e.shuffle)).numpy()
            for epoch in range(e.epochs)
        ]
        self.probe = self.data.rows["train"][self.orders[0][:: max(1, e.text.train_rows // PROBE_ROWS)]]
        schedule = partial(rise_and_fall, steps=e.steps)
        self.optimizers: list[tuple[Optimizer, Schedule]] = []
        for axes, decay in ((2, e.decay), (1, 0.0)):  # as in nanoGPT, only matrices decay
            weights = {name: w for name, w in self.model.dense_weights().items() if w.ndim == axes}
            (adamw,) = Recipe("adamw", e.rate, decay, beta1=0.8, beta2=0.95).build(weights)
            self.optimizers.append((adamw, schedule))
        if tables and e.memory:
            rmsprop = SparseRMSProp([tables.weight], e.memory.rate, e.memory.beta2)
            self.optimizers.append((rmsprop, (lambda step: 1.0) if e.memory.steady else schedule))

    def loss_at(self, step: int) -> Tensor:
        e = self.experiment
        epoch, within = divmod(step, e.epoch_steps)
        fold = within * (e.memory.folds if e.memory else 1) // e.epoch_steps
        self._remedy(step, fold)
        chosen = self.orders[epoch][within * e.batch : (within + 1) * e.batch]
        rows = self.data.rows["train"][chosen]
        chain = self.batch_hash.numpy()
        chain[:] = np.frombuffer(hashlib.sha256(chain.tobytes() + rows.tobytes()).digest()[:8], np.uint8)
        mean, each = self.model.loss(self._tensor(rows), fold)
        self.recent += torch.from_numpy(tally(self.data.buckets["train"][chosen], each.cpu().numpy()))
        return mean

    def _remedy(self, step: int, fold: int) -> None:
        """Runs after any measurement at `step`, so an epoch's end is measured with its tables whole."""
        tables, memory = self.model.tables, self.experiment.memory
        if not (tables and memory and step):
            return
        if step % max(1, round(memory.period * self.experiment.epoch_steps / memory.folds)):
            return
        if memory.remedy in ("zero", "restart", "rolling"):
            tables.clear(fold)
        if memory.remedy == "restart":
            self.optimizers[-1][0].state.clear()
        if memory.remedy == "rescale":
            tables.rescale()

    def _tensor(self, rows: Rows) -> Tensor:
        return torch.from_numpy(rows).to(self.device, torch.int64)

    @torch.no_grad()
    def losses(self, rows: Rows) -> Losses:
        batches = self._tensor(rows).split(self.experiment.batch)
        return torch.cat([self.model.loss(batch)[1] for batch in batches]).double().cpu().numpy()

    def measure(self, step: int) -> dict[str, Any]:
        """The same rows every time, none of them drawn from the stream of training batches."""
        e, data = self.experiment, self.data
        epoch_end = step > 0 and step % e.epoch_steps == 0
        row: dict[str, Any] = {"batch_hash": self.batch_hash.numpy().tobytes().hex()}
        tallies = {"train": self.recent.numpy().copy(), "test": np.zeros(self.recent.shape)}
        self.recent.zero_()
        self.latest: dict[str, Losses] = {}
        for side in ("validation", "test") if epoch_end or (step and e.patience) else ("validation",):
            self.latest[side] = self.losses(data.rows[side])
            tallies[side] = tally(data.buckets[side], self.latest[side])
        row |= {side: t[1, 0].sum() / t[0, 0].sum() for side, t in tallies.items() if t.any()}
        row["probe"] = self.losses(self.probe).mean()
        if self.model.tables:
            with recorded(self.model, ("hook_memory", "hook_host"), torch.linalg.vector_norm) as norms:
                self.losses(data.rows["validation"][: e.batch])
            row["table_rms"] = self.model.tables.rms().item()
            row["norm_ratio"] = (norms["hook_memory"] / norms["hook_host"]).item()
            if epoch_end:
                with edited(self.model, {"hook_memory": torch.zeros_like}):
                    row["validation_zeroed"] = self.losses(data.rows["validation"]).mean()
        return row | {"tallies": {side: t.tolist() for side, t in tallies.items()}}

    def _out_of_patience(self, history: History) -> bool:
        since_best = len(history.log) - 1 - int(np.argmin([row["validation"] for row in history.log]))
        return since_best >= (self.experiment.patience or np.inf)

    def run(self, job: Job) -> Result:
        e = self.experiment
        history = train(
            self,
            self.optimizers,
            self.loss_at,
            steps=e.steps,
            seed=e.seed,
            job=job,
            measure=None if job.stop_after else self.measure,
            every=e.epoch_steps // LOOKS,
            done=self._out_of_patience,
        )
        metrics, arrays = history.summary() | {"log": history.log}, {"losses": np.array(history.losses)}
        tallies = [row.pop("tallies") for row in history.log]
        arrays |= {side: np.array([look[side] for look in tallies]) for side in self.data.rows}
        if history.log and not history.diverged:
            counts = self.data.kneser_ney
            weight = metrics["mix_weight"] = best_weight(self.latest["validation"], counts["validation"])
            arrays["test_rows"] = self.latest["test"].mean(1)
            arrays["mixed_test_rows"] = mixed(self.latest["test"], counts["test"], weight).mean(1)
        return Result(
            metrics, {name: torch.tensor(array, dtype=torch.float32) for name, array in arrays.items()}
        )
