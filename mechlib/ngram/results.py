"""Stored runs as tidy tables, and the statistics that compare them."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mechlib.ngram.census import GROUPINGS
from mechlib.ngram.counts import BUCKETS
from mechlib.ngram.experiment import Experiment
from mechlib.runs import Run
from mechlib.stats import mean_interval

Arms = Mapping[str, Sequence[Run[Experiment]]]
"""Each arm's runs, one a seed."""

MEASURES = ("train", "probe", "validation", "test", "validation_zeroed", "table_rms", "norm_ratio")


def curves(arms: Arms) -> pd.DataFrame:
    """One row for each arm, seed and measurement. What was not measured is NaN.

    "train" is the mean loss, each before its update, of the batches since the measurement before; "probe"
    is the loss on fixed training rows. "gap" and "probe_gap" are the validation loss less each of them.
    """
    rows = [
        {"arm": arm, "seed": run.config.seed, "epoch": look["step"] / run.config.epoch_steps} | look
        for arm, runs in arms.items()
        for run in runs
        for look in run.metrics["log"]
    ]
    frame = pd.DataFrame(rows, columns=["arm", "seed", "epoch", "step", "batch_hash", *MEASURES])
    return frame.assign(gap=frame.validation - frame.train, probe_gap=frame.validation - frame.probe)


def last(frame: pd.DataFrame) -> pd.DataFrame:
    """The rows of each run's last measurement."""
    return frame[frame.epoch == frame.groupby(["arm", "seed"]).epoch.transform("max")]


def best_look(run: Run[Experiment]) -> dict[str, float]:
    """The measurement with the lowest validation loss, of those that also measured the test loss."""
    looks = [look for look in run.metrics["log"] if "test" in look]
    return min(looks, key=lambda look: look["validation"], default={"validation": np.inf, "test": np.nan})


def by_bucket(arms: Arms, grouping: str = "trigram") -> pd.DataFrame:
    """Each side's tokens, fraction, loss and contribution (fraction × loss), by measurement and bucket.

    A bucket that is empty on one side has no loss there, and so no gap. A side's contributions add up to
    its loss.
    """
    frames = []
    for arm, runs in arms.items():
        for run in runs:
            epochs = [look["step"] / run.config.epoch_steps for look in run.metrics["log"][1:]]
            index = pd.MultiIndex.from_product([epochs, BUCKETS], names=["epoch", "bucket"])
            frame = pd.DataFrame({"arm": arm, "seed": run.config.seed}, index=index)
            for side in ("train", "validation"):
                tallies = run.arrays[side][1:, :, GROUPINGS.index(grouping)].double()
                tokens, totals = tallies.unbind(1)
                everything = tokens.sum(1, keepdim=True)
                columns = {
                    "tokens": tokens,
                    "fraction": tokens / everything,
                    "loss": totals / tokens,
                    "contribution": totals / everything,
                }
                frame = frame.assign(**{f"{side}_{n}": v.flatten().numpy() for n, v in columns.items()})
            frames.append(frame.reset_index())
    frame = pd.concat(frames, ignore_index=True)
    return frame.assign(gap=frame.validation_loss - frame.train_loss)


def step_losses(arms: Arms) -> pd.DataFrame:
    """One row for each arm, seed and step, with that batch's loss before its update."""
    losses = {
        (arm, run.config.seed): pd.Series(run.arrays["losses"].numpy()) for arm in arms for run in arms[arm]
    }
    return pd.concat(losses, names=["arm", "seed", "step"]).reset_index(name="loss")


def paired_interval(differences: ArrayLike, documents: ArrayLike) -> tuple[float, float]:
    """The 95% interval of the mean of [seed, row] `differences`, allowing for seeds and for documents.

    A rerun would draw other seeds and other documents, and rows of one document are not independent. Each
    source gives a t interval (the documents' with a cluster-robust error); their widths add in quadrature.
    """
    values, owner = np.asarray(differences, float), np.unique(documents, return_inverse=True)[1]
    mean, (low, high) = float(values.mean()), mean_interval(values.mean(1))
    residuals = np.bincount(owner, values.mean(0) - mean) / np.bincount(owner).mean()
    half = float(np.hypot((high - low) / 2, mean_interval(residuals)[1]))
    return mean - half, mean + half
