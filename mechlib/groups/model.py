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


def multiply(
    model: Transformer, a: Int[Tensor, "*member pair"], b: Int[Tensor, "*member pair"], fused: bool = True
) -> Float[Tensor, "row order"]:
    """`model(prompts(a, b, order))[:, -1]`, for about a third of the arithmetic.

    Attention is causal, so `[a, op]` is computed once an element, not once a pair. The first layer's
    queries, keys and values depend on one token. The last layer matters only at the last position.
    Under dropout, pairs with the same `a` share that prefix's masks, which leaves the expected gradient
    as it is. `fused=False` avoids the CPU kernels, which neither `torch.vmap` nor a stack can enter.

    The stream is one row a distinct position, `[row, 1, width]`: every `a`, the `op` after each, each pair's
    `b`, and each pair's `=`. So at a site, `activation[-len(a):, -1]` is the last position, as in the model.
    The patterns and the first layer's `hook_z` are never formed. For a stack of models (`mechlib.stacking`),
    `a` and `b` have a row a member, and the members' streams and logits lie end to end.
    """
    order, pairs = model.shape.classes, a.shape[-1]
    fused = fused and a.is_cpu and model.embed.weight.dtype == torch.float32
    a, b = a.reshape(-1, pairs), b.reshape(-1, pairs)
    elements, op, equals = model.embed.weight.split([order, 1, 1], dim=-2)
    parts = zip((elements, op, elements, equals), model.pos_embed.weight.split(1, dim=-2), strict=True)
    table = torch.cat([vectors + position for vectors, position in parts], dim=-2).flatten(0, -2)
    token, row, keys = _rows(a, b, order)

    def last(rows: Tensor) -> Tensor:
        return rows.unflatten(0, (-1, 2 * order + 2 * pairs))[:, -pairs:].flatten(0, 1)

    x = F.embedding(token, table).unsqueeze(1)
    for layer, block in enumerate(cast(Iterable[Block], model.blocks)):
        x = block.hook_resid_pre(x)
        asking = normed = block.ln1(x.squeeze(1) if layer else table)
        if layer == len(model.blocks) - 1:
            x, keys, row = last(x), last(keys), last(row)
            asking = last(normed) if layer else normed
        q = block.attn.queries(asking)
        keep = block.attn.dropout(x.new_ones(x.shape[0], block.attn.heads, 4))
        k, v = block.attn.keys_values(normed)
        if layer:
            z = table_attention(q, k, v, torch.arange(x.shape[0], device=x.device), keys, keep, fused)
            attended = block.attn.o(block.attn.hook_z(z.unsqueeze(1)).flatten(-2))
        else:
            places = token[row], token[keys].where(keys >= 0, -1)
            if fused:  # with so few distinct values, it is cheaper to project them before they are mixed
                writes = torch.einsum("rhd,whd->rhw", v, block.attn.o.weight.unflatten(1, v.shape[1:]))
                attended = (
                    table_attention(q, k, writes, *places, keep, fused, summed=True) + block.attn.o.bias
                )
            else:
                attended = block.attn.o(table_attention(q, k, v, *places, keep, fused).flatten(1)).unsqueeze(
                    1
                )
        mlp = partial(fused_mlp, block.mlp) if fused and model.training else None
        x = block.absorb(x, attended, mlp)
    return model.read_out(x.squeeze(1))


def _rows(a: Int[Tensor, "member pair"], b: Int[Tensor, "member pair"], order: int) -> tuple[Tensor, ...]:
    """Each stream row's place in the table of tokens, its own number, and the rows that it attends to."""
    members, pairs = a.shape
    count = partial(torch.arange, device=a.device)
    member, elements, pair = count(members)[:, None], count(order).expand(members, -1), count(pairs)
    token = [elements, torch.full_like(elements, order), order + 1 + b, torch.full_like(b, 2 * order + 1)]
    first = member * (2 * order + 2 * pairs)
    prefix = torch.stack([first + elements, first + order + elements], dim=-1)
    ends = first + 2 * order + pair
    whole = torch.stack([first + a, first + order + a, ends, ends + pairs], dim=-1)
    seen = prefix[..., :1], prefix, whole[..., :3], whole
    keys = torch.cat([F.pad(rows, (0, 4 - rows.shape[-1]), value=-1) for rows in seen], dim=1).flatten(0, 1)
    return (torch.cat(token, dim=1) + member * (2 * order + 2)).flatten(), count(keys.shape[0]), keys
