"""The fast path's two fused operations, each with a numba kernel for float32 on a CPU.

With four keys a query, torch's attention spends its time gathering and reshaping. Its MLP sends every
hidden activation to memory and back, and evaluates the error function twice.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechlib.jit import kernel
from mechlib.transformer import MLP

Table = Float[Tensor, "row head head_width"]

BLOCK = 640  # rows whose hidden activations stay in a core's cache
_SPARE: dict[int, list[Tensor]] = defaultdict(list)  # used blocks by width; fresh memory costs page faults


def table_attention(
    q: Table,
    k: Table,
    v: Table,
    queries: Int[Tensor, " query"],
    keys: Int[Tensor, "query key"],
    keep: Float[Tensor, "query head key"],
    fused: bool,
    summed: bool = False,
) -> Float[Tensor, "query head head_width"]:
    """Query `i` is row `queries[i]` of `q`, and attends to the rows `keys[i]` of `k` and `v`.

    A key of -1 is absent, as are all after it. `keep` multiplies the pattern (dropout). With `summed`,
    the heads' results are added into one.
    """
    if fused:
        return _TableAttention.apply(q, k, v, queries, keys, keep, summed)
    rows = keys.where(keys >= 0, keys[:, :1])  # a key that is present: another model's row may hold NaN
    scores = (q[queries].unsqueeze(1) * k[rows]).sum(-1) * q.shape[-1] ** -0.5
    pattern = scores.masked_fill(keys.unsqueeze(-1) < 0, -torch.inf).softmax(1) * keep.mT
    z = (pattern.unsqueeze(-1) * v[rows]).sum(1)  # as a matrix product, it would be one of four terms a row
    return z.sum(1, keepdim=True) if summed else z


def fused_mlp(mlp: MLP, x: Float[Tensor, "... width"]) -> Float[Tensor, "... width"]:
    """`mlp(x)`, without calling its hooks."""
    return _FusedMLP.apply(x.flatten(0, -2), *mlp.parameters()).view(x.shape)


class _FusedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        x, w_in, b_in, w_out, b_out = inputs
        y, ctx.blocks = torch.empty_like(x), []
        for xs, ys in zip(x.split(BLOCK), y.split(BLOCK), strict=True):
            spare = _SPARE[len(w_in)]
            room = spare.pop() if spare else x.new_empty(2, BLOCK, len(w_in))
            hidden, slope = room[:, : len(xs)]
            torch.mm(xs, w_in.T, out=hidden)
            _gelu(*_arrays(hidden, b_in, slope))
            torch.addmm(b_out, hidden, w_out.T, out=ys)
            ctx.blocks.append(room)
        ctx.save_for_backward(x, w_in, w_out)
        return y

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor, ...]:
        x, w_in, w_out = ctx.saved_tensors
        dx, dw_in, dw_out = torch.empty_like(x), torch.zeros_like(w_in), torch.zeros_like(w_out)
        db_in = x.new_zeros(len(w_in))
        for xs, dxs, dys in zip(*(reversed(t.split(BLOCK)) for t in (x, dx, *dy)), strict=True):
            room = ctx.blocks.pop()
            hidden, slope = room[:, : len(xs)]
            dw_out.addmm_(dys.T, hidden)
            dhidden = torch.mm(dys, w_out, out=hidden)
            _gelu_backward(*_arrays(dhidden, slope, db_in))
            dw_in.addmm_(dhidden.T, xs)
            torch.mm(dhidden, w_in, out=dxs)
            _SPARE[len(w_in)].append(room)
        return dx, dw_in, db_in, dw_out, dy[0].sum(0)


class _TableAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, summed = arguments
        _, _, v, queries, _, keep = inputs
        pattern, z = (
            torch.empty_like(keep),
            v.new_zeros(len(queries), 1 if summed else v.shape[1], v.shape[2]),
        )
        _forward(*_arrays(*inputs, pattern, z))
        ctx.save_for_backward(*inputs, pattern)
        return z

    @staticmethod
    def backward(ctx: Any, *dz: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [table.new_zeros(table.shape) for table in ctx.saved_tensors[:3]]
        _backward(*_arrays(*ctx.saved_tensors, *dz, *gradients))
        return *gradients, None, None, None, None


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


@kernel
def _forward(q: Any, k: Any, v: Any, queries: Any, keys: Any, keep: Any, pattern: Any, z: Any) -> None:
    heads, width = q.shape[1:]
    scale = np.float32(width**-0.5)
    for i, query in enumerate(queries):
        seen = _present(keys, i)
        for h in range(heads):
            out = h % z.shape[1]
            top, total = np.float32(-3e38), np.float32(0)
            for j in range(seen):
                row, score = keys[i, j], np.float32(0)
                for d in range(width):
                    score += q[query, h, d] * k[row, h, d]
                pattern[i, h, j] = score * scale
                top = max(top, score * scale)
            for j in range(seen):
                pattern[i, h, j] = np.exp(pattern[i, h, j] - top)
                total += pattern[i, h, j]
            for j in range(seen):
                pattern[i, h, j] /= total
                row, weight = keys[i, j], pattern[i, h, j] * keep[i, h, j]
                for d in range(v.shape[2]):
                    z[i, out, d] += weight * v[row, h, d]


@kernel
def _backward(
    q: Any,
    k: Any,
    v: Any,
    queries: Any,
    keys: Any,
    keep: Any,
    pattern: Any,
    dz: Any,
    dq: Any,
    dk: Any,
    dv: Any,
) -> None:
    heads, width = q.shape[1:]
    scale = np.float32(width**-0.5)
    dpattern = np.empty(keys.shape[1], np.float32)
    for i, query in enumerate(queries):
        seen = _present(keys, i)
        for h in range(heads):
            out, mean = h % dz.shape[1], np.float32(0)
            for j in range(seen):
                row, weight, dot = keys[i, j], pattern[i, h, j] * keep[i, h, j], np.float32(0)
                for d in range(v.shape[2]):
                    dot += dz[i, out, d] * v[row, h, d]
                for d in range(v.shape[2]):
                    dv[row, h, d] += weight * dz[i, out, d]
                dpattern[j] = dot * keep[i, h, j]
                mean += dot * weight
            for j in range(seen):
                row, dscore = keys[i, j], pattern[i, h, j] * (dpattern[j] - mean) * scale
                for d in range(width):
                    dq[query, h, d] += dscore * k[row, h, d]
                for d in range(width):
                    dk[row, h, d] += dscore * q[query, h, d]


@kernel
def _present(keys: Any, i: int) -> int:
    count = 0
    while count < keys.shape[1] and keys[i, count] >= 0:
        count += 1
    return count


@kernel
def _gelu(hidden: Any, bias: Any, slope: Any) -> None:
    """Add the bias and apply the GELU in place, keeping its slope.

    The normal tail is Abramowitz and Stegun's 26.2.17 (error 7.5e-8). numba cannot vectorise `exp`, so the
    density is a short series for its 16th root, squared four times.
    """
    f = np.float32
    for i in range(len(hidden)):
        for j in range(len(bias)):
            x = hidden[i, j] + bias[j]
            size = min(abs(x), f(6.5))
            u = size * size * f(1 / 32)
            root = f(1) + u * (
                f(1) + u * (f(1 / 2) + u * (f(1 / 6) + u * (f(1 / 24) + u * (f(1 / 120) + u * f(1 / 720)))))
            )
            for _ in range(4):
                root *= root
            density = f(0.3989422804) / root if size < f(6.5) else f(0)
            t = f(1) / (f(1) + f(0.2316419) * size)
            series = f(-0.356563782) + t * (f(1.781477937) + t * (f(-1.821255978) + t * f(1.330274429)))
            tail = density * t * (f(0.319381530) + t * series)
            below = f(1) - tail if x > 0 else tail
            hidden[i, j], slope[i, j] = x * below, below + x * density


@kernel
def _gelu_backward(dhidden: Any, slope: Any, dbias: Any) -> None:
    for i in range(len(dhidden)):
        for j in range(len(dbias)):
            dhidden[i, j] *= slope[i, j]
            dbias[j] += dhidden[i, j]
