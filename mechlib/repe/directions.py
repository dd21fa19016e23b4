"""The four linear models of linear artificial tomography (LAT), each giving one direction a layer."""

from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Float
from scipy.cluster.vq import kmeans
from torch import Tensor
from torch.nn import functional as F

from mechlib.training import derive_seed, generator

Paired = Float[Tensor, "pair 2 layer width"]
"""The activations of each pair's positive text, then its negative one."""

PROBE_C = 0.1  # the inverse of the probe's L2 penalty


def differences(pairs: Paired) -> Float[Tensor, "pair layer width"]:
    return pairs[:, 0] - pairs[:, 1]


def random_signs(count: int, *seed: object) -> Float[Tensor, "pair 1 1"]:
    """−1 for a random half of the pairs: a difference times its sign is that of the pair in random order."""
    swap = torch.randperm(count, generator=generator("swap", *seed)) < count // 2
    return torch.where(swap, -1.0, 1.0)[:, None, None]


def swapped(pairs: Paired, *seed: object) -> Paired:
    """The pairs, with a random half of them in the other order."""
    return torch.where(random_signs(len(pairs), *seed)[..., None] < 0, pairs.flip(1), pairs)


def _pca(pairs: Paired, seed: int) -> Tensor:
    """With every difference in the same order, centring would subtract the very direction that is sought."""
    x = differences(swapped(pairs, seed)).transpose(0, 1)
    x = x - x.mean(1, keepdim=True)
    if x.shape[1] > x.shape[2]:
        return torch.linalg.eigh(x.mT @ x).eigenvectors[..., -1]
    return torch.einsum("lp,lpw->lw", torch.linalg.eigh(x @ x.mT).eigenvectors[..., -1], x)


def _kmeans(pairs: Paired, seed: int) -> Tensor:
    def between_centres(x: Tensor) -> Tensor:
        rng = np.random.default_rng(derive_seed(seed, "kmeans"))
        centres = kmeans((x - x.mean(0)).numpy(), 2, iter=4, rng=rng)[0]
        return torch.tensor(centres[0] - centres[-1])

    return torch.stack([between_centres(x) for x in pairs.flatten(0, 1).unbind(1)])


def _probe(pairs: Paired, _seed: int) -> Tensor:
    """L2 logistic regression. AdamW, as in `fit_probe`, evens out the weights and so bends the direction."""
    from sklearn.linear_model import LogisticRegression

    def weights(x: Tensor) -> Tensor:
        x = (x - x.mean(0)) / x.var(0).mean().sqrt().clamp(min=1e-12)
        probe = LogisticRegression(C=PROBE_C, max_iter=1000).fit(x.double().numpy(), [1, 0] * len(pairs))
        return torch.tensor(probe.coef_[0]).float()

    return torch.stack([weights(x) for x in pairs.flatten(0, 1).unbind(1)])


METHODS: dict[str, Callable[[Paired, int], Tensor]] = {
    "pca": _pca,
    "kmeans": _kmeans,
    "mean": lambda pairs, _seed: differences(pairs).mean(0),
    "probe": _probe,
}


def check_method(method: str, pairs: int) -> None:
    if method not in METHODS:
        raise ValueError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
    if pairs < (least := 2 if method == "pca" else 1):
        raise ValueError(f"{method} needs {least} or more pairs, not {pairs}")


def fit_directions(pairs: Paired, method: str = "mean", seed: int = 0) -> Float[Tensor, "layer width"]:
    """Unit directions towards the positive texts. "pca" and "kmeans" use the labels only for that sign."""
    check_method(method, len(pairs))
    directions = F.normalize(METHODS[method](pairs, seed), dim=-1)
    return directions if method in ("mean", "probe") else oriented(directions, pairs)


def oriented(directions: Float[Tensor, "layer width"], pairs: Paired) -> Float[Tensor, "layer width"]:
    """Each direction, signed to rank most pairs correctly; on an even vote, by the mean margin."""
    return directions * orientation(margins(directions, pairs))[:, None]


def orientation(gaps: Float[Tensor, "pair layer"]) -> Float[Tensor, " layer"]:
    return torch.where(gaps.sign().sum(0) + 0.5 * gaps.sum(0).sign() < 0, -1, 1).to(gaps)


def along(
    directions: Float[Tensor, "layer width"], x: Float[Tensor, "pair layer width"]
) -> Float[Tensor, "pair layer"]:
    """A few pairs at a time, so that the products stay in cache."""
    return torch.cat([(part * directions).sum(-1) for part in x.split(16)])


def margins(directions: Float[Tensor, "layer width"], pairs: Paired) -> Float[Tensor, "pair layer"]:
    return along(directions, differences(pairs))
