"""Lay many texts out for a forward pass, so that a prefix which they share is computed once.

The texts become a prefix tree, written depth first into one row. Each token keeps its position in its own
text and attends only to its ancestors, so its activations are those of a pass over that text alone.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mechlib.repe.models import Model, config, device_of, unwrap
from mechlib.repe.prompts import Tokens, shared_start

BATCH_TOKENS = 384

# Architectures that see order only through the mask and position ids. Each is tested against plain passes.
TREE_MODELS = ("gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3")


@dataclass(frozen=True)
class Batch:
    """A model's `inputs`, and for each sequence in them (by its number) its tokens' flat indices."""

    inputs: dict[str, Tensor]
    places: dict[int, list[int]]


def batches(
    model: Model, sequences: Sequence[Tokens], batch_tokens: int = BATCH_TOKENS, share: bool = True
) -> Iterator[Batch]:
    """Batches of about `batch_tokens` tokens: prefix trees where that is exact, else rows of like length."""
    if batch_tokens < 1:
        raise ValueError(f"batch_tokens must be positive, not {batch_tokens}")
    if share and _takes_trees(model, max(map(len, sequences))):
        return _trees(model, sequences, batch_tokens)
    return _rows(model, sequences, batch_tokens)


def paths(inputs: Mapping[str, Any]) -> list[list[int]]:
    """The flat indices of each row's tokens or, in a prefix tree, of those from the root to each leaf."""
    ids, mask = inputs["input_ids"], inputs.get("attention_mask")
    if mask is None or mask.ndim == 2:
        places = torch.arange(ids.numel(), device=ids.device).view(ids.shape)
        return (
            places.tolist()
            if mask is None
            else [p[m != 0].tolist() for p, m in zip(places, mask, strict=True)]
        )
    found: list[list[int]] = [[]]
    for node, position in enumerate(inputs["position_ids"][0].tolist()):
        if position < len(found[-1]):
            found.append(found[-1][:position])
        found[-1].append(node)
    return found


def _takes_trees(model: Model, longest: int) -> bool:
    settings = config(model)
    window = getattr(settings, "sliding_window", None) or longest
    masks = settings._attn_implementation in ("eager", "sdpa")
    return settings.model_type in TREE_MODELS and masks and longest <= window


def _trees(model: Model, sequences: Sequence[Tokens], budget: int) -> Iterator[Batch]:
    places: dict[int, list[int]] = {}
    previous: Tokens = []
    path: list[int] = []
    size = 0
    for i in sorted(range(len(sequences)), key=sequences.__getitem__):
        shared = shared_start(previous, sequences[i])
        new = len(sequences[i]) - shared
        if places and new and size + new > max(budget, 2 * shared):  # a long prefix earns a larger batch
            yield _tree(model, sequences, places, size)
            places, size, shared, new = {}, 0, 0, len(sequences[i])
        path = places[i] = path[:shared] + list(range(size, size + new))
        previous, size = sequences[i], size + new
    yield _tree(model, sequences, places, size)


def _tree(model: Model, sequences: Sequence[Tokens], places: dict[int, list[int]], size: int) -> Batch:
    nodes = {
        node: (sequences[i][position], position, path[-1])  # the last path through a node ends its subtree
        for i, path in places.items()
        for position, node in enumerate(path)
    }
    ids, positions, ends = torch.tensor(list(nodes.values()), device=device_of(model)).T
    order, dtype = torch.arange(size, device=ids.device), unwrap(model).dtype
    hidden = (order[:, None] < order) | (order[:, None] > ends)
    mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)
    inputs = {"input_ids": ids[None], "position_ids": positions[None], "attention_mask": mask[None, None]}
    return Batch(inputs, places)


def _rows(model: Model, sequences: Sequence[Tokens], budget: int) -> Iterator[Batch]:
    order = sorted(range(len(sequences)), key=lambda i: -len(sequences[i]))
    start = 0
    while start < len(order):
        length = len(sequences[order[start]])
        members = order[start : start + max(1, budget // length)]
        rows = [sequences[i] + [-1] * (length - len(sequences[i])) for i in members]
        ids = torch.tensor(rows, device=device_of(model))
        places = {i: [row * length + t for t in range(len(sequences[i]))] for row, i in enumerate(members)}
        yield Batch({"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}, places)
        start += len(members)
