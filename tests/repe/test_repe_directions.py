"""The linear models and the held-out protocol, on planted directions."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from mechlib import repe
from mechlib.repe import tasks
from mechlib.repe.directions import METHODS, differences, fit_directions, margins, oriented, swapped
from mechlib.repe.models import hooked, watching
from mechlib.repe.reading import DRAWS, bag_of_words, controls, held_out
from mechlib.repe.vectors import flattened
from mechlib.training import generator

PLANTED = F.normalize(torch.randn(24, generator=generator("planted")), dim=0)


def planted(count, gap=8.0, name="fit"):
    """Layer 1 of 3 holds the direction, far from the origin."""
    pairs = torch.randn(count, 2, 3, 24, generator=generator(name)) + 30
    pairs[:, 0, 1] += gap * PLANTED
    return pairs


@pytest.mark.parametrize("method", METHODS)
def test_each_method_finds_a_planted_direction_its_sign_and_its_layer(method):
    splits = {name: planted(100, name=name) for name in ("fit", "choose", "test")}
    reading = held_out(splits, method)
    assert (reading.best, reading.accuracy()) == (1, 1.0)
    assert reading.directions[1] @ PLANTED > 0.9
    assert fit_directions(splits["fit"].flip(1), method)[1] @ PLANTED < -0.9


def test_a_direction_planted_inside_a_model_is_read_back_with_its_size(model, tokenizer):
    direction, marker = 400 * F.normalize(torch.arange(32.0) - 9, dim=0), tokenizer("!")["input_ids"][-1]
    seen = {}
    plant = {2: lambda x: x + (seen["input_ids"] == marker)[..., None] * direction}
    pairs = [(f"{s}!", f"{s}?") for s in tasks.texts()["mood"]["subjects"]]
    with watching(model, seen.update), hooked(model, plant):
        found = repe.read_vector(model, tokenizer, pairs, layers=[1, 2], method="pca").directions
    assert (found[1] - direction).norm() < 40
    assert found[0].norm() < 40


@pytest.mark.parametrize("count", [10, 60])
def test_pca_is_the_first_component_of_centred_differences_in_random_order(count):
    pairs = planted(count)
    x = differences(swapped(pairs, 0))[:, 1].numpy()
    assert abs(np.linalg.svd(x - x.mean(0))[2][0] @ fit_directions(pairs, "pca")[1].numpy()) > 0.9999
    ordered = differences(pairs)[:, 1].numpy()
    assert abs(np.linalg.svd(ordered - ordered.mean(0))[2][0] @ PLANTED.numpy()) < 0.6  # the usual mistake


def test_a_tie_is_not_correct():
    tied = {"fit": planted(10), "choose": planted(10), "test": torch.ones(5, 2, 3, 24)}
    assert not held_out(tied).correct["test"].any()


def test_the_test_split_chooses_nothing():
    splits = {name: planted(50, name=name) for name in ("fit", "choose", "test")}
    reading = held_out(splits | {"test": splits["test"].flip(1)})
    assert (reading.best, reading.accuracy()) == (1, 0.0)


def test_shuffled_labels_are_at_chance_and_a_bag_of_words_sees_a_giveaway():
    splits = {name: planted(60, 3.0, name) for name in ("fit", "choose", "test")}
    words = {name: [(f"good {name}{i}", f"bad {name}{i}") for i in range(60)] for name in splits}
    found = controls(splits, words)
    assert 0.35 < found["shuffled labels"]["test"] < 0.65 < held_out(splits).accuracy()
    assert found["random direction"]["test"] < held_out(splits).accuracy() - 0.2
    assert found["bag of words"]["test"] == 1.0
    assert bag_of_words(words | {"test": [("fine day", "poor day")]})["test"] == 0.5


def test_the_random_controls_are_those_of_the_plain_way():
    splits = {name: planted(41, 2.0, name) for name in ("fit", "choose", "test")}
    shuffled, blind = [], []
    for draw in range(DRAWS):
        relabelled = {name: swapped(splits[name], 3, draw, name) for name in ("fit", "choose")}
        shuffled.append(held_out(splits | relabelled).accuracy())
        noise = oriented(torch.randn(3, 24, generator=generator(3, "direction", draw)), splits["fit"])
        blind.append((margins(noise, splits["choose"]) > 0).double().mean(0).max().item())
    found = controls(splits, {"fit": [("!", "?")]}, seed=3)
    assert found["shuffled labels"]["test"] == pytest.approx(np.mean(shuffled))
    assert found["random direction"]["choose"] == pytest.approx(np.mean(blind))
    assert found["bag of words"] == {"fit": 0.5}


@pytest.mark.parametrize("seed", range(3))
def test_the_bag_of_words_is_the_probe_on_dense_counts(seed):
    words = np.random.default_rng(seed).zipf(1.3, (2, 300, 2, 5)) % 200
    splits = {
        name: [tuple(" ".join(map(str, text)) for text in pair) for pair in part]
        for name, part in zip(("fit", "test"), words, strict=True)
    }
    counts = F.one_hot(torch.tensor(words)).sum(-2, keepdim=True)[..., np.unique(words[0])].float()
    signs = margins(fit_directions(counts[0], "probe"), counts[1]).sign()
    assert bag_of_words(splits)["test"] == pytest.approx(float(signs.mean() + 1) / 2)


@pytest.mark.parametrize("make", [tasks.truth, tasks.honesty, tasks.emotions])
def test_the_studys_splits_share_no_text(make):
    concepts = make(seed=3).concepts.values()
    used = [{t for splits in concepts for t in flattened(splits[name])} for name in ("fit", "choose", "test")]
    assert sum(map(len, used)) == len(set.union(*used))
    assert all(a != b for splits in concepts for part in splits.values() for a, b in part)


def test_generated_facts_are_right_and_their_words_give_nothing_away():
    splits = tasks.truth().concepts["truth"]
    true = {a for part in splits.values() for a, _ in part}
    assert {"The city of Tokyo is in Japan.", "The chemical symbol of iron is Fe."} <= true
    for name in ("fit", "test", "elements"):
        assert sorted(a.split()[-1] for a, _ in splits[name]) == sorted(
            b.split()[-1] for _, b in splits[name]
        )
    assert splits["negated"][0][1] == splits["test"][0][0].replace(" is in ", " is not in ")


def test_scores_put_the_classes_at_plus_and_minus_one(model):
    pairs = planted(40)
    scores = repe.Vector.fit(model, pairs, [0, 1, 2], "probe").score(pairs).mean(0)
    assert_close(scores[:, 1], torch.tensor([1.0, -1.0]), atol=1e-3, rtol=0)
