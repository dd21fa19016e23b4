import pytest
import torch
from tiny import SHAPE

from mechlib.lens import to_lens
from mechlib.sites import edited, recorded
from mechlib.training import generator, seeded
from mechlib.transformer import Transformer

SITES = [f"hook_{name}" for name in ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post")]
SITES += [f"attn.hook_{name}" for name in ("q", "k", "v", "z", "pattern")] + ["mlp.hook_pre", "mlp.hook_post"]


@pytest.fixture(scope="module")
def model():
    with seeded(0):
        return Transformer(SHAPE, embed_std=1).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def bridge(model):
    return to_lens(model)


@pytest.fixture(params=[3, 6], ids=["short context", "long context"])
def tokens(request):
    return torch.randint(7, (5, request.param), generator=generator(0))


@pytest.mark.parametrize("site", SITES)
def test_a_site_reads_and_edits_alike_in_our_model_and_in_a_bridge(model, bridge, tokens, site):
    name = f"blocks.1.{site}"
    _, cache = bridge.run_with_cache(tokens)
    expected = bridge.run_with_hooks(tokens, fwd_hooks=[(name, lambda x, hook: x * x.roll(1, 0))])
    assert not torch.allclose(expected, model(tokens), atol=1e-4)
    for subject in (model, bridge):
        with recorded(subject, [name]) as seen:
            subject(tokens)
        torch.testing.assert_close(seen[name], cache[name] if "pattern" in site else cache[name].flatten(2))
        with edited(subject, {name: lambda x: x * x.roll(1, 0)}):
            if site != "hook_resid_mid":  # there a bridge's own hook reaches only the MLP
                torch.testing.assert_close(subject(tokens), expected)
    torch.testing.assert_close(bridge(tokens), model(tokens))


def test_editing_resid_mid_changes_the_stream_itself_in_both(model, bridge, tokens):
    mid, mlp, post = (f"blocks.0.hook_{name}" for name in ("resid_mid", "mlp_out", "resid_post"))
    planted, logits = torch.randn(*tokens.shape, SHAPE.width, generator=generator(1)), []
    for subject in (model, bridge):
        with edited(subject, {mid: lambda _: planted}), recorded(subject, [mlp, post]) as seen:
            logits.append(subject(tokens))
        torch.testing.assert_close(seen[post] - seen[mlp], planted)
    torch.testing.assert_close(*logits)


def test_patching_the_stream_gives_the_other_inputs_logits(model, tokens):
    with recorded(model, ["blocks.0.hook_resid_post"]) as seen:
        expected = model(tokens.flip(0))
    with edited(model, {name: lambda _, value=value: value for name, value in seen.items()}):
        assert torch.equal(model(tokens), expected)
    with recorded(model, seen, keep=lambda x: x[:, -1]) as last:
        model(tokens.flip(0))
    assert all(torch.equal(last[name], seen[name][:, -1]) for name in seen)


def test_an_unknown_site_is_named_and_leaves_no_edit_behind(model, tokens):
    before, edits = (
        model(tokens),
        dict.fromkeys(["blocks.0.hook_mlp_out", "blocks.9.hook_z"], torch.zeros_like),
    )
    with pytest.raises(ValueError, match="no site 'blocks.9.hook_z'.*attn.hook_z"), edited(model, edits):
        pass
    assert torch.equal(model(tokens), before)
