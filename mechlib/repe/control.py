"""Steer a model with a reading vector, around its own `generate` and `forward`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional as F

from mechlib.repe.activations import collect
from mechlib.repe.models import Model, Tokenizer, device_of, hooked, unwrap, watching
from mechlib.repe.vectors import Vector
from mechlib.sites import Edit

OPERATORS = ("add", "piecewise", "project")


@contextmanager
def steer(
    model: Model,
    vector: Vector,
    strength: float = 1.0,
    operator: str = "add",
    centred: bool = False,
    start: int | Sequence[int] | Tensor = 0,
) -> Iterator[None]:
    """Inside the block, each of the vector's layers R is changed by its direction v and the strength s.

    "add" gives R + s v; "piecewise", R + s sign(R·v) v; and "project", R − s (R·v) v / |v|². With `centred`,
    R·v is measured from the point midway between the two classes and not from the origin, which may lie far
    to one side of both.

    `start` is the first token to steer: one number, or one for each row, not counting padding. To steer a
    reply alone, give each prompt's length less one. Of nested blocks at one layer, the innermost acts first.
    """
    vector.check(model)
    if operator not in OPERATORS:
        raise ValueError(f"unknown operator {operator!r}; choose from {', '.join(OPERATORS)}")
    check_strength(strength)
    device = device_of(model)
    directions, centres = vector.directions.to(device), vector.centres.to(device) * centred
    edits = {
        layer: _operator(operator, direction, centre, strength, unwrap(model).dtype)
        for layer, direction, centre in zip(vector.layers, directions, centres, strict=True)
    }
    with ExitStack() as stack:
        if (first := torch.as_tensor(start).reshape(-1, 1)).any():
            gate = _Gate(first.to(device))
            stack.enter_context(watching(model, gate.see))
            edits = {layer: gate.around(edit) for layer, edit in edits.items()}
        stack.enter_context(hooked(model, edits, first=True))
        yield


def check_strength(strength: float) -> None:
    if not math.isfinite(strength):
        raise ValueError(f"the strength must be a finite number, not {strength}")


def _operator(name: str, direction: Tensor, centre: Tensor, strength: float, dtype: torch.dtype) -> Edit:
    unit, step = F.normalize(direction, dim=0), (strength * direction).to(dtype)
    origin = centre @ unit

    def along(x: Tensor) -> Tensor:
        return ((x.to(unit) * unit).sum(-1) - origin)[..., None]

    edits: dict[str, Edit] = {
        "add": lambda x: x + step.to(x),
        "piecewise": lambda x: x + (along(x).sign() * step).to(x),
        "project": lambda x: x - (strength * along(x) * unit).to(x),
    }
    return edits[name]


class _Gate:
    """Opens for the tokens at or after each row's start, whatever the padding and the cache."""

    def __init__(self, start: Tensor) -> None:
        if start.is_floating_point() or (start < 0).any():
            raise ValueError(
                "start counts tokens from the beginning of a row, so it is a whole number from 0"
            )
        self.start, self.open = start, start.bool()

    def see(self, inputs: dict[str, Any]) -> None:
        tokens = inputs["inputs_embeds"] if inputs.get("input_ids") is None else inputs["input_ids"]
        rows, length = tokens.shape[:2]
        mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
        if isinstance(mask, Tensor) and mask.ndim == 2:
            positions = mask.long().cumsum(1)[:, -length:] - 1
        elif positions is None:
            positions = torch.arange(length, device=tokens.device) + cached_length(inputs)
        if rows % len(self.start):
            raise ValueError(f"start is given for {len(self.start)} rows, but the batch has {rows}")
        self.open = (positions >= self.start.repeat_interleave(rows // len(self.start), 0))[..., None]

    def around(self, edit: Any) -> Edit:
        return lambda x: torch.where(self.open.to(x.device), edit(x), x)


def cached_length(inputs: dict[str, Any]) -> int:
    """How many earlier tokens a forward pass finds in its KV cache."""
    cache = inputs.get("past_key_values")
    return 0 if cache is None else int(cache.get_seq_length())


def cascade(
    model: Model, tokenizer: Tokenizer, texts: Sequence[str], vector: Vector, strength: float = 1.0
) -> Float[Tensor, "text layer width"]:
    """What adding `vector` changes in every layer, at each text's last token."""
    with steer(model, vector, strength):
        steered = collect(model, tokenizer, texts)
    return steered - collect(model, tokenizer, texts)
