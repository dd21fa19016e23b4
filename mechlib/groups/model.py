"""The Transformer that multiplies group elements, and a fast path that shares work between pairs."""

from collections.abc import Iterable
from functools import partial
from typing import cast

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional as F

from mechlib.groups.kernels import fused_mlp, table_attention
from mechlib.transformer import Block, Shape, Transformer

Elements = Int[Tensor, " pair"]


def group_shape(order: int, layers: int = 2, width: int = 128, heads: int = 4) -> Shape:
    return Shape(order + 2, order, context=4, layers=layers, width=width, heads=heads, mlp_width=4 * width)


def prompts(a: Elements, b: Elements, order: int) -> Int[Tensor, "pair 4"]:
    """The tokens `[a, op, b, =]`. Elements keep their indices; `op` and `=` follow them."""
    return torch.stack([a, torch.full_like(a, order), b, torch.full_like(a, order + 1)], dim=1)


def multiply(model: Transformer, a: Elements, b: Elements, fused: bool = True) -> Float[Tensor, "pair order"]:
    """`model(prompts(a, b, order))[:, -1]`, for about a third of the arithmetic.

    Attention is causal, so `[a, op]` is computed once an element, not once a pair. The first layer's
    queries, keys and values depend on one token. The last layer matters only at the last position.
    Under dropout, pairs with the same `a` share that prefix's masks, which leaves the expected gradient
    as it is. `fused=False` avoids the CPU kernels, which `torch.vmap` cannot enter.

    The stream is one row a distinct position, `[row, 1, width]`: every `a`, the `op` after each, each pair's
    `b`, and each pair's `=`. So at a site, `activation[-len(a):, -1]` is the last position, as in the model.
    The patterns and the first layer's `hook_z` are never formed.
    """
    order, pairs = model.shape.classes, len(a)
    fused = fused and a.is_cpu and model.embed.weight.dtype == torch.float32
    elements = torch.arange(order, device=a.device)
    tokens = model.embed_tokens(prompts(elements, elements, order))
    table = torch.cat([tokens[:, 0], tokens[:1, 1], tokens[:, 2], tokens[:1, 3]])
    op, equals = torch.full_like(elements, order), torch.full_like(a, len(table) - 1)
    token = torch.cat([elements, op, order + 1 + b, equals])  # each stream row's place in the table
    row = torch.arange(len(token), device=a.device)
    prefix = row[: 2 * order].view(2, order).T
    whole = torch.cat([prefix[a], row[2 * order :].view(2, pairs).T], dim=1)  # each pair's four stream rows
    seen = prefix[:, :1], prefix, whole[:, :3], whole
    keys = torch.cat([F.pad(rows, (0, 4 - rows.shape[1]), value=-1) for rows in seen])

    x = F.embedding(token, table).unsqueeze(1)
    for layer, block in enumerate(cast(Iterable[Block], model.blocks)):
        x = block.hook_resid_pre(x)
        normed = block.ln1(x.squeeze(1) if layer else table)
        if layer == len(model.blocks) - 1:
            x, keys = x[-pairs:], whole
        q = block.attn.queries(normed[-len(x) :] if layer else normed)
        keep = block.attn.dropout(torch.ones(len(x), block.attn.heads, 4, dtype=x.dtype, device=x.device))
        k, v = block.attn.keys_values(normed)
        if layer:
            z = block.attn.hook_z(table_attention(q, k, v, row[: len(x)], keys, keep, fused).unsqueeze(1))
            attended = block.attn.o(z.flatten(-2))
        else:  # with so few distinct values, it is cheaper to project them before they are mixed
            places = token[-len(x) :], token[keys].where(keys >= 0, -1)
            writes = torch.einsum("rhd,whd->rhw", v, block.attn.o.weight.unflatten(1, v.shape[1:]))
            attended = table_attention(q, k, writes, *places, keep, fused, summed=True) + block.attn.o.bias
        mlp = partial(fused_mlp, block.mlp) if fused and model.training else None
        x = block.absorb(x, attended, mlp)
    return model.read_out(x.squeeze(1))
