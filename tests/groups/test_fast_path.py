import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from mechlib.groups import SITES, Task, load_group, multiply, observe
from mechlib.groups.kernels import fused_mlp
from mechlib.groups.model import group_shape, prompts
from mechlib.lens import to_lens
from mechlib.training import seeded
from mechlib.transformer import MLP, Transformer


def random_model(order, layers=2, width=16, heads=2, dropout=0.0):
    model = Transformer(group_shape(order, layers, width, heads), dropout, embed_std=1.0)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model


def gradients(model, logits, target):
    return torch.autograd.grad(F.cross_entropy(logits, target), list(model.parameters()))


@given(st.integers(2, 9), st.integers(1, 3), st.sampled_from([1, 2, 4]), st.integers(1, 700), st.booleans())
def test_logits_and_gradients_equal_the_plain_model(order, layers, heads, pairs, fused):
    with seeded(order, pairs):
        model, (a, b, target) = random_model(order, layers, heads=heads), torch.randint(order, (3, pairs))
    fast, plain = multiply(model, a, b, fused), model(prompts(a, b, order))[:, -1]
    torch.testing.assert_close(fast, plain, rtol=0, atol=2e-5)
    torch.testing.assert_close(
        gradients(model, fast, target), gradients(model, plain, target), rtol=1e-3, atol=2e-5
    )


def test_kernels_equal_torch_under_the_same_dropout_masks():
    with seeded(0):
        model, (a, b, target) = random_model(6, dropout=0.3), torch.randint(6, (3, 50))
    results = []
    for fused in (True, False):
        with seeded(1):
            results.append(gradients(model, multiply(model, a, b, fused), target))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


def test_shared_masks_leave_the_expected_loss_unchanged():
    with seeded(0), torch.no_grad():
        model, (a, b) = random_model(4, dropout=0.3), torch.randint(4, (2, 16))
        target = model.eval()(prompts(a, b, 4))[:, -1].argmax(-1)
        clean = F.cross_entropy(multiply(model, a, b), target)
        model.train()
        fast = torch.stack([F.cross_entropy(multiply(model, a, b), target) for _ in range(400)])
        plain = F.cross_entropy(model(prompts(a, b, 4).repeat(400, 1))[:, -1], target.repeat(400))
    error = fast.std() / 20
    assert abs(fast.mean() - plain) < 5 * error < abs(clean - plain)


def test_the_fused_gelu_is_exact_to_float32_over_the_whole_line():
    mlp = MLP(1, 1)
    for name, weight in mlp.named_parameters():
        weight.data.fill_(name.endswith("weight"))
    x = torch.cat([torch.linspace(-12, 12, 4801), torch.tensor([-1e20, 1e20])])[:, None].requires_grad_()
    ours, exact = fused_mlp(mlp, x), F.gelu(x.double())
    torch.testing.assert_close(ours, exact.float(), rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, exact)), rtol=0, atol=2e-6)


def test_transformer_lens_gives_the_same_logits_sites_and_edits_at_full_size():
    with seeded(0):
        model = Transformer(group_shape(120), embed_std=1.0).eval()
    bridge, pairs = to_lens(model), Task(load_group("S5"), 0.4, 0).test[:64]
    torch.testing.assert_close(
        *(observe(m, pairs, SITES.values()) for m in (model, bridge)), rtol=0, atol=1e-4
    )
    plain = observe(model, pairs)["logits"]
    for site in SITES.values():
        ours, theirs = (
            observe(m, pairs, edits={site: lambda x, _: x.flip(0)})["logits"] for m in (model, bridge)
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)
        assert (ours - plain).abs().max() > 0.01, site


def test_the_split_is_a_partition_and_each_epoch_sees_each_pair_once():
    task = Task(load_group("S4"), 0.5, seed=3)
    ids = [(p.a * 24 + p.b).tolist() for p in (task.train, task.test)]
    assert len(ids[0]) == 288 and sorted(ids[0] + ids[1]) == list(range(576))
    epoch = [task.batch(step, 32) for step in range(9, 18)]
    assert sorted(i for p in epoch for i in (p.a * 24 + p.b).tolist()) == sorted(ids[0])
    assert not torch.equal(task.batch(0, 32).a, epoch[0].a)


def test_an_empty_side_is_refused():
    with pytest.raises(ValueError, match="leaves one side of the split empty"):
        Task(load_group("C2"), 0.05, 0)
