"""The layer × token scan: a vector's score at every token of a text."""

from dataclasses import dataclass
from functools import partial
from html import escape

import torch
from jaxtyping import Float
from torch import Tensor

from mechlib.repe.activations import gather
from mechlib.repe.models import Model, Tokenizer
from mechlib.repe.prompts import encode, shared_start
from mechlib.repe.vectors import Vector
from mechlib.text import NO_MATHS, pieces


@dataclass(frozen=True)
class Scan:
    """`scores` are on the scale of `Vector.score`. A notebook colours the text by their mean."""

    tokens: list[str]
    layers: tuple[int, ...]
    scores: Float[Tensor, "token layer"]

    def _repr_html_(self) -> str:
        return coloured(self.tokens, self.scores.mean(1))


@torch.no_grad()
def scan(
    model: Model, tokenizer: Tokenizer, vector: Vector, text: str, prompt: str = "", share: bool = True
) -> Scan:
    """The scores of the tokens of `text`, read after `prompt`."""
    vector.check(model)
    [tokens] = encode(model, tokenizer, [prompt + text])
    first = shared_start(tokens, encode(model, tokenizer, [prompt])[0]) if prompt else 0
    if first == len(tokens):
        raise ValueError("the text to scan is empty")
    activations = gather(model, [tokens], [range(first, len(tokens))], vector.layers, share=share)
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    return Scan(pieces(decode, tokens, first), vector.layers, vector.score(activations))


def coloured(tokens: list[str], scores: Float[Tensor, " token"], limit: float = 1.5) -> str:
    """HTML for `tokens` on blue (positive) or red (negative), at full colour from ±`limit` on."""
    spans = []
    for token, score in zip(tokens, scores.tolist(), strict=True):
        colour = f"rgba({'0,114,178' if score > 0 else '213,94,0'},{0.6 * min(abs(score) / limit, 1):.2f})"
        spans.append(f'<span style="background:{colour}" title="{score:+.2f}">{escape(token)}</span>')
    return f'<div class="{NO_MATHS}" style="white-space:pre-wrap;line-height:1.8">{"".join(spans)}</div>'
