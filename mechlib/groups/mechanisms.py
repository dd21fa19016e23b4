"""The interventions that tell how a circuit multiplies: in the last MLP, or before it."""

import torch
from torch import nn

from mechlib.groups.heads import frozen_gate_accuracy, patch_positions, path_fits
from mechlib.groups.interventions import Site
from mechlib.groups.task import Activations, Task
from mechlib.training import generator

MLP_TESTS = ("steering", "random steering", "additive", "top quarter", "random quarter")
EARLY_TESTS = ("frozen gates", "MLP 0 at b", "MLP 0 at b and =", "paths", "reversed paths", "product")


def mlp_tests(mlp_input: Site, neurons: Site) -> dict[str, float]:
    """Steering the worse operand, and its control for the better; then accuracy with the neurons made
    additive, and with a quarter of them restored: the most interacting, or random ones.
    """
    ranked = neurons.interaction_ranking()
    shuffled = torch.randperm(len(ranked), generator=generator(neurons.task.seed, "neurons"))
    quarter = len(ranked) // 4
    scores = [
        min(mlp_input.steer("left"), mlp_input.steer("right")),
        max(mlp_input.steer("left", control=True), mlp_input.steer("right", control=True)),
        *neurons.restore([ranked[:0], ranked[:quarter], shuffled[:quarter]]),
    ]
    return dict(zip(MLP_TESTS, scores, strict=True))


def early_tests(model: nn.Module, task: Task, fit: Activations, test: Activations) -> dict[str, float]:
    """Accuracy with layer 1's attention pattern frozen; how often the answer follows MLP 0's output from
    another pair; and the `path_fits` of layer 1's attention output, which is `fit` and `test`.
    """
    patched = [patch_positions(model, task.test[:1000], "blocks.0.hook_mlp_out", at) for at in ([2], [2, 3])]
    scores = [frozen_gate_accuracy(model, task, 1000), *patched]
    return dict(zip(EARLY_TESTS, scores, strict=False)) | path_fits(fit, test, task)
