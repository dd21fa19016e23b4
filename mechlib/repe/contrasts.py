"""The contrast vector: at each token, steer by the difference that two opposite instructions make there.

The same edit goes into all three streams, so the positive and negative ones never depend on the plain one.
They run ahead of it with a KV cache of their own, and only as far as the last steered layer.

A step of generation costs what it takes to read the weights. So there the plain stream joins the pass that
runs ahead, and the model's own pass takes those blocks' outputs from it.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mechlib.repe.batches import batches, paths
from mechlib.repe.control import cached_length, check_strength
from mechlib.repe.models import (
    Layers,
    Model,
    Tokenizer,
    config,
    hooked,
    intercepted,
    layers_or_middle,
    run_to,
    through,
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
    numbers = layers_or_middle(model, layers)
    streams = _Streams(model, encode_triples(model, tokenizer, triples), max(numbers), strength, recompute)
    with (
        watching(model, streams.run_ahead, first=True),
        hooked(model, {layer: partial(streams.edit, layer) for layer in numbers}, first=True),
        intercepted(model, range(streams.last + 1), streams.block),
    ):
        yield


class _Streams:
    """The instructed streams of the rows being run.

    For a prompt, rows 2i and 2i + 1 of the pass that runs ahead serve row i. For later tokens the pass is
    joint: rows 3i, 3i + 1 and 3i + 2 are row i's plain, positive and negative streams.
    """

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
        self.ahead = self.joint = False  # whether the pass under way runs ahead, and has the plain stream
        self.apart = False  # whether the prompts have passed `_check_apart`
        self.changes: dict[int, Tensor] = {}
        self.outputs: dict[int, Any] = {}  # the plain rows of each block's output in a joint pass
        self.cache: Any = None
        self.plain_cache: Any = None
        self.plain_keys: Tensor | None = None
        self.mask = torch.empty(0)  # of the instructed rows so far
        self.steered = torch.empty(0)  # flat indices in the model's own pass
        self.partners = torch.empty(0)  # [stream, steered token]: flat indices in the pass that runs ahead

    def run_ahead(self, inputs: dict[str, Any]) -> None:
        if self.ahead:
            return
        mask, cache = inputs.get("attention_mask"), inputs.get("past_key_values")
        rows = mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)
        tree = isinstance(mask, Tensor) and cache is None and inputs.get("position_ids") is not None
        if inputs.get("input_ids") is None or not (rows or tree):
            raise ValueError(
                "the contrast vector needs token ids: use neither inputs_embeds nor a static cache"
            )
        ahead = self._extend(inputs) if cached_length(inputs) else self._begin(inputs, tree=not rows)
        self.plain_cache, self.ahead = cache, True
        try:
            cached = {"past_key_values": self.cache, "use_cache": self.cache is not None}
            run_to(self.model, self.last, ahead | cached)
        finally:
            self.ahead = False

    def _instructed(self, tokens: Tokens) -> tuple[list[Tokens], int]:
        """A plain row's positive and negative rows, and how many of their last tokens are steered."""
        plain = next((key for n in self.lengths if (key := tuple(tokens[:n])) in self.prompts), None)
        if plain is None:
            raise ValueError("a row does not begin with the tokens of any plain prompt of the contrast")
        instructed, tail = self.prompts[plain]
        return [prompt + tokens[len(plain) :] for prompt in instructed], tail + len(tokens) - len(plain)

    def _begin(self, inputs: dict[str, Any], tree: bool) -> dict[str, Tensor]:
        from transformers import DynamicCache

        ids, own = inputs["input_ids"], paths(inputs)
        pairs, counts = zip(*(self._instructed(ids.flatten()[path].tolist()) for path in own), strict=True)
        sequences = [sequence for pair in pairs for sequence in pair]
        self.joint, self.cache, self.plain_keys = False, None, None
        if tree:
            self._check_apart()
            [batch] = batches(self.model, sequences, sys.maxsize)
            ahead, places = batch.inputs, [batch.places[i] for i in range(len(sequences))]
        else:
            width = max(ids.shape[1], *map(len, sequences))  # the plain rows must fit when they join
            ahead = {name: _fitted(x, width) for name, x in left_padded(sequences, ids.device).items()}
            self.mask, places = ahead["attention_mask"], paths(ahead)
            ahead["position_ids"] = (self.mask.cumsum(1) - 1).clamp(min=0)
            if inputs.get("use_cache") is not False:
                self.cache = DynamicCache(config=config(self.model))
        partners = {
            path[back]: (places[2 * i][back], places[2 * i + 1][back])
            for i, (path, count) in enumerate(zip(own, counts, strict=True))
            for back in range(-count, 0)
        }
        self.steered = torch.tensor(list(partners), device=ids.device)
        self.partners = torch.tensor(list(partners.values()), device=ids.device).T
        return ahead

    def _check_apart(self) -> None:
        """In a prefix tree, a token that two prompts share could be steered for one of them only."""
        if self.apart:
            return
        plain = [(list(tokens), tail) for tokens, (_, tail) in self.prompts.items()]
        instructed = [(tokens, tail) for pair, tail in self.prompts.values() for tokens in pair]
        for prompts in (plain, instructed):
            for (a, tail_a), (b, tail_b) in pairwise(sorted(prompts)):
                if shared_start(a, b) > min(len(a) - tail_a, len(b) - tail_b):
                    raise ValueError(
                        "two prompts of the contrast still agree where its steering begins: "
                        "pass share=False to collect, scan or score_replies"
                    )
        self.apart = True

    def _extend(self, inputs: dict[str, Any]) -> dict[str, Tensor]:
        ids, cache, past = inputs["input_ids"], inputs["past_key_values"], cached_length(inputs)
        altered = self.plain_keys is not None and cache.layers[0].keys is not self.plain_keys
        if self.cache is None or altered:
            raise ValueError(
                "the KV cache was changed outside the contrast; for beam search, pass use_cache=False"
            )
        if not self.joint:
            for ours, plain in zip(self.cache.layers[: self.last + 1], cache.layers, strict=False):
                ours.keys = _joined(_fitted(plain.keys, ours.keys.shape[2], 2), ours.keys)
                ours.values = _joined(_fitted(plain.values, ours.values.shape[2], 2), ours.values)
            self.joint = True
        rows, new = ids.shape
        mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
        mask = ids.new_ones(rows, past + new) if mask is None else mask.long()
        positions = torch.arange(past, past + new, device=ids.device) if positions is None else positions
        self.mask = torch.cat([self.mask, mask[:, -new:].repeat_interleave(2, 0)], 1)
        self.steered = mask[:, -new:].flatten().nonzero()[:, 0]
        places = torch.arange(3 * rows * new, device=ids.device).view(rows, 3, new)
        self.partners = places.transpose(0, 1).flatten(1)[:, self.steered]
        return {
            "input_ids": ids.repeat_interleave(3, 0),
            "attention_mask": _joined(_fitted(mask, self.mask.shape[1]), self.mask),
            "position_ids": _joined(positions.expand(rows, new), self.mask.cumsum(1)[:, -new:] - 1),
        }

    def block(self, layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.joint and not self.ahead:
            output, ours = self.outputs.pop(layer), self.cache.layers[layer]
            new = (output if isinstance(output, Tensor) else output[0]).shape[1]
            self.plain_cache.update(_fitted(ours.keys[::3], new, 2), _fitted(ours.values[::3], new, 2), layer)
            return output
        output = forward(*args, **kwargs)
        if self.joint:
            self.outputs[layer] = through(lambda x: x[::3].clone(), output)
        return output

    def edit(self, layer: int, x: Tensor) -> Tensor:
        flat = x.flatten(0, 1)
        if not self.ahead:
            if self.plain_cache is not None and self.plain_cache.layers:
                self.plain_keys = self.plain_cache.layers[0].keys
            return flat.index_add(0, self.steered.to(x.device), self.changes.pop(layer)).view(x.shape)
        partners = self.partners.to(x.device)
        change = self.changes[layer] = self.strength * (flat[partners[-2]] - flat[partners[-1]])
        edited = partners if self.recompute else partners[:-2]
        return flat.index_add(0, edited.flatten(), change.repeat(len(edited), 1)).view(x.shape)


def _fitted(x: Tensor, length: int, dim: int = 1) -> Tensor:
    """`x`, padded with zeros or cut at the start of `dim`."""
    return F.pad(x, (0, 0) * (x.ndim - 1 - dim) + (length - x.shape[dim], 0))


def _joined(plain: Tensor, instructed: Tensor) -> Tensor:
    """Each plain row, followed by its two instructed ones."""
    return torch.cat([plain[:, None], instructed.unflatten(0, (-1, 2))], 1).flatten(0, 1)
