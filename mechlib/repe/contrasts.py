"""The contrast vector: at each token, steer by the difference that two opposite instructions make there.

The same edit goes into all three streams, so the positive and negative ones never depend on the plain one.
They run ahead of it with a KV cache of their own, and only as far as the last steered layer.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mechlib.repe.control import cached_length, check_strength
from mechlib.repe.models import (
    Layers,
    Model,
    Tokenizer,
    config,
    hooked,
    middle_layers,
    resolve_layers,
    run_to,
    watching,
)
from mechlib.repe.prompts import Tokens, encode, left_padded, shared_start

Triple = tuple[str, str, str]
"""A prompt as it is, with the positive instruction, and with the negative one."""


def encode_triples(
    model: Model, tokenizer: Tokenizer, triples: Sequence[Triple], room: int = 0
) -> list[tuple[list[Tokens], int]]:
    """Each triple's three token sequences, and how many tokens they all end with."""
    if not triples or any(isinstance(triple, str) or len(triple) != 3 for triple in triples):
        raise ValueError("expected a list of one or more (plain, positive, negative) prompts")
    encoded = []
    for i, triple in enumerate(triples):
        streams = encode(model, tokenizer, triple, room, names=[f"a prompt of triple {i}"] * 3)
        tail = min(shared_start(streams[0][::-1], other[::-1]) for other in streams[1:])
        if not tail:
            raise ValueError(f"the prompts of triple {i} must end alike, as in a chat template's reply tag")
        encoded.append((streams, tail))
    return encoded


@contextmanager
def contrast(
    model: Model,
    tokenizer: Tokenizer,
    triples: Sequence[Triple],
    strength: float = 0.25,
    layers: Layers = None,
    recompute: bool = True,
) -> Iterator[None]:
    """Inside the block, `strength` × (positive − negative) is added at `layers`, by default the middle ones.

    Each row that the model is given must begin with the plain prompt of one of `triples`. It is steered
    from the ending that the three prompts share, and through all that follows. Without `recompute`, the
    differences come from unedited streams, and so ignore the edits at earlier layers.
    """
    check_strength(strength)
    numbers = resolve_layers(
        middle_layers(model) if layers is None else layers, config(model).num_hidden_layers
    )
    streams = _Streams(model, encode_triples(model, tokenizer, triples), max(numbers), strength, recompute)
    edits = {layer: partial(streams.edit, layer) for layer in numbers}
    with watching(model, streams.run_ahead, first=True), hooked(model, edits, first=True):
        yield


class _Streams:
    """The positive and negative streams of the rows being run: rows 2i and 2i + 1 serve row i."""

    def __init__(
        self,
        model: Model,
        prompts: list[tuple[list[Tokens], int]],
        last: int,
        strength: float,
        recompute: bool,
    ) -> None:
        self.model, self.last, self.strength, self.recompute = model, last, strength, recompute
        self.prompts = {tuple(plain): (instructed, tail) for (plain, *instructed), tail in prompts}
        self.lengths = sorted({len(plain) for plain in self.prompts}, reverse=True)
        self.ahead = False  # whether the pass under way is the instructed streams'
        self.changes: dict[int, Tensor] = {}
        self.cache: Any = None
        self.plain_cache: Any = None
        self.plain_keys: Tensor | None = None
        self.mask = self.steered = self.plain_steered = torch.empty(0)

    def run_ahead(self, inputs: dict[str, Any]) -> None:
        if self.ahead:
            return
        ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
        if ids is None or not (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)):
            raise ValueError(
                "the contrast vector needs rows of token ids: pass share=False to collect, scan or "
                "score_replies, and use neither inputs_embeds nor a static cache"
            )
        real = torch.ones_like(ids).bool() if mask is None else mask[:, -ids.shape[1] :].bool()
        ids = self._extend(inputs, ids, real) if cached_length(inputs) else self._begin(inputs, ids, real)
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        ahead = {"input_ids": ids, "attention_mask": self.mask, "position_ids": positions}
        self.ahead = True
        try:
            cached = {"past_key_values": self.cache, "use_cache": self.cache is not None}
            run_to(self.model, self.last, ahead | cached)
        finally:
            self.ahead = False

    def _begin(self, inputs: dict[str, Any], ids: Tensor, real: Tensor) -> Tensor:
        from transformers import DynamicCache

        sequences, counts = [], []
        for row, keep in zip(ids, real, strict=True):
            tokens = row[keep].tolist()
            plain = next((key for n in self.lengths if (key := tuple(tokens[:n])) in self.prompts), None)
            if plain is None:
                raise ValueError("a row does not begin with the tokens of any plain prompt of the contrast")
            instructed, tail = self.prompts[plain]
            sequences += [prompt + tokens[len(plain) :] for prompt in instructed]
            counts.append(tail + len(tokens) - len(plain))
        padded, last = left_padded(sequences, ids.device), ids.new_tensor(counts)[:, None]
        self.mask = padded["attention_mask"]
        self.steered = torch.arange(self.mask.shape[1], 0, -1, device=ids.device) <= last
        self.plain_steered = real & (real.flip(1).cumsum(1).flip(1) <= last)
        self.cache = None if inputs.get("use_cache") is False else DynamicCache(config=config(self.model))
        self.plain_cache, self.plain_keys = inputs.get("past_key_values"), None
        return padded["input_ids"]

    def _extend(self, inputs: dict[str, Any], ids: Tensor, real: Tensor) -> Tensor:
        cache = inputs["past_key_values"]
        altered = self.plain_keys is not None and cache.layers[0].keys is not self.plain_keys
        if self.cache is None or altered:
            raise ValueError(
                "the KV cache was changed outside the contrast; for beam search, pass use_cache=False"
            )
        self.plain_cache, self.steered, self.plain_steered = cache, real, real
        self.mask = torch.cat([self.mask, real.repeat_interleave(2, 0)], 1)
        return ids.repeat_interleave(2, 0)

    def edit(self, layer: int, x: Tensor) -> Tensor | None:
        if not self.ahead:
            if self.plain_cache is not None and self.plain_cache.layers:
                self.plain_keys = self.plain_cache.layers[0].keys
            return x.index_put((self.plain_steered.to(x.device),), self.changes.pop(layer), accumulate=True)
        steered = self.steered.to(x.device)
        change = self.strength * (x[::2] - x[1::2]) * steered[..., None]
        self.changes[layer] = change[steered]
        return x + change.repeat_interleave(2, 0) if self.recompute else None
