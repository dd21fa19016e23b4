import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import SHAPE

from mechlib.optimizers import NEWTON_SCHULZ, Muon, Recipe, orthogonalise
from mechlib.training import generator
from mechlib.transformer import Transformer


def moved(build, start, gradients):
    weight = start.clone().requires_grad_()
    optimizer = build(weight)
    for weight.grad in gradients.clone():
        optimizer.step()
    return weight.detach() - start


def ours(weight):
    return Muon([weight], lr=0.02, weight_decay=0.5, momentum=0.95)


@pytest.mark.parametrize("shape", [(8, 32), (32, 8), (24, 16)])
def test_muon_moves_a_weight_as_torchs_does(shape):
    start, *gradients = torch.randn(7, *shape, generator=generator(shape))

    def error(**changed):
        settings = {"lr": 0.02, "weight_decay": 0.5, "momentum": 0.95, "adjust_lr_fn": "match_rms_adamw"}
        theirs = moved(lambda w: torch.optim.Muon([w], **settings | changed), start, torch.stack(gradients))
        return (moved(ours, start, torch.stack(gradients)) - theirs).norm() / theirs.norm()

    assert error() < 0.015  # torch's works in bfloat16
    assert min(error(nesterov=False), error(momentum=0.8), error(weight_decay=0.4)) > 0.03


def test_muon_in_bfloat16_follows_float32():
    start, *gradients = torch.randn(7, 24, 16, generator=generator(0))
    half, single = (
        moved(build, start, torch.stack(gradients))
        for build in (lambda weight: Muon([weight], 0.02, 0.5, 0.95, bfloat16=True), ours)
    )
    assert half.dtype == torch.float32 and 0 < (half - single).norm() / single.norm() < 0.02


@given(st.integers(1, 9), st.integers(1, 9), st.floats(1e-3, 1e3))
def test_orthogonalising_applies_the_polynomial_to_the_singular_values(rows, columns, scale):
    x = scale * torch.randn(rows, columns, generator=generator(rows, columns), dtype=torch.float64)
    u, s, vh = torch.linalg.svd(x / x.norm(), full_matrices=False)
    for _ in range(5):
        s = sum(coefficient * s**power for coefficient, power in zip(NEWTON_SCHULZ, (1, 3, 5), strict=True))
    torch.testing.assert_close(orthogonalise(x), u * s @ vh)
    assert not orthogonalise(0 * x).any()


def test_a_stack_moves_as_its_matrices_do_alone():
    draws = torch.randn(4, 3, 10, 6, generator=generator(0)) * torch.tensor([1, 10, 0.1]).view(3, 1, 1)
    alone = [moved(ours, draws[0, i], draws[1:, i]) for i in range(3)]
    torch.testing.assert_close(moved(ours, draws[0], draws[1:]), torch.stack(alone))


@pytest.mark.parametrize("stack", [(), (3,)])
def test_muon_takes_the_blocks_matrices_and_adamw_the_rest(stack):
    weights = {
        n: w.detach().expand(*stack, *w.shape).clone() for n, w in Transformer(SHAPE).named_parameters()
    }
    muon, adamw = (
        {name for name, w in weights.items() if any(w is p for p in optimizer.param_groups[0]["params"])}
        for optimizer in Recipe("muon", 0.01, 0.1).build(weights, len(stack))
    )
    linear = ["attn.q", "attn.k", "attn.v", "attn.o", "mlp.in", "mlp.out"]
    assert muon == {f"blocks.{i}.{name}.weight" for i in (0, 1) for name in linear}
    assert adamw == set(weights) - muon


@pytest.mark.parametrize(("optimizer", "change"), [("adamw", -0.1), ("sgd", -0.1), ("adam", -0.01)])
def test_decay_is_decoupled_or_in_the_gradient_as_documented(optimizer, change):
    """With no gradient, decay takes rate × decay × w; Adam alone normalises that to a step of its rate."""
    recipe = Recipe(optimizer, rate=0.01, decay=2.0)
    step = moved(lambda w: recipe.build({"w": w})[0], torch.tensor([5.0]), torch.zeros(1, 1))
    assert step.item() == pytest.approx(change, rel=1e-3)
