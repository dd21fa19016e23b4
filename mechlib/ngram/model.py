"""The shared Transformer with n-gram memory, and its loss without the full matrix of logits."""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from mechlib.ngram.memory import Tables
from mechlib.transformer import Heads, Stream, Transformer

GATE_CHANNELS = 32
CPU_LOGITS, GPU_LOGITS = 2**18, 2**27  # how many are held at once: on a CPU, what stays in its cache

Vectors = Float[Tensor, "batch pos table width"]


class MemoryModel(nn.Module):
    """A `backbone` that reads `tables`, if there are any. Without `attention` its blocks are MLPs alone.

    At "input" the vectors are added to the token embedding. At "v" they are added to attention's values, and
    at "y" to its output before the projection, each through a gate for each head that starts at 1. The
    sites `hook_memory` and `hook_host` show what is added, and what it is added to.
    """

    def __init__(self, backbone: Transformer, tables: Tables | None = None, attention: bool = True) -> None:
        super().__init__()
        self.backbone, self.tables, self.attention = backbone, tables, attention
        self.site = tables.memory.site if tables else None
        self.layers = [layer for _, layer in tables.places] if tables and self.site != "input" else []
        size = (min(GATE_CHANNELS, backbone.shape.width), backbone.shape.heads)
        self.gates = nn.ParameterList(torch.zeros(size) for _ in self.layers)
        self.hook_memory, self.hook_host = nn.Identity(), nn.Identity()

    def dense_weights(self) -> dict[str, Tensor]:
        """Every weight but the tables."""
        return {name: weight for name, weight in self.named_parameters() if not name.startswith("tables.")}

    def look_up(self, tokens: Int[Tensor, "batch pos"], fold: int | None = None) -> Vectors | None:
        if self.tables is None:
            return None
        return self.tables(self.tables.addresses(tokens.cpu().numpy()).to(tokens.device), fold)

    def stream(self, tokens: Int[Tensor, "batch pos"], fold: int | None = None) -> Stream:
        """The residual stream after the last block."""
        x, vectors = self.backbone.embed_tokens(tokens), self.look_up(tokens, fold)
        if vectors is not None and self.site == "input":
            x = self.hook_host(x) + self.hook_memory(vectors.sum(2))
        block: Any
        for layer, block in enumerate(self.backbone.blocks):
            if not self.attention:
                x = x + block.dropout(block.mlp(block.ln2(x)))
            elif vectors is None or layer not in self.layers:
                x = block(x)
            else:
                x = block.hook_resid_pre(x)
                q, k, v = block.project(x)
                memory = self.hook_memory(self._gated(vectors, layer, block.ln1(x)))
                if self.site == "v":
                    x = block.finish(x, block.attn.mix(q, k, self.hook_host(v) + memory))
                else:
                    x = block.finish(x, self.hook_host(block.attn.mix(q, k, v)) + memory)
        return x

    def _gated(self, vectors: Vectors, layer: int, x: Stream) -> Heads:
        heads = vectors.unflatten(-1, (self.backbone.shape.heads, -1)).unbind(2)
        first, *rest = (
            2 * (x[..., : len(gate)] @ gate).sigmoid()[..., None] * table
            for table, gate, at in zip(heads, self.gates, self.layers, strict=True)
            if at == layer
        )
        return sum(rest, first)

    def forward(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos vocab"]:
        return self.backbone.read_out(self.stream(tokens))

    def loss(
        self, rows: Int[Tensor, "batch token"], fold: int | None = None
    ) -> tuple[Float[Tensor, ""], Float[Tensor, "batch pos"]]:
        """The mean loss of predicting each next token of `rows`, and (without a gradient) each token's."""
        x = self.backbone.ln_final(self.stream(rows[:, :-1], fold)).flatten(0, 1)
        mean, each = _CrossEntropy.apply(
            x, self.backbone.unembed.weight, rows[:, 1:].flatten(), x.requires_grad
        )
        return mean, each.view(len(rows), -1)


class _CrossEntropy(torch.autograd.Function):
    """Unembedding, cross-entropy and both gradients in one pass, a few positions at a time, in one buffer."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, unembed: Tensor, targets: Tensor, learn: bool) -> tuple[Tensor, Tensor]:
        size = min(len(x), max(64, (CPU_LOGITS if x.is_cpu else GPU_LOGITS) // len(unembed)))
        buffer, minus_one = x.new_empty(size, len(unembed)), x.new_full((size, 1), -1)
        losses, by_x, by_unembed = x.new_empty(len(x)), torch.empty_like(x), torch.zeros_like(unembed)
        for start in range(0, len(x), size):
            part = slice(start, start + size)
            target = targets[part, None]
            logits = torch.mm(x[part], unembed.T, out=buffer[: len(target)])
            behind = logits.amax(1) - logits.gather(1, target)[:, 0]
            chances = torch.softmax(logits, 1, out=logits)
            losses[part] = behind - chances.amax(1).log()  # the largest chance cannot underflow
            if learn:
                errors = chances.scatter_add_(1, target, minus_one)
                torch.mm(errors, unembed, out=by_x[part])
                by_unembed.addmm_(errors.T, x[part])
        ctx.save_for_backward(by_x, by_unembed)
        ctx.mark_non_differentiable(losses)
        return losses.mean(), losses

    @staticmethod
    def backward(ctx: Any, by_mean: Tensor, _: Tensor) -> tuple[Tensor, Tensor, None, None]:  # type: ignore[override]
        by_x, by_unembed = ctx.saved_tensors
        scale = by_mean / len(by_x)
        return by_x * scale, by_unembed * scale, None, None
