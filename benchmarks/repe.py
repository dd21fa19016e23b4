"""Reading and steering SmolLM2-135M-Instruct in float32, beside repeng and steering-vectors."""

import contextlib
import io
from functools import cache

import numpy as np
import torch
from harness import benchmark, side_by_side

PEERS = ["repeng==0.4.0", "steering-vectors==0.12.2"]


@cache
def loaded():
    from mechlib import repe

    return repe, *repe.load("HuggingFaceTB/SmolLM2-135M-Instruct")


def against_both_peers(pairs, layers):
    """Our mean difference, and the faster peer: each must find the directions that we do by its method."""
    np.float_ = np.float64  # repeng 0.4.0 predates NumPy 2
    import repeng
    import steering_vectors

    from mechlib.repe.directions import swapped

    repe, model, tokenizer = loaded()
    found = {}

    def ours():
        found["ours"] = repe.read_vector(model, tokenizer, pairs, layers).directions

    def with_repeng():
        # repeng centres the differences as given, so it needs them in mixed order, as our PCA puts them.
        order = swapped(torch.arange(2).expand(len(pairs), 2)[..., None, None], 0).flatten(1).tolist()
        entries = [repeng.DatasetEntry(pair[a], pair[b]) for pair, (a, b) in zip(pairs, order, strict=True)]
        with contextlib.redirect_stderr(io.StringIO()):
            vector = repeng.ControlVector.train(model, tokenizer, entries, hidden_layers=layers)
        found["repeng"] = torch.tensor(np.stack([vector.directions[layer] for layer in layers]))

    def with_steering_vectors():
        vector = steering_vectors.train_steering_vector(model, tokenizer, pairs, layers=layers, batch_size=16)
        found["steering"] = torch.stack([vector.layer_activations[layer] for layer in layers])

    pca = repe.read_vector(model, tokenizer, pairs, layers, "pca").directions  # warms the model up, too
    seconds, *peers = side_by_side(ours, with_repeng, with_steering_vectors, rounds=1, warm_up=0)
    assert torch.cosine_similarity(found["ours"], found["steering"]).min() > 0.99
    assert torch.cosine_similarity(pca, found["repeng"]).abs().min() > 0.99
    return seconds, min(peers)


@benchmark("repe-vector", target=5, peers=PEERS)
def persona_vector():
    """48 pairs: two personas in the default chat template, each with 24 reply openings; layers 1 to 28."""
    from mechlib.repe.tasks import texts

    repe, _, tokenizer = loaded()
    pairs = [
        tuple(repe.chat(tokenizer, f"Act as if you are extremely {word}.", opening) for word in persona)
        for persona in (("happy", "sad"), ("joyful", "miserable"))
        for opening in texts()["honesty"]["openings"][:24]
    ]
    return against_both_peers(pairs, list(range(1, 29)))  # repeng reads the last layer after the norm


@benchmark("repe-statements", target=2, peers=PEERS)
def statement_vector():
    """70 pairs of unrelated sentences; the middle third of the layers."""
    from mechlib.repe.tasks import texts

    repe, model, _ = loaded()
    e = texts()["emotions"]
    pairs = list(zip(e["happiness"] + e["surprise"], e["sadness"] + e["disgust"], strict=True))
    return against_both_peers(pairs, list(repe.middle_layers(model)))


@benchmark("repe-contrast", target=5)
def contrast_generation():
    """64 tokens under the contrast vector, with the KV caches and without."""
    repe, model, tokenizer = loaded()
    triple = [repe.chat(tokenizer, f"Describe a city.{i}") for i in ("", " Be cheerful.", " Be gloomy.")]
    replies = set()

    def generate(use_cache):
        with repe.contrast(model, tokenizer, [triple]):
            replies.update(
                repe.complete(model, tokenizer, triple[:1], 64, min_new_tokens=64, use_cache=use_cache)
            )

    seconds = side_by_side(lambda: generate(True), lambda: generate(False), rounds=1, warm_up=0)
    assert len(replies) == 1
    return seconds


@benchmark("repe-steer", target=1 / 1.05)
def steered_generation():
    """16 tokens under a reading vector at the middle third of the layers, against plain generation."""
    repe, model, tokenizer = loaded()
    vector = repe.read_vector(model, tokenizer, [("I am happy", "I am sad")])

    def plain():
        repe.complete(model, tokenizer, ["The city was"], 16, min_new_tokens=16)

    def steered():
        with repe.steer(model, vector, 0.3):
            plain()

    return side_by_side(steered, plain)
