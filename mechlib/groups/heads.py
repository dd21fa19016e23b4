"""What each attention head of layer 1 writes, and whether it follows the path i → b(i) → a(b(i))."""

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from mechlib.groups.codes import Additive, r_squared, regress
from mechlib.groups.task import Activations, Pairs, Task, agreement, observe
from mechlib.sites import edited, recorded
from mechlib.transformer import Transformer

MIXED_VALUES, PATTERN = "blocks.1.attn.hook_z", "blocks.1.attn.hook_pattern"


@torch.no_grad()
def head_writes(model: Transformer, pairs: Pairs) -> Float[Tensor, "head pair width"]:
    """What each head adds to the last position; with the output bias they sum to the attention's output."""
    z = observe(model, pairs, [MIXED_VALUES])[MIXED_VALUES].unflatten(1, (model.shape.heads, -1))
    weight = model.get_parameter("blocks.1.attn.o.weight").unflatten(1, (model.shape.heads, -1))
    return torch.einsum("phd,whd->hpw", z, weight)


@torch.no_grad()
def frozen_gate_accuracy(model: nn.Module, task: Task, pairs: int = 2000) -> float:
    """Test accuracy when layer 1 attends to every pair as it does on average to training pairs.

    The values still depend on the pair.
    """
    with recorded(model, [PATTERN]) as seen:
        model(task.fit[:pairs].tokens)
    with edited(model, {PATTERN: lambda pattern: seen[PATTERN].mean(0).expand_as(pattern)}):
        return agreement(model(task.test[:pairs].tokens)[:, -1], task.test.product[:pairs])


def path_fits(x_fit: Activations, x_test: Activations, task: Task) -> dict[str, float]:
    """How much of an activation's interaction (what the additive fit misses) three sets of features explain.

    "paths" are the indicators of (i, b(i), a(b(i))); "reversed paths", the control, those of
    (i, a(i), b(a(i))); and "product" those of the product itself. Each is fitted on
    training pairs and scored as R² on test pairs. A group that is not given as permutations has no paths.
    """

    def interaction(fit: Tensor, test: Tensor) -> tuple[Tensor, Tensor]:
        additive = Additive.fit(fit, task.fit)
        return fit - additive(task.fit), test - additive(task.test)

    sides = task.fit, task.test
    features = {}
    if task.group.permutations is not None:
        matrices = F.one_hot(torch.tensor(task.group.permutations)).to(x_fit)
        for name, (first, second) in (("paths", "ba"), ("reversed paths", "ab")):
            steps = [(matrices[getattr(pairs, first)], matrices[getattr(pairs, second)]) for pairs in sides]
            features[name] = [(one[..., None] * two[:, None]).flatten(1) for one, two in steps]
    features["product"] = [F.one_hot(pairs.product, pairs.order).to(x_fit) for pairs in sides]
    target, truth = interaction(x_fit, x_test)
    inputs = {name: interaction(*both) for name, both in features.items()}
    return {name: r_squared(truth, regress(fit, target, test)).item() for name, (fit, test) in inputs.items()}


@torch.no_grad()
def patch_positions(model: nn.Module, pairs: Pairs, site: str, positions: list[int]) -> float:
    """Give each pair the next pair's activation at these positions; how often does the answer follow?"""

    def swap(activation: Tensor) -> Tensor:
        activation = activation.clone()
        activation[:, positions] = activation[:, positions].roll(-1, 0)
        return activation

    with edited(model, {site: swap}):
        return agreement(model(pairs.tokens)[:, -1], pairs.product.roll(-1))
