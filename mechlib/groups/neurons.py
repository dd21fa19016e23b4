"""Do single neurons read an operand's coset, or only some direction in an irrep?"""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechlib.groups.codes import TINY, Code, code_sectors
from mechlib.groups.group import Group
from mechlib.groups.subgroups import cosets, subgroup_classes
from mechlib.training import generator


def coset_scores(tuning: Code, group: Group) -> dict[str, Float[Tensor, " unit"]]:
    """For each class of subgroups, the share of each column's variance that cosets explain.

    A column is one unit's response to each element. It gets its best score over the conjugate subgroups, left
    and right cosets, and signed cosets (the column times a sign character).
    """
    tuning = (tuning - tuning.mean(0)).cpu()
    signs = [
        tuning.new_tensor(sector.character)[:, None] for sector in code_sectors(group) if sector.rank == 1
    ]
    versions = torch.stack([tuning, *(sign * tuning for sign in signs)], dim=1)
    total, scores = tuning.square().sum(0).clamp(min=TINY), {}
    for subgroup in subgroup_classes(group):
        best = torch.zeros_like(total)
        for members in subgroup.conjugates:
            for index in (cosets(group, members, "left"), cosets(group, members, "right")):
                sums = versions.new_zeros(group.order // subgroup.order, *versions.shape[1:])
                sums.index_add_(0, torch.tensor(index), versions)
                best = best.maximum(sums.square().sum(0).amax(0) / subgroup.order)
        scores[subgroup.name] = best / total
    return scores


def rotate_within_irreps(tuning: Code, group: Group, seed: int = 0) -> Code:
    """The control for `coset_scores`: each column `tr(M ρ(g))` becomes `tr(U M V ρ(g))`.

    `U` and `V` are random rotations of each irrep. They keep every share and the rank of `M`, which is all
    that the irrep account speaks of, and lose any alignment with a subgroup. A rotation of the whole sector
    would raise the rank too, and so mistake low rank for cosets.
    """
    table, inverse = torch.tensor(group.table), torch.tensor(group.inverse)
    for side, quotients in enumerate((table[:, inverse], table[inverse])):
        weights = torch.randn(group.order, generator=generator(seed, "rotation", side), dtype=torch.float64)
        left, _, right = torch.linalg.svd(weights[quotients])  # a random convolution, less its stretch
        tuning = (left @ right).to(tuning) @ tuning
    return tuning


def coset_test(tuning: Code, group: Group, controls: int = 4) -> dict[str, Any] | None:
    """The `subgroup` whose cosets beat the rotated control most, with its mean `fit` and that `control`.

    The even columns choose the subgroup and the odd ones score it. None for a group with no proper
    subgroup, or with too many to list.
    """
    try:
        if not subgroup_classes(group):
            return None
    except ValueError:
        return None
    versions = [tuning, *(rotate_within_irreps(tuning, group, seed) for seed in range(controls))]
    scores = {
        name: s.view(len(versions), -1) for name, s in coset_scores(torch.cat(versions, 1), group).items()
    }
    best = max(scores, key=lambda name: float((scores[name][0] - scores[name][1:].mean(0))[::2].mean()))
    held_out = scores[best][:, 1::2]
    return {"subgroup": best, "fit": held_out[0].mean().item(), "control": held_out[1:].mean().item()}
