"""The layer × token scan: a vector's score at every token of a text."""

from dataclasses import dataclass
from html import escape

import torch
from jaxtyping import Float
from torch import Tensor

from mechlib.repe.activations import gather
from mechlib.repe.models import Model, Tokenizer
from mechlib.repe.prompts import encode, shared_start
from mechlib.repe.vectors import Vector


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
    return Scan(_pieces(tokenizer, tokens, first), vector.layers, vector.score(activations))


def _pieces(tokenizer: Tokenizer, tokens: list[int], first: int) -> list[str]:
    """The text that each token adds. A character of several tokens goes to the last of them."""

    def decoded(start: int, end: int) -> str:
        return tokenizer.decode(tokens[start:end], clean_up_tokenization_spaces=False).rstrip("\ufffd")

    context = 8  # tokens: enough for any one character, and for the space that a first token would lose
    spans = [(max(0, i - context), i) for i in range(first, len(tokens))]
    return [decoded(start, i + 1)[len(decoded(start, i)) :] for start, i in spans]


def coloured(tokens: list[str], scores: Float[Tensor, " token"], limit: float = 1.5) -> str:
    """HTML for `tokens` on blue (positive) or red (negative), at full colour from ±`limit` on."""
    spans = []
    for token, score in zip(tokens, scores.tolist(), strict=True):
        colour = f"rgba({'0,114,178' if score > 0 else '213,94,0'},{0.6 * min(abs(score) / limit, 1):.2f})"
        spans.append(f'<span style="background:{colour}" title="{score:+.2f}">{escape(token)}</span>')
    classes = "tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}" style="white-space:pre-wrap;line-height:1.8">{"".join(spans)}</div>'
