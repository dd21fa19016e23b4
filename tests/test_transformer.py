import pytest
import torch

from mechlib.lens import to_lens
from mechlib.sites import recorded
from mechlib.training import seeded
from mechlib.transformer import Dropout, Shape, Transformer

SHAPE = Shape(vocab=11, classes=7, context=12, layers=3, width=16, heads=2, mlp_width=24)


@pytest.fixture
def model():
    with seeded(0):
        model = Transformer(SHAPE, embed_std=1.0).eval()
        for weight in model.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
        return model


@pytest.fixture
def tokens():
    return torch.randint(11, (5, 12), generator=torch.Generator().manual_seed(0))


def test_logits_equal_transformer_lens(model, tokens):
    torch.testing.assert_close(to_lens(model)(tokens), model(tokens), rtol=0, atol=1e-5)


def test_watching_the_pattern_changes_nothing(model, tokens):
    plain = model(tokens)
    with recorded(model, ["blocks.1.attn.hook_pattern"]) as seen:
        torch.testing.assert_close(model(tokens), plain)
    assert seen["blocks.1.attn.hook_pattern"].triu(1).count_nonzero() == 0


def test_attention_in_bfloat16_follows_float32(model, tokens):
    block = model.blocks[0]
    heads = [t.detach().bfloat16().requires_grad_() for t in block.project(model.embed_tokens(tokens))]
    half, single = block.attn.mix(*heads), block.attn.mix(*(t.float() for t in heads))
    assert half.dtype == torch.bfloat16
    torch.testing.assert_close(half.float(), single, rtol=0, atol=0.02)
    slopes = (torch.autograd.grad(z.float().square().sum(), heads) for z in (half, single))
    torch.testing.assert_close(*slopes, rtol=0.05, atol=0.05)


def test_the_last_queries_alone_match_the_whole_pass(model, tokens):
    block = model.blocks[0]
    q, k, v = block.project(model.embed_tokens(tokens))
    torch.testing.assert_close(block.attn.mix(q[:, -3:], k, v), block.attn.mix(q, k, v)[:, -3:])


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_drops_its_share_and_keeps_the_mean(p):
    with seeded(0):
        out = Dropout(p)(torch.ones(999, 401))
    assert out.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    assert (out == 0).float().mean() == pytest.approx(p, abs=0.003)
    assert torch.equal(Dropout(p).eval()(out), out)


def test_width_must_divide_among_heads():
    with pytest.raises(ValueError, match="multiple of heads"):
        Shape(4, 4, 4, layers=1, width=10, heads=4, mlp_width=8)
