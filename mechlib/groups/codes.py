"""What an activation says about the operands and their product, and in which irreps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from jaxtyping import Float
from torch import Tensor

from mechlib.groups.characters import Sector, sectors
from mechlib.groups.group import Group
from mechlib.groups.model import Elements
from mechlib.groups.task import Activations, Pairs
from mechlib.probes import class_means, class_sizes
from mechlib.training import generator

Code = Float[Tensor, "element width"]
"""One vector for each element of the group."""

TINY = 1e-12


def code_sectors(group: Group) -> tuple[Sector, ...]:
    """The sectors that a centred code can occupy: all but the trivial one."""
    return sectors(group)[1:]


def ideal_code(chosen: Sequence[Sector], like: Tensor) -> Code:
    """The matrix coefficients of these sectors, as orthonormal columns of the same type as `like`."""
    return torch.cat([like.new_tensor(sector.basis) for sector in chosen], dim=1)


def irrep_shares(code: Code, group: Group) -> dict[str, float]:
    """The share of a code's variance in each sector. Noise gives each its rank over `order - 1`."""
    return dict(zip((s.name for s in code_sectors(group)), share_vector(code, group).tolist(), strict=True))


def share_vector(code: Code, group: Group) -> Float[Tensor, " sector"]:
    """`irrep_shares` in the order of `code_sectors`."""
    chosen = code_sectors(group)
    energy = (ideal_code(chosen, code).T @ (code - code.mean(0))).square().sum(1)
    parts = torch.stack([part.sum() for part in energy.split([sector.rank for sector in chosen])])
    return parts / parts.sum().clamp(min=TINY)


def product_code(x: Activations, pairs: Pairs) -> Code:
    """The mean activation for each product."""
    return class_means(x, pairs.product, pairs.order)


def r_squared(x: Tensor, prediction: Tensor) -> Float[Tensor, ""]:
    """The share of the variance of `x` that `prediction` explains; 0 for a constant `x`."""
    total = (x - x.mean(0)).square().sum()
    return (1 - (x - prediction).square().sum() / total).where(total > TINY, 0.0)


def product_clustering(x: Activations, pairs: Pairs) -> float:
    """The share of the variance of `x` that lies between products, not within them."""
    return r_squared(x, product_code(x, pairs)[pairs.product]).item()


@dataclass(frozen=True)
class Additive:
    """The least-squares fit `x ≈ mean + left[a] + right[b]`: all that `x` holds without combining them."""

    mean: Float[Tensor, " width"]
    left: Code
    right: Code

    @classmethod
    def fit(cls, x: Activations, pairs: Pairs) -> "Additive":
        n, mean = pairs.order, x.mean(0)
        slots, factors = _design(pairs)
        sums = (
            x.new_zeros(2 * n, x.shape[1]).index_add_(0, slots[0], x - mean).index_add_(0, slots[1], x - mean)
        )
        return cls(mean, *torch.linalg.lu_solve(*factors, sums.double()).to(x.dtype).split(n))

    def __call__(self, pairs: Pairs) -> Activations:
        return self.mean + self.left[pairs.a] + self.right[pairs.b]


@lru_cache(maxsize=1)
def _design(pairs: Pairs) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Each pair's two unknowns, and the factored normal equations. They cost order³, and serve all sites."""
    n = pairs.order
    slots = torch.stack([pairs.a, n + pairs.b])
    gram = (slots[:, None] * 2 * n + slots).flatten().bincount(minlength=4 * n * n).view(2 * n, -1).double()
    gram.diagonal().add_(1e-3)  # a constant can move between the two sides
    return slots, torch.linalg.lu_factor(gram)


def sector_readouts(
    x_fit: Activations, fit: Pairs, x_test: Activations, test: Pairs, group: Group
) -> Float[Tensor, " sector"]:
    """For each of `code_sectors`, how often that sector of the code alone names the product of a `test` pair.

    The reader is a linear discriminant, fitted on `fit`, whose class means are an affine image of the
    sector's ideal code. A sector that is blind to a normal subgroup scores at most one over its order.
    """
    centre = x_fit.mean(0)
    x_fit, x_test = x_fit - centre, x_test - centre
    means, total = product_code(x_fit, fit).double(), (x_fit.T @ x_fit).double() / len(fit)
    counts = class_sizes(fit.product, fit.order)[:, None] / len(fit)
    total.diagonal().add_(1e-3 * total.diagonal().mean() + TINY)
    scores = []
    for sector in code_sectors(group):
        basis = ideal_code([sector], means)
        gram = basis.T @ (counts * basis)
        gram.diagonal().add_(TINY)  # some product may have no pair in `fit`
        centres = basis @ torch.linalg.solve_ex(gram, basis.T @ (counts * means)).result
        weights = torch.linalg.solve_ex(total - centres.T @ (counts * centres), centres.T).result
        bias = -0.5 * (centres * weights.T).sum(1)
        scores.append(_credit(torch.addmm(bias.to(x_test), x_test, weights.to(x_test)), test.product))
    return torch.stack(scores)


def _credit(scores: Float[Tensor, "n element"], elements: Elements) -> Float[Tensor, ""]:
    """Accuracy, where elements that tie for the top score share the credit."""
    best, worst = scores.amax(1, keepdim=True), scores.amin(1, keepdim=True)
    top = (scores >= best - 1e-4 * (best - worst)).to(scores.dtype)
    return (top.gather(1, elements[:, None])[:, 0] / top.sum(1).clamp(min=1)).mean()


def affine_transfer(source: Code, target: Code, splits: int = 10) -> float:
    """Fit an affine map on two thirds of the elements; how often does it send the rest to their own code?

    The answer is chosen among all elements, and the score averaged over random splits.
    """
    cut, scores, target = max(1, 2 * len(source) // 3), [], target - target.mean(0)
    for split in range(splits):
        order = torch.randperm(len(source), generator=generator(0, "transfer", split)).to(source.device)
        seen, unseen = order[:cut], order[cut:]
        guess = regress(source[seen], target[seen], source[unseen], ridge=0.1)
        scores.append(_credit(guess @ target.T - 0.5 * target.square().sum(1), unseen))
    return torch.stack(scores).mean().item()


def regress(x: Tensor, y: Tensor, new: Tensor, ridge: float = 1e-3) -> Tensor:
    """Fit an affine map from `x` to `y`, and apply it to `new`. `ridge` is relative to the mean variance."""
    centre = x.mean(0)
    x = x - centre
    gram = (x.T @ x).double()
    gram.diagonal().add_(ridge * gram.diagonal().mean() + TINY)
    return (new - centre) @ torch.linalg.solve(gram, (x.T @ y).double()).to(x.dtype) + y.mean(0)
