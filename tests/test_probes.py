import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.stats import norm

from mechlib.probes import class_means, discriminant_probe, fit_probe
from mechlib.training import generator

TRAIN, TEST = slice(0, 2000), slice(2000, None)


def noise(*shape):
    return torch.randn(*shape, generator=generator(shape))


def quick_probe(x, y, classes, **options):
    return fit_probe(x, y, classes, steps=150, rate=0.05, **options)


@pytest.mark.parametrize("fit", [quick_probe, discriminant_probe])
@pytest.mark.parametrize(("distance", "scale"), [(0, 1), (2, 1), (2, 1e-3), (2, 1e3)])
def test_a_probe_reaches_the_bayes_rate_of_two_planted_gaussians(fit, distance, scale):
    x, y = noise(8000, 8), torch.arange(8000) % 2
    x[:, 3] += distance * y
    x = (x + 20) * scale
    accuracy = fit(x[TRAIN], y[TRAIN], 2).accuracy(x[TEST], y[TEST])
    assert accuracy == pytest.approx(norm.cdf(distance / 2), abs=0.02)


def test_only_a_hidden_layer_reads_a_planted_xor():
    x = noise(4000, 4).sign()
    y = torch.stack([x[:, 0] > 0, x[:, 1] * x[:, 2] > 0], dim=1).to(torch.int8)
    with torch.no_grad():
        linear, deep = (quick_probe(x[TRAIN], y[TRAIN], 2, hidden=hidden) for hidden in (0, 16))
    plain, xor = (linear(x[TEST]).argmax(-1) == y[TEST]).float().mean(0)
    assert plain == 1 and xor < 0.8 and deep.accuracy(x[TEST], y[TEST]) == 1


def test_a_probe_depends_on_its_seed_alone():
    x, y = noise(600, 4), torch.arange(600) % 3
    first, again, other = (fit_probe(x, y, 3, steps=5, seed=seed).out.weight for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_the_discriminant_picks_the_nearest_mean_by_mahalanobis_distance():
    y = torch.arange(900) % 5
    x = noise(900, 6) @ noise(6, 6) + noise(5, 6)[y]
    means = torch.stack([x[y == label].mean(0) for label in range(5)])
    distances = cdist(x, means, "mahalanobis", VI=(x - means[y]).double().T.cov().inverse())
    assert discriminant_probe(x, y, 5, ridge=0)(x).argmax(-1).tolist() == distances.argmin(1).tolist()
    torch.testing.assert_close(class_means(x, y, 6), torch.cat([means, x.mean(0, keepdim=True)]))


@pytest.mark.parametrize("fit", [quick_probe, discriminant_probe])
def test_constant_activations_read_as_chance(fit):
    x, y = torch.ones(40, 3), torch.arange(40) % 4
    probe = fit(x, y, 4)
    assert probe(x).isfinite().all() and probe.accuracy(x, y) == 0.25


@pytest.mark.parametrize("fit", [quick_probe, discriminant_probe])
def test_a_probe_leaves_the_model_that_it_reads_alone(fit):
    weight, y = noise(3, 3).requires_grad_(), torch.arange(40) % 4
    x = noise(40, 3) @ weight
    assert not fit(x, y, 4).mean.requires_grad and weight.grad is None
