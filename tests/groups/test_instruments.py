"""The instruments, on activations and models whose contents are known by construction."""

import numpy as np
import pytest
import torch
from torch import nn

from mechlib.groups import (
    SITES,
    Additive,
    Site,
    Task,
    accuracy,
    affine_transfer,
    classify,
    code_sectors,
    ideal_code,
    irrep_shares,
    load_group,
    main_sectors,
    observe,
    product_clustering,
    product_code,
)
from mechlib.groups.codes import sector_readouts
from mechlib.groups.heads import frozen_gate_accuracy, head_writes, patch_positions, path_fits
from mechlib.groups.mechanisms import mlp_tests
from mechlib.groups.model import group_shape
from mechlib.groups.neurons import coset_scores, coset_test, rotate_within_irreps
from mechlib.groups.subgroups import cosets, subgroup_classes
from mechlib.lens import to_lens
from mechlib.training import generator, seeded
from mechlib.transformer import Transformer

S5 = load_group("S5")
TASK = Task(S5, 0.4, 0)
ALL = TASK.fit + TASK.test
SECTORS = {sector.name: sector for sector in code_sectors(S5)}
MATRICES = torch.eye(5)[torch.tensor(S5.permutations)]  # [g, i, g(i)], built without any character


def noise(*shape, seed=0):
    return torch.randn(shape, generator=generator(seed, shape))


def planted(name, width=64, seed=0):
    code = ideal_code([SECTORS[name]], torch.zeros(()))
    return code @ noise(code.shape[1], width, seed=seed) * (120 / code.shape[1]) ** 0.5


@pytest.mark.parametrize("name", SECTORS)
def test_the_scan_names_a_planted_irrep_under_louder_operands(name):
    x = planted(name)[ALL.product] + 3 * noise(120, 64)[ALL.a] + 3 * noise(120, 64, seed=1)[ALL.b]
    assert irrep_shares(product_code(x, ALL), S5)[name] > 0.999
    assert product_clustering(x, ALL) == pytest.approx(1 / 19, rel=0.3)


def test_permutation_matrices_are_standard_and_twisting_them_gives_the_other_sector():
    sign = torch.linalg.det(MATRICES)[:, None]
    assert irrep_shares(MATRICES.flatten(1), S5)["[4,1]"] == pytest.approx(1)
    twisted = irrep_shares(sign * MATRICES.flatten(1), S5)
    assert (twisted["[2,1,1,1]"], twisted["sign"]) == pytest.approx((0.8, 0.2), abs=1e-5)


def test_noise_gives_each_irrep_its_dimension_squared():
    x = noise(14400, 512)
    expected = {name: sector.dim**2 / 119 for name, sector in SECTORS.items()}
    assert irrep_shares(product_code(x, ALL), S5) == pytest.approx(expected, abs=0.006)
    assert product_clustering(x, ALL) == pytest.approx(119 / 14399, rel=0.05)


def test_the_additive_fit_is_least_squares():
    pairs = Task(load_group("S4"), 0.5, 0).fit
    x = noise(len(pairs), 3)
    design = np.hstack([np.eye(24)[pairs.a.numpy()], np.eye(24)[pairs.b.numpy()]])
    expected = design @ np.linalg.lstsq(design, x.numpy())[0]
    np.testing.assert_allclose(Additive.fit(x, pairs)(pairs), expected, atol=1e-3)


def test_a_code_transfers_to_its_own_sector_and_to_no_other():
    code = planted("[3,2]") + 0.05 * noise(120, 64)
    for name, sector in SECTORS.items():
        ideal = ideal_code([sector], code)
        both = affine_transfer(code, ideal), affine_transfer(ideal, code)
        assert min(both) > 0.9 if name == "[3,2]" else max(both) < 0.05


def test_readouts_find_only_the_planted_sectors():
    code = planted("[2,1,1,1]") + planted("sign")
    fit, test = (code[p.product] + noise(len(p), 64) for p in (TASK.fit, TASK.test))
    scores = dict(zip(SECTORS, sector_readouts(fit, TASK.fit, test, TASK.test, S5).tolist(), strict=True))
    assert scores.pop("[2,1,1,1]") > 0.99
    assert scores.pop("sign") == pytest.approx(1 / 60, abs=1e-3)
    assert max(scores.values()) < 0.05


class Planted(nn.Module):
    """Multiplies exactly: "operands" holds P_a and P_b, "paths" 125 products and 25 idle units, and
    "code" the matrix P_ab in 25 of its 64 coordinates. The other 39 hold a loud, unread code of `a`.
    """

    def __init__(self):
        super().__init__()
        self.operands, self.paths, self.code = nn.Identity(), nn.Identity(), nn.Identity()

    def forward(self, tokens):
        x = self.operands(torch.cat([MATRICES[tokens[:, 0]], MATRICES[tokens[:, 2]]], 1).flatten(1)[:, None])
        a, b = x.view(-1, 2, 5, 5).unbind(1)
        paths = self.paths(torch.cat([(b[..., None] * a[:, None]).flatten(1), 9 * a.flatten(1)], 1)[:, None])
        product = paths[:, 0, :125].view(-1, 5, 5, 5).sum(2).flatten(1)
        code = self.code(torch.cat([product, noise(120, 39)[tokens[:, 0]]], 1)[:, None])
        return code[..., :25] @ MATRICES.flatten(1).T


