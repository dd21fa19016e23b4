"""Collect activations at chosen tokens and layers. Nothing else is kept, and no later layer is run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechlib.repe.batches import BATCH_TOKENS, batches
from mechlib.repe.models import Layers, Model, Tokenizer, config, evaluating, hooked, resolve_layers, run_to
from mechlib.repe.prompts import Tokens, encode

MAX_NUMBERS = 2**32  # 16 GiB of float32 activations


@torch.no_grad()
def collect(
    model: Model,
    tokenizer: Tokenizer,
    texts: Sequence[str],
    layers: Layers = None,
    at: Any = -1,
    batch_tokens: int = BATCH_TOKENS,
    share: bool = True,
) -> Float[Tensor, "text ... layer width"]:
    """The activations at token `at` of each text, in float32 on the CPU. `layers` defaults to all.

    `at` counts each text's own tokens, from the end if negative. A list of k positions, or one such list
    for each text, adds an axis: [text, k, layer, width].
    """
    numbers = resolve_layers(layers, config(model).num_hidden_layers)
    sequences = encode(model, tokenizer, texts)
    asked = torch.as_tensor(at)
    if asked.is_floating_point() or asked.ndim > 2 or (asked.ndim == 2 and len(asked) != len(texts)):
        raise ValueError("`at` must be a token position, a list of them, or one such list for each text")
    positions = []
    for i, row in enumerate(torch.atleast_2d(asked).expand(len(texts), -1).tolist()):
        length = len(sequences[i])
        if outside := [position for position in row if not -length <= position < length]:
            raise ValueError(f"text {i} has {length} tokens, so none at position {outside[0]}")
        positions.append([position % length for position in row])
    found = gather(model, sequences, positions, numbers, batch_tokens, share)
    return found.unflatten(0, (len(texts), -1)) if asked.ndim else found


def gather(
    model: Model,
    sequences: Sequence[Tokens],
    positions: Sequence[Sequence[int]],
    layers: Sequence[int],
    batch_tokens: int = BATCH_TOKENS,
    share: bool = True,
) -> Float[Tensor, "token layer width"]:
    """The activations at each sequence's `positions`, one sequence after another. Gradients pass through."""
    starts = [0, *accumulate(map(len, positions))]
    shape = torch.Size((starts[-1], len(layers), config(model).hidden_size))
    if shape.numel() > MAX_NUMBERS:
        raise ValueError(f"activations of shape {tuple(shape)} exceed 16 GiB; ask for fewer layers or texts")
    result = torch.empty(shape)
    needed = [tokens[: max(wanted) + 1] for tokens, wanted in zip(sequences, positions, strict=True)]
    with evaluating(model):
        for batch in batches(model, needed, batch_tokens, share):
            places = [path[position] for i, path in batch.places.items() for position in positions[i]]
            with kept(model, layers, places) as found:
                run_to(model, max(layers), batch.inputs)
            rows = [row for i in batch.places for row in range(starts[i], starts[i + 1])]
            result[rows] = stacked(found, layers)
    return result


@contextmanager
def kept(model: Model, layers: Sequence[int], places: list[int]) -> Iterator[dict[int, Tensor]]:
    """Inside the block, the dict gets each layer's activations at the flat token indices `places`."""
    found: dict[int, Tensor] = {}
    index = torch.tensor(places)

    def keep(layer: int, activation: Tensor) -> None:
        found[layer] = activation.flatten(0, 1)[index].float().cpu()

    with hooked(model, {layer: partial(keep, layer) for layer in layers}):
        yield found


def stacked(found: dict[int, Tensor], layers: Sequence[int]) -> Float[Tensor, "token layer width"]:
    activations = torch.stack([found[layer] for layer in layers], 1)
    if not activations.isfinite().all():
        raise ValueError(
            "the activations are not finite; if the model is in float16, load it in another dtype"
        )
    return activations
