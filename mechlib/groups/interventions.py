"""Causal tests at the last position. Each is fitted on training pairs and scored on test pairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechlib.groups.characters import Sector
from mechlib.groups.codes import TINY, Additive, Code, ideal_code, product_code
from mechlib.groups.model import Elements
from mechlib.groups.task import Activations, Pairs, Task, accuracy, observe
from mechlib.training import generator


@dataclass(frozen=True)
class Site:
    """One site of one model, ready for interventions: `x` is its activations on the task's `fit` pairs."""

    model: nn.Module
    task: Task
    name: str
    x: Activations
    test: Pairs

    @classmethod
    def of(cls, model: nn.Module, task: Task, name: str, pairs: int = 2000) -> "Site":
        """Interventions will be scored on the first `pairs` test pairs, which are a random sample."""
        return cls(model, task, name, observe(model, task.fit, [name])[name], task.test[:pairs])

    @cached_property
    def additive(self) -> Additive:
        return Additive.fit(self.x, self.task.fit)

    @cached_property
    def code(self) -> Code:
        """The mean activation for each product, without the operands' additive part.

        On a sample of pairs that part leaks into the means, and a later layer can multiply the leak out.
        """
        return self.additive.mean + product_code(self.x - self.additive(self.task.fit), self.task.fit)

    def force_product(self) -> float:
        """Overwrite the site with the code of a wrong product; how often is that the answer?"""
        code, target = self.code, self._others(self.test.product)
        return accuracy(self.model, self.test, {self.name: lambda _, rows: code[target[rows]]}, target)

    def steer(self, operand: Literal["left", "right"], control: bool = False) -> float:
        """Swap one operand's additive code for another element's; how often does the answer follow the law?

        The control adds a random vector of the same length.
        """
        additive, test, left = self.additive, self.test, operand == "left"
        code, old = (additive.left, test.a) if left else (additive.right, test.b)
        new = self._others(old)
        shift = code[new] - code[old]
        if control:
            noise = self._noise(*shift.shape)
            shift = noise * (shift.norm(dim=1) / noise.norm(dim=1))[:, None]
        target = self.task.table[new, test.b] if left else self.task.table[test.a, new]
        return accuracy(self.model, test, {self.name: lambda x, rows: x + shift[rows]}, target)

    def interaction_ranking(self) -> Tensor:
        """The site's units, from the most variance beyond the additive fit to the least."""
        return (self.x - self.additive(self.task.fit)).var(0).argsort(descending=True)

    def restore(self, units: Sequence[Tensor]) -> list[float]:
        """Accuracy with every unit replaced by its additive fit, except those in each given set."""
        additive = self.additive(self.test)

        def score(kept: Tensor) -> float:
            mask = torch.isin(torch.arange(self.x.shape[1]), kept.cpu()).to(self.x.device)
            return accuracy(self.model, self.test, {self.name: lambda x, rows: x.where(mask, additive[rows])})

        return [score(kept) for kept in units]

    def subspace(self, chosen: Sequence[Sector]) -> Float[Tensor, "width rank"]:
        """An orthonormal basis of the directions in which the site writes these sectors of the product."""
        return torch.linalg.svd(ideal_code(chosen, self.x).T @ self.code, full_matrices=False).Vh.T

    def ablate(self, chosen: Sequence[Sector], controls: int = 3) -> dict[str, float]:
        """Accuracy with only the sectors' subspace kept, and with it removed, by one fixed projector.

        The controls, averaged over random subspaces of the same rank, are matched in variance too. "keep
        random" scales what it keeps up to the sector's variance. "remove random" subtracts the very
        coordinates that removal does, along random directions.
        """
        mean, basis = self.x.mean(0), self.subspace(chosen)
        centred, identity = self.x - mean, torch.eye(len(mean), device=mean.device)

        def score(matrix: Tensor) -> float:
            return accuracy(self.model, self.test, {self.name: lambda x, _: mean + (x - mean) @ matrix})

        scores = {"keep": score(basis @ basis.T), "remove": score(identity - basis @ basis.T)}
        kept, removed = [], []
        for noise in self._noise(controls, *basis.shape):
            random = torch.linalg.qr(noise).Q
            gain = (centred @ basis).norm() / (centred @ random).norm().clamp(min=TINY)
            kept.append(score(gain * random @ random.T))
            removed.append(score(identity - basis @ random.T))
        return scores | {"keep random": sum(kept) / controls, "remove random": sum(removed) / controls}

    def _others(self, elements: Elements) -> Elements:
        """A random different element in place of each."""
        order = self.task.group.order
        offsets = torch.randint(1, order, elements.shape, generator=generator(self.task.seed, "others"))
        return (elements + offsets.to(elements.device)) % order

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=generator(self.task.seed, "control")).to(self.x)
