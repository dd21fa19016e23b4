"""Held-out reading: fit on one split, choose the layer on a second, report on the rest, beside controls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from scipy.optimize import minimize
from scipy.sparse import csr_matrix
from scipy.special import expit, log_expit
from torch import Tensor
from torch.nn import functional as F

from mechlib.repe.activations import collect
from mechlib.repe.directions import (
    METHODS,
    PROBE_C,
    Paired,
    along,
    differences,
    fit_directions,
    margins,
    orientation,
    random_signs,
)
from mechlib.repe.models import Model, Tokenizer, config
from mechlib.repe.prompts import chat
from mechlib.repe.stimuli import Splits
from mechlib.repe.tasks import Task, in_template
from mechlib.repe.vectors import flattened
from mechlib.training import generator

CONTROLS = ("shuffled labels", "random direction", "bag of words")
DRAWS = 20
SYSTEM = "You are a writer."  # the system prompt of every stored reading; it is not in their keys
UNUSED = "_" * 40  # a word, so that texts without any still have a column to count in


def spaced_layers(model: Model, count: int = 16) -> list[int]:
    """About `count` evenly spaced layers, ending with the last."""
    depth = config(model).num_hidden_layers
    return sorted(range(depth - 1, -1, -max(1, round(depth / count))))


def task_activations(
    model: Model, tokenizer: Tokenizer, task: Task, layers: Sequence[int], at: Any = -1
) -> dict[str, dict[str, Paired]]:
    """The pairs' activations by concept and split. With k positions `at`: [pair, 2, k, layer, width]."""
    parts = [part for splits in task.concepts.values() for part in splits.values()]
    rows = {text: i for i, text in enumerate(dict.fromkeys(t for part in parts for t in flattened(part)))}
    prompts = [in_template(text, partial(chat, tokenizer, system=SYSTEM)) for text in rows]
    found = collect(model, tokenizer, prompts, layers, at)
    return {
        concept: {name: found[torch.tensor([[rows[a], rows[b]] for a, b in s])] for name, s in splits.items()}
        for concept, splits in task.concepts.items()
    }


@dataclass(frozen=True)
class HeldOut:
    """`correct[split]` marks the pairs each layer ranks rightly, not ties. `best` is the chosen column."""

    directions: Float[Tensor, "layer width"]
    best: int
    correct: dict[str, Bool[Tensor, "pair layer"]]

    def accuracy(self, split: str = "test") -> float:
        return float(self.correct[split][:, self.best].double().mean())


def held_out(pairs: Mapping[str, Paired], method: str = "mean", seed: int = 0) -> HeldOut:
    """Directions from the "fit" pairs, and the layer that is best on the "choose" pairs."""
    directions = fit_directions(pairs["fit"], method, seed)
    return _with_best_layer(directions, {name: margins(directions, part) for name, part in pairs.items()})


def _with_best_layer(directions: Tensor, gaps: Mapping[str, Float[Tensor, "pair layer"]]) -> HeldOut:
    choose = gaps["choose"]
    steadiness = choose.mean(0) / choose.square().mean(0).sqrt().clamp(min=1e-12)  # within ±1, to break ties
    best = int(((choose > 0).sum(0) + 0.4 * steadiness).argmax())
    return HeldOut(directions, best, {name: part > 0 for name, part in gaps.items()})


