"""What each attention head of layer 1 writes, and whether it follows the path i → b(i) → a(b(i))."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechlib.groups.codes import Additive, r_squared, regress
from mechlib.groups.task import Activations, Pairs, Task, accuracy, observe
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
def frozen_gate_accuracy(bridge: nn.Module, task: Task, pairs: int = 2000) -> float:
    """Test accuracy when layer 1 attends to every pair as it does on average to training pairs.

    The values still depend on the pair. This needs a TransformerLens bridge: the fast path forms no pattern.
    """
    with recorded(bridge, [PATTERN]) as seen:
        bridge(task.fit[:pairs].tokens)
    with edited(bridge, {PATTERN: lambda pattern: seen[PATTERN].mean(0).expand_as(pattern)}):
        return accuracy(bridge, task.test[:pairs])


def path_fits(x_fit: Activations, x_test: Activations, task: Task) -> dict[str, float]:
    """How much of an activation's interaction (what the additive fit misses) three sets of features explain.

    "paths" are the indicators of (i, b(i), a(b(i))); "reversed paths", the control, those of
    (i, a(i), b(a(i))); and "product" those of (i, a(b(i))), which the paths sum to. Each is fitted on training
    pairs and scored as R² on test pairs. The group must be one of permutations.
    """
    if task.group.permutations is None:
        raise ValueError(f"{task.group.name} is not given as permutations, so it has no paths")
    images = torch.tensor(task.group.permutations, device=x_fit.device)
    matrices = torch.eye(images.shape[1], device=x_fit.device)[images]

    def paths(first: Tensor, second: Tensor) -> Tensor:
        return (matrices[first][..., None] * matrices[second][:, None]).flatten(1)

    def interaction(fit: Tensor, test: Tensor) -> tuple[Tensor, Tensor]:
        additive = Additive.fit(fit, task.fit)
        return fit - additive(task.fit), test - additive(task.test)

    features = {
        "paths": [paths(pairs.b, pairs.a) for pairs in (task.fit, task.test)],
        "reversed paths": [paths(pairs.a, pairs.b) for pairs in (task.fit, task.test)],
        "product": [matrices[pairs.product].flatten(1) for pairs in (task.fit, task.test)],
    }
    target, truth = interaction(x_fit, x_test)
    sides = {name: interaction(*both) for name, both in features.items()}
    return {name: r_squared(truth, regress(fit, target, test)) for name, (fit, test) in sides.items()}
