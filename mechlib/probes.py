"""Probes: what can be read from an activation, by a map fitted on some examples and scored on others."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional as F

from mechlib.training import Job, seeded, train


class Probe(nn.Module):
    """Reads one or several `classes`-way labels from an activation; `hidden` units make it non-linear.

    Logits have the shape `[..., *labels, classes]`. Inputs are centred and scaled by fixed buffers.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int, classes: int, labels: tuple[int, ...] = (), hidden: int = 0) -> None:
        super().__init__()
        self.logit_shape = torch.Size((*labels, classes))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(()))
        self.hidden = nn.Sequential(nn.Linear(width, hidden), nn.ReLU()) if hidden else nn.Identity()
        self.out = nn.Linear(hidden or width, self.logit_shape.numel())

    def forward(self, x: Float[Tensor, "... width"]) -> Tensor:
        return self.out(self.hidden((x - self.mean) / self.scale)).unflatten(-1, self.logit_shape)

    @torch.no_grad()
    def accuracy(self, x: Float[Tensor, "n width"], y: Int[Tensor, "n ..."]) -> float:
        chunks = zip(x.split(4096), y.split(4096), strict=True)
        return sum(int((self(xs).argmax(-1) == ys).sum()) for xs, ys in chunks) / y.numel()


def fit_probe(
    x: Float[Tensor, "n width"],
    y: Int[Tensor, "n ..."],
    classes: int,
    *,
    hidden: int = 0,
    steps: int = 1000,
    batch: int = 256,
    rate: float = 1e-2,
    decay: float = 0.01,
    seed: int = 0,
) -> Probe:
    """A probe trained on cross-entropy with AdamW, its rate falling linearly to zero."""
    x = x.detach()
    with seeded(seed, "probe"):
        probe = Probe(x.shape[-1], classes, tuple(y.shape[1:]), hidden).to(x.device)
    probe.mean, probe.scale = x.mean(0).float(), x.var(0).mean().sqrt().float().clamp(min=1e-12)

    def loss_at(_step: int) -> Tensor:
        rows = torch.randint(len(x), (batch,)).to(x.device) if batch < len(x) else slice(None)
        return F.cross_entropy(probe(x[rows]).movedim(-1, 1), y[rows].long())  # faster off the last axis

    optimizer = torch.optim.AdamW(probe.parameters(), lr=rate, weight_decay=decay, fused=True)
    with torch.enable_grad():
        train(probe, [(optimizer, lambda step: 1 - step / steps)], loss_at, steps=steps, seed=seed, job=Job())
    return probe.requires_grad_(False)


def class_means(
    x: Float[Tensor, "n width"], y: Int[Tensor, " n"], classes: int
) -> Float[Tensor, "classes width"]:
    """The mean of `x` in each class; the overall mean for a class with no example."""
    mean = x.mean(0)
    sums = x.new_zeros(classes, x.shape[1]).index_add(0, y, x - mean)
    return mean + sums / class_sizes(y, classes).clamp(min=1)[:, None]


def class_sizes(y: Int[Tensor, " n"], classes: int) -> Int[Tensor, " classes"]:
    """`y.bincount`, which `torch.vmap` cannot batch."""
    return y.new_zeros(classes).scatter_add(0, y, torch.ones_like(y))


@torch.no_grad()
def discriminant_probe(
    x: Float[Tensor, "n width"], y: Int[Tensor, " n"], classes: int, ridge: float = 1e-3
) -> Probe:
    """A linear probe in closed form: Fisher's discriminant, with equal priors.

    `ridge` is added to the within-class covariance, as a fraction of the mean variance of `x`.
    """
    with seeded("probe"):
        probe = Probe(x.shape[-1], classes).to(x.device)
    probe.mean, probe.scale = x.mean(0), x.var(0).mean().sqrt().clamp(min=1e-12)
    x = (x - probe.mean) / probe.scale
    means = class_means(x, y, classes)
    within = x - means[y]
    covariance = (within.T @ within).double() / len(x) + ridge * torch.eye(x.shape[1], device=x.device)
    probe.out.weight.copy_(torch.linalg.solve(covariance, means.T.double()).T)
    probe.out.bias.copy_(-0.5 * (probe.out.weight * means).sum(1))
    return probe.requires_grad_(False)