def controls(pairs: Mapping[str, Paired], splits: Splits, seed: int = 0) -> dict[str, dict[str, float]]:
    """Accuracy by control and split. The random controls are means over draws, each choosing its layer."""
    apart = {name: differences(part) for name, part in pairs.items()}
    relabelled, shuffled, blind = torch.empty_like(apart["fit"]), [], []
    for draw in range(DRAWS):
        signs = {name: random_signs(len(apart[name]), seed, draw, name) for name in ("fit", "choose")}
        mean = F.normalize(torch.mul(apart["fit"], signs["fit"], out=relabelled).mean(0), dim=-1)
        gaps = {name: along(mean, part) for name, part in apart.items()}
        shuffled.append(_with_best_layer(mean, gaps | {n: gaps[n] * signs[n][..., 0] for n in signs}))
        noise = torch.randn(mean.shape, generator=generator(seed, "direction", draw))
        gaps = {name: along(noise, part) for name, part in apart.items()}
        sign = orientation(gaps["fit"])
        blind.append(_with_best_layer(noise * sign[:, None], {name: gaps[name] * sign for name in gaps}))
    means = [{name: sum(r.accuracy(name) for r in rs) / DRAWS for name in pairs} for rs in (shuffled, blind)]
    return dict(zip(CONTROLS, [*means, bag_of_words(splits)], strict=True))


def bag_of_words(splits: Splits) -> dict[str, float]:
    """A probe's accuracy from word counts alone. Here a tie counts half, so as not to weaken the control."""
    from sklearn.feature_extraction.text import CountVectorizer

    counter = CountVectorizer(token_pattern=r"\w+").fit([*flattened(splits["fit"]), UNUSED])
    counts = {name: counter.transform(flattened(part)).astype(float) for name, part in splits.items()}
    direction = _sparse_probe(counts["fit"])
    gaps = {name: torch.tensor((x[::2] - x[1::2]) @ direction).float() for name, x in counts.items()}
    return {name: float(gap.round(decimals=6).sign().mean() + 1) / 2 for name, gap in gaps.items()}


def _sparse_probe(x: csr_matrix) -> Float[np.ndarray, " word"]:
    """The method "probe", step for step, on rows that are positive and negative in turn.

    scikit-learn would need them centred, which takes texts × words of memory. Here the loss centres them.
    """
    n, mean = x.shape[0], np.ravel(x.mean(0))
    scale = max(np.sqrt((np.ravel(x.power(2).mean(0)) - mean**2).mean().clip(0) * n / (n - 1)), 1e-12)
    labels, decay = np.resize([1, -1], n), 1 / (PROBE_C * n)

    def loss(both: np.ndarray) -> tuple[float, np.ndarray]:
        weights, bias = both[:-1], both[-1]
        right = labels * ((x @ weights - mean @ weights) / scale + bias)
        slope = -labels * expit(-right) / n
        gradient = (slope @ x - slope.sum() * mean) / scale + decay * weights
        return decay / 2 * weights @ weights - log_expit(right).mean(), np.append(gradient, slope.sum())

    stops = {"maxiter": 1000, "maxls": 50, "gtol": 1e-4, "ftol": 64 * np.finfo(float).eps}
    weights = minimize(loss, np.zeros(len(mean) + 1), method="L-BFGS-B", jac=True, options=stops).x[:-1]
    return weights / max(float(np.linalg.norm(weights)), 1e-12)


def accuracy_rows(
    task: Task, activations: Mapping[str, Mapping[str, Paired]], layers: Sequence[int], seed: int = 0
) -> list[dict[str, Any]]:
    """A row for each concept, method or control, and split that was not fitted on.

    A method's row has its chosen `layer`, the `hits` there pair by pair, and the accuracy `by_layer`.
    """
    rows = []
    for concept, pairs in activations.items():
        readings = {method: held_out(pairs, method, seed) for method in METHODS}
        baselines = controls(pairs, task.concepts[concept], seed)
        for split in (name for name in pairs if name != "fit"):
            row = {"concept": concept, "split": split, "n": len(pairs[split])}
            for method, reading in readings.items():
                correct = reading.correct[split].double()
                curve = [round(accuracy, 4) for accuracy in correct.mean(0).tolist()]
                details = {"layer": layers[reading.best], "hits": correct[:, reading.best].int().tolist()}
                rows.append(
                    row | {"method": method, "accuracy": reading.accuracy(split), "by_layer": curve} | details
                )
            rows += [
                row | {"method": name, "accuracy": by_split[split]} for name, by_split in baselines.items()
            ]
    return rows
