from fractions import Fraction

import pytest
import torch
from torch.nn import functional as F

from mechlib.othello.engine import board
from mechlib.othello.public import load_public
from mechlib.training import seeded

BLOCK = {"attn.W_O": (2, 8, 16), "attn.b_O": (16,), "mlp.W_in": (16, 24), "mlp.b_in": (24,)}
BLOCK |= {"mlp.W_out": (24, 16), "mlp.b_out": (16,), "attn.mask": (59, 59), "attn.IGNORE": ()}
BLOCK |= {f"attn.W_{x}": (2, 16, 8) for x in "QKV"} | {f"attn.b_{x}": (2, 8) for x in "QKV"}
SHAPES = {"embed.W_E": (61, 16), "pos_embed.W_pos": (59, 16), "unembed.W_U": (16, 61), "unembed.b_U": (61,)}
SHAPES |= {f"blocks.{layer}.{name}": shape for layer in (0, 1) for name, shape in BLOCK.items()}
with seeded(0):
    LEGACY = {name: 0.3 * torch.randn(shape) for name, shape in SHAPES.items()}


def legacy_forward(tokens):
    x = LEGACY["embed.W_E"][tokens] + LEGACY["pos_embed.W_pos"]
    for layer in (0, 1):
        w = {name.split(".")[1]: LEGACY[f"blocks.{layer}.{name}"] for name in BLOCK}
        q, k, v = (F.layer_norm(x, [16]) @ w[f"W_{n}"] + w[f"b_{n}"][:, None] for n in "QKV")
        pattern = (q @ k.mT / 8**0.5 + torch.full((59, 59), -torch.inf).triu(1)).softmax(-1)
        x = x + (pattern @ v @ w["W_O"]).sum(0) + w["b_O"]
        x = x + F.gelu(F.layer_norm(x, [16]) @ w["W_in"] + w["b_in"]) @ w["W_out"] + w["b_out"]
    return F.layer_norm(x, [16]) @ LEGACY["unembed.W_U"] + LEGACY["unembed.b_U"]


def test_a_small_file_of_the_public_layout_gives_its_logits(tmp_path, monkeypatch):
    torch.save(LEGACY, tmp_path / "model.pth")
    asked, tokens = [], torch.arange(1, 60)
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *n: asked.append(n) or tmp_path / "model.pth"
    )
    for model in (load_public(tmp_path / "model.pth"), load_public()):
        torch.testing.assert_close(model(tokens[None])[0], legacy_forward(tokens), atol=1e-4, rtol=0)
    assert asked == [("NeelNanda/Othello-GPT-Transformer-Lens", "synthetic_model.pth")]


def test_tokens_are_the_public_models():
    assert board(8).openings.tolist() == [20, 27, 34, 41]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LEGACY | {"note": Fraction(1, 2)}, "tensors alone"),
        ([1, 2], "not a state dict"),
        ({"tok_emb.weight": torch.zeros(61, 16)}, "lacks 'embed.W_E'"),
        (LEGACY | {"blocks.0.ln1.w": torch.ones(16)}, "blocks.0.ln1.w"),
        (LEGACY | {"blocks.1.mlp.b_in": torch.ones(3)}, "do not fit"),
    ],
)
def test_other_contents_are_refused_by_name(tmp_path, content, cause):
    torch.save(content, tmp_path / "other.pth")
    with pytest.raises(ValueError, match=f"other.pth.*{cause}"):
        load_public(tmp_path / "other.pth")


@pytest.mark.parametrize("kept", [0, 100, 9000])
def test_a_truncated_file_is_refused_by_name(tmp_path, kept):
    torch.save(LEGACY, path := tmp_path / "cut.pth")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match="cut.pth is truncated"):
        load_public(path)
