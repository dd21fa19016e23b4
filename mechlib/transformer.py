"""A pre-LayerNorm causal Transformer whose weights and sites carry TransformerLens's names.

A site is an `nn.Identity`, so torch's own forward hooks read and edit it (see `mechlib.sites`). Blocks
expose their stages (`project`, `mix`, `finish`), which lets a study skip or share work without
copying the arithmetic.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional as F

Stream = Float[Tensor, "batch pos width"]
Heads = Float[Tensor, "batch pos head head_width"]


@dataclass(frozen=True)
class Shape:
    """The sizes of a `Transformer`: `vocab` tokens in, `classes` logits out, `context` positions."""

    vocab: int
    classes: int
    context: int
    layers: int
    width: int
    heads: int
    mlp_width: int

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")


class Dropout(nn.Dropout):
    """Dropout that cuts each 64-bit random number into four; torch's draws one an element, slowly."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p):
            return input
        if not input.is_cpu:  # torch's own would tie a compiled stack to one number of members
            return input * (torch.rand(input.shape, device=input.device) >= self.p) / (1 - self.p)
        words = torch.randint(-(2**63), 2**63 - 1, (input.numel() // 4 + 1,))
        draws = words.view(torch.int16)[: input.numel()].view(input.shape)
        keep = (draws.float() - round(self.p * 2**16 - 2**15 - 1)).clamp(0, 1)
        return input * keep.mul_(1 / (1 - self.p)).to(input.dtype)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.hook_q, self.hook_k, self.hook_v = nn.Identity(), nn.Identity(), nn.Identity()
        self.hook_pattern, self.hook_z = nn.Identity(), nn.Identity()
        self.dropout = Dropout(dropout)

    def queries(self, x: Stream) -> Heads:
        return self.hook_q(self.q(x).unflatten(-1, (self.heads, -1)))

    def keys_values(self, x: Stream) -> tuple[Heads, Heads]:
        k, v = (linear(x).unflatten(-1, (self.heads, -1)) for linear in (self.k, self.v))
        return self.hook_k(k), self.hook_v(v)

    def mix(self, q: Heads, k: Heads, v: Heads) -> Heads:
        """Attend causally. With fewer queries than keys, the queries are the last positions'."""
        queries, keys = q.shape[1], k.shape[1]
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        # The fused kernel hides the pattern. In bfloat16 on a CPU, it and softmax are 3 to 4 times slower.
        half = q.is_cpu and q.dtype == torch.bfloat16
        if queries == keys and not (half or self.hook_pattern._forward_hooks):
            z = F.scaled_dot_product_attention(
                q, k, v, dropout_p=self.dropout.p * self.training, is_causal=True
            )
        else:
            future = q.new_full((queries, keys), -torch.inf).triu(keys - queries + 1)
            scores = torch.add(future, q @ k.mT, alpha=q.shape[-1] ** -0.5)
            pattern = (scores.float() if half else scores).softmax(-1).to(v.dtype)
            z = self.dropout(self.hook_pattern(pattern)) @ v
        return self.hook_z(z.transpose(1, 2))


class MLP(nn.Module):
    def __init__(self, width: int, mlp_width: int) -> None:
        super().__init__()
        self.add_module("in", nn.Linear(width, mlp_width))
        self.out = nn.Linear(mlp_width, width)
        self.hook_pre, self.hook_post = nn.Identity(), nn.Identity()

    def forward(self, x: Stream) -> Stream:
        return self.out(self.hook_post(F.gelu(self.hook_pre(getattr(self, "in")(x)))))


class Block(nn.Module):
    """Attention, then an MLP. Dropout acts on the attention pattern and on both writes to the stream."""

    def __init__(self, shape: Shape, dropout: float) -> None:
        super().__init__()
        self.ln1, self.ln2 = nn.LayerNorm(shape.width), nn.LayerNorm(shape.width)
        self.attn = Attention(shape.width, shape.heads, dropout)
        self.mlp = MLP(shape.width, shape.mlp_width)
        self.dropout = Dropout(dropout)
        self.hook_resid_pre, self.hook_resid_mid, self.hook_resid_post = (nn.Identity() for _ in range(3))
        self.hook_attn_out, self.hook_mlp_out = nn.Identity(), nn.Identity()

    def project(self, x: Stream) -> tuple[Heads, Heads, Heads]:
        """The queries, keys and values of the stream `x`."""
        x = self.ln1(x)
        return self.attn.queries(x), *self.attn.keys_values(x)

    def finish(self, x: Stream, z: Heads) -> Stream:
        """Everything after the heads have mixed their values `z`; it acts on each position alone."""
        return self.absorb(x, self.attn.o(z.flatten(-2)))

    def absorb(self, x: Stream, attended: Stream, mlp: Callable[[Stream], Stream] | None = None) -> Stream:
        """Everything after attention's output. `mlp` may be a faster way to compute `self.mlp`."""
        x = self.hook_resid_mid(x + self.dropout(self.hook_attn_out(attended)))
        return self.hook_resid_post(x + self.dropout(self.hook_mlp_out((mlp or self.mlp)(self.ln2(x)))))

    def forward(self, x: Stream) -> Stream:
        x = self.hook_resid_pre(x)
        return self.finish(x, self.attn.mix(*self.project(x)))


class Transformer(nn.Module):
    """Embeddings start at N(0, `embed_std`²); the linear layers keep torch's default initialisation."""

    def __init__(self, shape: Shape, dropout: float = 0.0, embed_std: float = 0.02) -> None:
        super().__init__()
        self.shape = shape
        self.embed = nn.Embedding(shape.vocab, shape.width)
        self.pos_embed = nn.Embedding(shape.context, shape.width)
        self.blocks = nn.ModuleList(Block(shape, dropout) for _ in range(shape.layers))
        self.ln_final = nn.LayerNorm(shape.width)
        self.unembed = nn.Linear(shape.width, shape.classes, bias=False)
        with torch.no_grad():
            self.embed.weight *= embed_std
            self.pos_embed.weight *= embed_std

    @classmethod
    def from_weights(cls, shape: Shape, weights: Mapping[str, Tensor]) -> Self:
        """A float32 model in evaluation mode, from a state dict of any float type."""
        model = cls(shape)
        model.load_state_dict(weights)
        return model.eval()

    def embed_tokens(self, tokens: Int[Tensor, "batch pos"]) -> Stream:
        return self.embed(tokens) + self.pos_embed.weight[: tokens.shape[1]]

    def read_out(self, x: Float[Tensor, "... width"]) -> Float[Tensor, "... classes"]:
        return self.unembed(self.ln_final(x))

    def forward(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos classes"]:
        x = self.embed_tokens(tokens)
        for block in self.blocks:
            x = block(x)
        return self.read_out(x)
