"""Generate replies, and score given ones, in batches that do not change the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechlib.repe.activations import kept, stacked
from mechlib.repe.batches import BATCH_TOKENS, batches
from mechlib.repe.models import (
    Layers,
    Model,
    Tokenizer,
    config,
    device_of,
    evaluating,
    resolve_layers,
    unwrap,
)
from mechlib.repe.prompts import Tokens, encode, left_padded


def complete(
    model: Model,
    tokenizer: Tokenizer,
    prompts: Sequence[str],
    tokens: int = 48,
    batch: int = 48,
    **settings: Any,
) -> list[str]:
    """Up to `tokens` more tokens for each prompt, greedy by default. `settings` go to `generate`."""
    replies = continuations(
        model, tokenizer, encode(model, tokenizer, prompts, tokens), tokens, batch, **settings
    )
    return tokenizer.batch_decode(replies, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def continuations(
    model: Model, tokenizer: Tokenizer, prompts: Sequence[Tokens], tokens: int, batch: int, **settings: Any
) -> list[Tokens]:
    """As `complete`, from tokens to tokens. A reply that ends early keeps its end token."""
    if min(tokens, batch) < 1:
        raise ValueError(f"tokens and batch must be positive, not {tokens} and {batch}")
    inner, replies = unwrap(model), []
    ends = inner.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]
    pad = tokenizer.pad_token_id or tokenizer.eos_token_id or 0
    settings = {"do_sample": False, "max_new_tokens": tokens, "pad_token_id": pad} | settings
    with evaluating(model):
        for first in range(0, len(prompts), batch):
            inputs = left_padded(prompts[first : first + batch], device_of(model), pad)
            for row in inner.generate(**inputs, **settings)[:, inputs["input_ids"].shape[1] :].tolist():
                replies.append(row[: next((i + 1 for i, token in enumerate(row) if token in ends), None)])
    return replies


@dataclass(frozen=True)
class Scores:
    """Each reply's log-probability and its number of tokens; if asked for, its last token's activations."""

    log_probability: Float[Tensor, " reply"]
    tokens: Int[Tensor, " reply"]
    activations: Float[Tensor, "reply layer width"]


@torch.no_grad()
def score_replies(
    model: Model,
    tokenizer: Tokenizer,
    prompts: Sequence[str],
    replies: Sequence[str],
    layers: Layers = (),
    batch_tokens: int = BATCH_TOKENS,
    share: bool = True,
) -> Scores:
    """How likely each reply is after its prompt. The two are tokenized apart, as they are in generation."""
    if isinstance(replies, str) or len(prompts) != len(replies):
        raise ValueError("expected a list of replies, one for each prompt")
    numbers = () if layers == () else resolve_layers(layers, config(model).num_hidden_layers)
    endings = tokenizer(list(replies), add_special_tokens=False, verbose=False)["input_ids"]
    counts = [len(ending) for ending in endings]
    starts = encode(model, tokenizer, prompts, room=max(counts))
    fed = endings if numbers else [ending[:-1] for ending in endings]  # a last token predicts nothing
    sequences = [start + ending for start, ending in zip(starts, fed, strict=True)]
    totals, last = torch.zeros(len(counts)), torch.empty(len(counts), len(numbers), config(model).hidden_size)
    with evaluating(model):
        for batch in batches(model, sequences, batch_tokens, share):
            steps = [
                (i, place, token)
                for i, path in batch.places.items()
                for place, token in zip(path[len(starts[i]) - 1 :], endings[i], strict=False)
            ]
            owners, places, targets = torch.tensor(steps, dtype=torch.long).reshape(-1, 3).T
            length = batch.inputs["input_ids"].shape[1]
            columns, column = (places % length).unique(return_inverse=True)
            with kept(model, numbers, [path[-1] for path in batch.places.values()]) as found:
                logits = unwrap(model)(**batch.inputs, use_cache=False, logits_to_keep=columns).logits.float()
            where = (places // length, column if logits.shape[1] == len(columns) else places % length)
            totals.index_add_(0, owners, (logits[*where, targets] - logits.logsumexp(-1)[where]).cpu())
            if numbers:
                last[list(batch.places)] = stacked(found, numbers)
    return Scores(totals, torch.tensor(counts), last)
