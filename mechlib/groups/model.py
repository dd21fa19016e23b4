"""The Transformer that multiplies group elements, and a fast path that shares work between pairs."""

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional as F

from mechlib.transformer import Shape, Transformer

Elements = Int[Tensor, " pair"]


def group_shape(order: int, layers: int = 2, width: int = 128, heads: int = 4) -> Shape:
    return Shape(order + 2, order, context=4, layers=layers, width=width, heads=heads, mlp_width=4 * width)


def prompts(a: Elements, b: Elements, order: int) -> Int[Tensor, "pair 4"]:
    """The tokens `[a, op, b, =]`. Elements keep their indices; `op` and `=` follow them."""
    return torch.stack([a, torch.full_like(a, order), b, torch.full_like(a, order + 1)], dim=1)


def multiply(model: Transformer, a: Elements, b: Elements) -> Float[Tensor, "pair order"]:
    """`model(prompts(a, b, order))[:, -1]`, for about a third of the arithmetic.

    Attention is causal, so `[a, op]` is computed once an element, not once a pair. The first layer's
    queries, keys and values depend on one token. The last layer matters only at the last position.
    Under dropout, pairs with the same `a` share that prefix's masks, which leaves the expected gradient
    as it is.
    """
    order = model.shape.classes
    elements = torch.arange(order, device=a.device)
    prefix, suffix = model.embed_tokens(prompts(elements, elements, order)).split(2, dim=1)
    tail = _rows(suffix, b)
    for layer, block in enumerate(model.blocks):
        last = layer == len(model.blocks) - 1
        normed_prefix, normed_tail = block.ln1(prefix), block.ln1(tail if layer else suffix)
        k_prefix, v_prefix = block.attn.keys_values(normed_prefix)
        qkv = (
            block.attn.queries(normed_tail[:, -1:] if last else normed_tail),
            *block.attn.keys_values(normed_tail),
        )
        q, k, v = qkv if layer else (_rows(t, b) for t in qkv)
        k, v = (torch.cat([_rows(p, a), t], dim=1) for p, t in ((k_prefix, k), (v_prefix, v)))
        if not last:
            prefix = block.finish(
                prefix, block.attn.mix(block.attn.queries(normed_prefix), k_prefix, v_prefix)
            )
        tail = block.finish(tail[:, -1:] if last else tail, block.attn.mix(q, k, v))
    return model.read_out(tail[:, -1])


def _rows(table: Tensor, index: Elements) -> Tensor:
    """`table[index]`, by the route whose backward pass is fastest."""
    return F.embedding(index, table.flatten(1)).unflatten(1, table.shape[1:])