def test_interventions_recover_a_planted_circuit():
    model = Planted()
    operands, paths, code = (Site.of(model, TASK, name) for name in ("operands", "paths", "code"))
    assert accuracy(model, TASK.test) == 1
    assert code.force_product() == 1 and operands.force_product() < 0.1
    assert operands.steer("left") == operands.steer("right") == 1
    assert operands.steer("left", control=True) < 0.05
    assert patch_positions(model, TASK.test, "code", [0]) == 1
    assert patch_positions(model, TASK.test, "code", []) < 0.02
    ranking = paths.interaction_ranking()
    assert set(ranking[:125].tolist()) == set(range(125))
    none, top = paths.restore([ranking[:0], ranking[:125]])
    assert none < 0.02 and top == 1
    found = mlp_tests(operands, paths)
    assert found["steering"] == 1 and max(found["random steering"], found["additive"]) < 0.05
    assert found["top quarter"] == paths.restore([ranking[:37]])[0]
    scores = code.ablate([SECTORS["[4,1]"]])
    assert scores["keep"] == 1 and scores["remove"] < 0.05 < 0.9 < scores["remove random"]
    assert scores["keep random"] < 0.2


def test_interventions_never_use_a_test_pairs_product():
    honest, scrambled = Task(S5, 0.4, 0), Task(S5, 0.4, 0)
    scrambled.test.product.copy_(scrambled.test.product.flip(0))
    first, second = (
        Site.of(Planted(), task, "code").subspace([SECTORS["[4,1]"]]) for task in (honest, scrambled)
    )
    assert torch.equal(first, second)


def test_coset_neurons_beat_the_control_and_rank_one_neurons_do_not():
    f20 = next(s for s in subgroup_classes(S5) if s.name == "F20")
    indices = [torch.tensor(cosets(S5, members, "right")) for members in f20.conjugates]
    on_cosets = torch.cat([noise(6, 8, seed=i)[index] for i, index in enumerate(indices)], 1)
    assert coset_scores(on_cosets, S5)["F20"].min() > 0.999
    found = coset_test(on_cosets, S5)
    assert found["fit"] > 0.999 and found["fit"] - found["control"] > 0.2
    rank_one = torch.einsum("gij,in,jn->gn", MATRICES, noise(5, 200), noise(5, 200, seed=1))
    found = coset_test(rank_one, S5)
    assert abs(found["fit"] - found["control"]) < 0.04
    assert coset_test(noise(7, 4), load_group("C7")) is None


def test_the_rotated_control_keeps_every_share():
    tuning = noise(120, 3) + planted("[3,2]", 3)
    rotated = rotate_within_irreps(tuning, S5)
    assert irrep_shares(rotated, S5) == pytest.approx(irrep_shares(tuning, S5), abs=1e-5)
    assert (rotated - tuning).norm() > tuning.norm()


def measured(shares, probes=(0, 0, 1), test_accuracy=1.0, group=S5):
    sites = {site: {"product": 0.0} for site in SITES}
    for site, score in zip(("after layer 0", "MLP 1 input", "final"), probes, strict=True):
        sites[site]["product"] = score
        sites[site]["shares"] = {sector.name: 0.0 for sector in code_sectors(group)} | shares
    return {"sites": sites, "test_accuracy": test_accuracy}


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (measured({"[2,1,1,1]": 0.5, "sign": 0.5}), "φ [2,1,1,1] · MLP"),
        (measured({"[4,1]": 1}, (0, 1, 1)), "ψ [4,1] · attention"),
        (measured({"[3,2]": 0.78, "sign": 0.22}, (0.9, 1, 1)), "χ [3,2] · layer 0"),
        (measured({"[3,1,1]": 1}, (0, 0.5, 1)), "[3,1,1] · mixed"),
        (measured({"[4,1]": 0.6, "[3,2]": 0.4}, (0, 0, 0)), "mixed · other"),
        (measured({"[4,1]": 1}, test_accuracy=0.994), "immature"),
        ({"diverged": True}, "immature"),
    ],
)
def test_the_classifier_on_both_axes(row, name):
    assert str(classify(row, S5)) == name


def test_sectors_that_an_automorphism_exchanges_count_as_one():
    a5 = load_group("A5")
    shares = {"3a": 0.5, "3b": 0.45, "4a": 0.05, "5a": 0}
    assert classify(measured(shares, group=a5), a5).sector == "3a/3b"
    assert [sector.name for sector in main_sectors(shares, a5)] == ["3a", "3b"]


def test_the_sector_is_read_where_the_product_forms():
    row = measured({"[4,1]": 1}, (1, 1, 1))
    row["sites"]["final"]["shares"] |= {"[4,1]": 0.5, "[3,1,1]": 0.5}
    assert str(classify(row, S5)) == "ψ [4,1] · layer 0"


def test_path_features_explain_a_planted_path_and_reversed_ones_do_not():
    fit, test = (observe(Planted(), pairs, ["paths", "code"]) for pairs in (TASK.fit, TASK.test))
    scores = path_fits(fit["paths"], test["paths"], TASK)
    assert scores["paths"] > 0.99 and max(scores["product"], scores["reversed paths"]) < 0.3
    assert path_fits(fit["code"], test["code"], TASK)["product"] > 0.99


def test_heads_sum_to_the_attention_output_and_a_constant_gate_can_be_frozen():
    with seeded(0):
        model = Transformer(group_shape(120, width=16), embed_std=1.0).eval()
    attention, pairs, site = model.blocks[1].attn, TASK.test[:200], SITES["attention 1"]
    torch.testing.assert_close(
        head_writes(model, pairs).sum(0) + attention.o.bias, observe(model, pairs, [site])[site]
    )
    attention.o.weight.data *= 30
    for gain, (low, high) in ((30, (0, 0.5)), (0, (1, 1))):
        for weight in attention.q.parameters():
            weight.data *= gain
        task = Task(S5, 0.4, 0)
        task.test.product.copy_(observe(model, task.test)["logits"].argmax(-1))
        assert low <= frozen_gate_accuracy(to_lens(model), task, 200) <= high
        assert low <= frozen_gate_accuracy(model, task, 200) <= high
