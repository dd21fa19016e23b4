"""Measure a two-layer model's circuit at every site, and name it from those measurements."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mechlib.groups.characters import Sector
from mechlib.groups.codes import (
    Additive,
    affine_transfer,
    code_sectors,
    ideal_code,
    irrep_shares,
    product_clustering,
    product_code,
    r_squared,
    sector_readouts,
    share_vector,
)
from mechlib.groups.group import Group
from mechlib.groups.interventions import Site
from mechlib.groups.mechanisms import early_tests, mlp_tests
from mechlib.groups.neurons import coset_test
from mechlib.groups.task import Pairs, Task, agreement, observe
from mechlib.probes import discriminant_probe

SITES = {
    "attention 0": "blocks.0.hook_attn_out",
    "MLP 0": "blocks.0.hook_mlp_out",
    "after layer 0": "blocks.1.hook_resid_pre",
    "attention 1": "blocks.1.hook_attn_out",
    "MLP 1 input": "blocks.1.hook_resid_mid",
    "MLP 1 neurons": "blocks.1.mlp.hook_post",
    "MLP 1 output": "blocks.1.hook_mlp_out",
    "final": "blocks.1.hook_resid_post",
}
PRE_ACTIVATION = "blocks.1.mlp.hook_pre"
FORMATION_SITES = ("MLP 1 input", "MLP 1 output", "final")
DECIMALS = 5  # of the stored scores; more would double a census's size

# Runs stop by MATURE, and intervene where READABLE is first met. Stored runs are stale if either changes.
MATURE = 0.995  # test accuracy
DOMINANT = 0.75  # of the code, less the sign-like sectors, in one family
READABLE, UNREADABLE = 0.75, 0.25  # a product probe's accuracy
LETTERS = {"ψ": "[4,1]", "φ": "[2,1,1,1]", "χ": "[3,2]"}  # the source's names for three sectors of S5


def formation_point(
    model: nn.Module, fit: Pairs, test: Pairs, group: Group, fused: bool = True
) -> dict[str, Tensor]:
    """One moment of training. Codes are measured on test pairs alone, where nothing can be memorised.

    "clustering" has an entry for each of `FORMATION_SITES`; "shares" and "readout" a row for each, by sector.
    Without `fused`, `torch.vmap` can measure a stack of models at once.
    """
    names, point, seen = [SITES[site] for site in FORMATION_SITES], {}, []
    for side, pairs in (("train", fit), ("test", test)):
        found = observe(model, pairs, names, fused=fused)
        point[f"{side}_accuracy"] = (found["logits"].argmax(-1) == pairs.product).double().mean()
        point[f"{side}_loss"] = F.cross_entropy(found["logits"], pairs.product)
        seen.append([found[name].nan_to_num(0, 0, 0) for name in names])
    scored, rows = slice(2**20 // group.order), []  # all of S5's test pairs; a larger group's first ones
    for x_fit, x in zip(*seen, strict=True):
        code = product_code(x, test)
        readout = sector_readouts(x_fit, fit, x[scored], test[scored], group)
        rows.append((r_squared(x, code[test.product]), share_vector(code, group), readout))
    columns = map(torch.stack, zip(*rows, strict=True))
    return point | dict(zip(("clustering", "shares", "readout"), columns, strict=True))


def measure_circuit(model: nn.Module, task: Task) -> dict[str, Any]:
    """Everything that `classify` needs, and the main causal scores, as JSON values.

    At each of `SITES`: the product code's `shares` by sector and its `clustering` (over all pairs, where the
    operands cancel exactly); probes for the `left` and `right` operands and the `product`, and the `additive`
    fit's R² (fitted on training pairs, scored on test pairs); and `force`, the success of product patching.
    Of the code where the product forms: `causal`, the ablation of its main sectors; and `transfer`, to and
    from each sector's ideal code. `cosets` tests how MLP 1's 64 most interacting neurons read the operands.
    `mechanism` holds the `mlp_tests` or, if the product forms before MLP 1, the `early_tests`.
    """
    fit, test = (
        observe(model, task.fit, [*SITES.values(), PRE_ACTIVATION]),
        observe(model, task.test, SITES.values()),
    )
    everything, order = task.fit + task.test, task.group.order
    sites, places, codes = {}, {}, {}
    for site, name in SITES.items():
        x = torch.cat([fit[name], test[name]])
        places[site] = Site(model, task, name, fit[name], task.test[:1000])
        codes[site] = product_code(x, everything)
        sites[site] = {
            "shares": irrep_shares(codes[site], task.group),
            "clustering": product_clustering(x, everything),
            "additive": r_squared(test[name], places[site].additive(task.test)).item(),
            "force": places[site].force_product(),
        }
        for label, field in (("left", "a"), ("right", "b"), ("product", "product")):
            probe = discriminant_probe(fit[name], getattr(task.fit, field), order)
            sites[site][label] = probe.accuracy(test[name], getattr(task.test, field))
    _, place = _where_it_forms(sites, order)
    code = codes[place]
    ideal = {sector.name: ideal_code([sector], code) for sector in code_sectors(task.group)}
    busiest = places["MLP 1 neurons"].interaction_ranking()[:64]
    tuning = Additive.fit(fit[PRE_ACTIVATION][:, busiest], task.fit)
    scores = {
        "sites": sites,
        "causal": places[place].ablate(main_sectors(irrep_shares(code, task.group), task.group)),
        "transfer": {name: [affine_transfer(code, c), affine_transfer(c, code)] for name, c in ideal.items()},
        "cosets": coset_test(torch.cat([tuning.left, tuning.right], dim=1), task.group),
        "mechanism": mlp_tests(places["MLP 1 input"], places["MLP 1 neurons"])
        if place == "final"
        else early_tests(model, task, fit[SITES["attention 1"]], test[SITES["attention 1"]]),
    }
    return {
        "train_accuracy": agreement(fit["logits"], task.fit.product),
        "test_accuracy": agreement(test["logits"], task.test.product),
    } | json.loads(json.dumps(scores), parse_float=lambda number: round(float(number), DECIMALS))


def main_sectors(shares: Mapping[str, float], group: Group, cover: float = 0.9) -> list[Sector]:
    """The fewest sectors that hold `cover` of a code, largest first."""
    chosen, total = [], 0.0
    for sector in sorted(code_sectors(group), key=lambda s: -shares[s.name]):
        chosen.append(sector)
        total += shares[sector.name]
        if total >= cover:
            break
    return chosen


@dataclass(frozen=True)
class Circuit:
    """A circuit on two axes. Both are "immature" for a model that does not generalise.

    `site` is where the product first becomes readable at the last position: "layer 0", "attention" or "MLP"
    (of layer 1), "mixed" when it is only partly readable at first, or "other" when no linear probe reads it.
    `place` is the first of `SITES` from there on that no route to the answer goes round (layer 1's attention
    can fetch a product from `b`'s position). `sector` is the family of irreps that dominates the product code
    at `place`, or "mixed": a later MLP may add harmonics that compute nothing new.
    `leader` is the largest family however small its lead, and `purity` its share.
    """

    sector: str
    site: str
    place: str
    leader: str
    purity: float

    @property
    def mature(self) -> bool:
        return self.sector != "immature"

    def __str__(self) -> str:
        sector = {name: f"{letter} {name}" for letter, name in LETTERS.items()}.get(self.sector, self.sector)
        return f"{sector} · {self.site}" if self.mature else "immature"


def classify(measured: Mapping[str, Any], group: Group) -> Circuit:
    """Name the circuit in `measure_circuit`'s result, or in a stored run's metrics."""
    if "sites" not in measured:  # diverged or failed
        return Circuit("immature", "immature", "final", "none", 0.0)
    site, place = _where_it_forms(measured["sites"], group.order)
    votes: dict[str, float] = defaultdict(float)
    for sector in voters(group):
        votes[sector.family] += measured["sites"][place]["shares"][sector.name]
    leader = max(votes, key=votes.__getitem__)
    purity = votes[leader] / (sum(votes.values()) or 1)
    if measured["test_accuracy"] < MATURE:
        return Circuit("immature", "immature", place, leader, purity)
    return Circuit(leader if purity >= DOMINANT else "mixed", site, place, leader, purity)


def voters(group: Group) -> Sequence[Sector]:
    """The sectors that can name a circuit. Sign-like ones (rank 1) carry one bit and go with any code."""
    return [sector for sector in code_sectors(group) if sector.rank > 1] or code_sectors(group)


def _where_it_forms(sites: Mapping[str, Any], order: int) -> tuple[str, str]:
    unreadable, partly = max(UNREADABLE, 2 / order), False
    for site, place in (("layer 0", "after layer 0"), ("attention", "MLP 1 input"), ("MLP", "final")):
        if sites[place]["product"] >= READABLE:
            return "mixed" if partly else site, "final" if site == "MLP" else "MLP 1 input"
        partly |= sites[place]["product"] > unreadable
    return "other", "final"
