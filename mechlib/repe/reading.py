"""Held-out reading: fit on one split, choose the layer on a second, report on the rest, beside controls."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechlib.repe.activations import collect
from mechlib.repe.directions import METHODS, Paired, fit_directions, margins, oriented, ranked, swapped
from mechlib.repe.models import Model, Tokenizer, config
from mechlib.repe.prompts import chat
from mechlib.repe.stimuli import Splits
from mechlib.repe.tasks import Task, in_template, texts
from mechlib.repe.vectors import flattened
from mechlib.training import generator

CONTROLS = ("shuffled labels", "random direction", "bag of words")
DRAWS = 20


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
    system = texts()["mood"]["system"]
    prompts = [in_template(text, partial(chat, tokenizer, system=system)) for text in rows]
    found = collect(model, tokenizer, prompts, layers, at)
    return {
        concept: {name: found[torch.tensor([[rows[a], rows[b]] for a, b in s])] for name, s in splits.items()}
        for concept, splits in task.concepts.items()
    }


@dataclass(frozen=True)
class HeldOut:
    """`correct[split]` says which pairs each layer ranks rightly; `best` indexes the chosen layer."""

    directions: Float[Tensor, "layer width"]
    best: int
    correct: dict[str, Bool[Tensor, "pair layer"]]

    def accuracy(self, split: str = "test") -> float:
        return float(self.correct[split][:, self.best].double().mean())


def held_out(pairs: Mapping[str, Paired], method: str = "mean", seed: int = 0) -> HeldOut:
    """Directions from the "fit" pairs, and the layer that is best on the "choose" pairs."""
    return _with_best_layer(fit_directions(pairs["fit"], method, seed), pairs)


def _with_best_layer(directions: Tensor, pairs: Mapping[str, Paired]) -> HeldOut:
    gaps = margins(directions, pairs["choose"])
    steadiness = gaps.mean(0) / gaps.square().mean(0).sqrt().clamp(min=1e-12)  # within ±1, to break ties
    best = int(((gaps > 0).sum(0) + 0.4 * steadiness).argmax())
    return HeldOut(directions, best, {name: ranked(directions, part) for name, part in pairs.items()})


def controls(pairs: Mapping[str, Paired], splits: Splits, seed: int = 0) -> dict[str, dict[str, float]]:
    """Accuracy by control and split. The random controls are means over draws, each choosing its layer."""
    shuffled, blind = [], []
    for draw in range(DRAWS):
        relabelled = {name: swapped(pairs[name], seed, draw, name) for name in ("fit", "choose")}
        shuffled.append(held_out({**pairs, **relabelled}))
        noise = torch.randn(pairs["fit"].shape[2:], generator=generator(seed, "direction", draw))
        blind.append(_with_best_layer(oriented(noise, pairs["fit"]), pairs))
    means = [{name: sum(r.accuracy(name) for r in rs) / DRAWS for name in pairs} for rs in (shuffled, blind)]
    return dict(zip(CONTROLS, [*means, bag_of_words(splits, seed)], strict=True))


def bag_of_words(splits: Splits, seed: int = 0) -> dict[str, float]:
    """A probe's accuracy from word counts alone. Here a tie counts half, so as not to weaken the control."""
    words = {name: [re.findall(r"\w+", t.lower()) for t in flattened(part)] for name, part in splits.items()}
    known = {word: i for i, word in enumerate(sorted({word for text in words["fit"] for word in text}))}

    def counts(name: str) -> Paired:
        rows = [
            torch.tensor([known[w] for w in text if w in known], dtype=torch.long) for text in words[name]
        ]
        bags = torch.stack([row.bincount(minlength=len(known) + 1) for row in rows])
        return bags.float().unflatten(0, (-1, 2))[:, :, None]

    direction = fit_directions(counts("fit"), "probe", seed)
    signs = {name: margins(direction, counts(name)).round(decimals=6).sign() for name in splits}
    return {name: float(sign.mean() + 1) / 2 for name, sign in signs.items()}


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
