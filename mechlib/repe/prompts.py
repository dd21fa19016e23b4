"""From text to tokens: chat templates, a single BOS, the context length, and left padding."""

from collections.abc import Sequence

import torch
from jinja2 import TemplateError
from torch import Tensor

from mechlib.repe.models import Model, Tokenizer, config

Tokens = list[int]


def chat(tokenizer: Tokenizer, user: str, reply: str = "", system: str | None = None) -> str:
    """One turn in the model's chat template, left open after the start of the assistant's `reply`.

    A model with no template, such as GPT-2, gets a plain transcript. Where a template has no system role,
    as in Gemma 2, `system` opens the user's message.
    """
    if not tokenizer.chat_template:
        opening = f"{system}\n" if system else ""
        return f"{opening}User: {user}\nAssistant:" + (f" {reply}" if reply else "")
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": user})
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True) + reply
    except TemplateError:
        if not system:
            raise
        return chat(tokenizer, f"{system}\n\n{user}", reply)


def encode(
    model: Model, tokenizer: Tokenizer, texts: Sequence[str], room: int = 0, names: Sequence[str] = ()
) -> list[Tokens]:
    """Each text's tokens, with one BOS if the tokenizer uses one, and no EOS.

    A text that leaves the context no `room` for that many more tokens is refused, under its name in `names`.
    """
    if isinstance(texts, str) or not len(texts):
        raise ValueError("expected a list of one or more texts")
    bos = [tokenizer.bos_token_id]
    opening = bos if tokenizer("a")["input_ids"][:1] == bos else []
    limit = getattr(config(model), "max_position_embeddings", None)
    sequences = []
    for i, tokens in enumerate(tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]):
        name = names[i] if names else f"text {i}"
        if not tokens:
            raise ValueError(f"{name} is empty")
        sequences.append(tokens if tokens[:1] == bos else opening + tokens)
        if limit and len(sequences[-1]) + room > limit:
            more = f" and needs room for {room} more" if room else ""
            raise ValueError(f"{name} has {len(sequences[-1])} tokens{more}; the context length is {limit}")
    return sequences


def shared_start(a: Sequence[int], b: Sequence[int]) -> int:
    """How many tokens two sequences begin with in common."""
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def left_padded(sequences: Sequence[Tokens], device: torch.device, pad: int = 0) -> dict[str, Tensor]:
    length = max(map(len, sequences))
    ids = [[pad] * (length - len(tokens)) + tokens for tokens in sequences]
    mask = [[0] * (length - len(tokens)) + [1] * len(tokens) for tokens in sequences]
    return {
        "input_ids": torch.tensor(ids, device=device),
        "attention_mask": torch.tensor(mask, device=device),
    }
