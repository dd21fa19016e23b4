"""Optimizer recipes: torch's AdamW, Adam and SGD, and a Muon that is fast on a CPU."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan et al., "Muon" (2024)


def orthogonalise(x: Float[Tensor, "... rows columns"]) -> Float[Tensor, "... rows columns"]:
    """Push every singular value towards 1, with five Newton–Schulz steps."""
    if x.shape[-2] > x.shape[-1]:
        return orthogonalise(x.mT).mT
    a, b, c = NEWTON_SCHULZ
    y = (x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)).reshape(-1, *x.shape[-2:])
    for _ in range(5):
        gram = y @ y.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        y = polynomial @ y
    return y.view(x.shape)


class Muon(Optimizer):
    """`torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, by default in the weights' own precision.

    torch's always orthogonalises in `bfloat16`, which is about 20 times slower on a CPU without it, and takes
    no stack of matrices. Here any leading axes are a stack.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float,
        weight_decay: float,
        momentum: float,
        bfloat16: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        self.bfloat16 = bfloat16

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                state["momentum"].lerp_(weight.grad, 1 - group["momentum"])
                by_shape[weight.shape].append(
                    (weight, weight.grad.lerp(state["momentum"], group["momentum"]))
                )
            for shape, members in by_shape.items():
                weights, updates = zip(*members, strict=True)
                rate = group["lr"] * 0.2 * max(shape[-2:]) ** 0.5
                stack = torch.stack(updates).bfloat16() if self.bfloat16 else torch.stack(updates)
                for weight, update in zip(weights, orthogonalise(stack), strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=rate)


@dataclass(frozen=True)
class Recipe:
    """An optimizer and its settings.

    `decay` acts on every weight: decoupled under "adamw" and "muon", as an L2 term in the gradient
    under "adam" and "sgd". `beta1` is SGD's momentum too. "muon" moves the blocks' matrices (momentum
    0.95) and leaves the rest to AdamW at the same rate.
    """

    optimizer: Literal["adamw", "muon", "adam", "sgd"]
    rate: float
    decay: float
    beta1: float = 0.9
    beta2: float = 0.999

    def build(
        self, weights: Mapping[str, Tensor], stack_axes: int = 0, bfloat16: bool = False
    ) -> list[Optimizer]:
        """The optimizers for `dict(model.named_parameters())`, or for a stack of such weights."""
        settings: dict[str, Any] = {"lr": self.rate, "weight_decay": self.decay, "fused": True}
        if self.optimizer == "sgd":
            return [SGD(weights.values(), momentum=self.beta1, **settings)]
        settings["betas"] = (self.beta1, self.beta2)
        if self.optimizer != "muon":
            return [{"adam": Adam, "adamw": AdamW}[self.optimizer](weights.values(), **settings)]
        matrices = {n: w for n, w in weights.items() if n.startswith("blocks.") and w.ndim == 2 + stack_axes}
        rest = [w for name, w in weights.items() if name not in matrices]
        return [Muon(matrices.values(), self.rate, self.decay, 0.95, bfloat16), AdamW(rest, **settings)]
