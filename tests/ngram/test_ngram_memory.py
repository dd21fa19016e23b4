from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from mechlib.ngram import model as model_module
from mechlib.ngram.counts import Counts, context_keys
from mechlib.ngram.memory import Memory, Tables, hashed
from mechlib.ngram.model import MemoryModel
from mechlib.ngram.rmsprop import SparseRMSProp
from mechlib.sites import edited
from mechlib.training import seeded
from mechlib.transformer import Shape, Transformer

VOCAB = 7
ROWS = np.random.default_rng(0).integers(VOCAB, size=(20, 13))
TOKENS = torch.tensor(ROWS[:, :-1])
CONTEXTS = {n: Counts.of(ROWS[:, :-1], n, VOCAB) for n in (2, 3)}


def build(memory, attention=True):
    with seeded(0):
        backbone = Transformer(Shape(VOCAB, VOCAB, 12, 2, 40, 2, 16))
        return MemoryModel(backbone, memory and Tables(memory, 2, 40, VOCAB, CONTEXTS), attention)


@pytest.mark.parametrize("rows", [None, 64])
@pytest.mark.parametrize("site", ["input", "v", "y"])
def test_no_key_or_logit_depends_on_the_target_or_a_later_token(site, rows):
    model = build(Memory(site, rows=rows))
    for cut in range(1, 12):
        changed = torch.cat([TOKENS[:, :cut], (TOKENS[:, cut:] + 1) % VOCAB], 1)
        before, after = (model.tables.addresses(tokens.numpy()) for tokens in (TOKENS, changed))
        assert torch.equal(before[:, :cut], after[:, :cut])
        assert not torch.equal(before[:, cut], after[:, cut])
        torch.testing.assert_close(model(TOKENS)[:, :cut], model(changed)[:, :cut])


def test_exact_tables_give_each_context_its_own_rows():
    tables = build(Memory(rows=None)).tables
    addresses, owners = tables.addresses(TOKENS.numpy()), {}
    for (row, pos, table, half), address in np.ndenumerate(addresses.numpy()):
        context = (half, *ROWS[row, max(0, pos - table - 1) : pos + 1], table)
        assert (address == 0) == (pos <= table)
        assert address == 0 or owners.setdefault(address, context) == context
    assert len(owners) == len(set(owners.values())) == len(tables.weight) - 1


@pytest.mark.parametrize("rows", [None, 64])
def test_rare_contexts_read_nothing_below_min_count(rows):
    vectors = build(Memory(rows=rows, min_count=2)).look_up(TOKENS)
    counts = CONTEXTS[3][context_keys(TOKENS.numpy(), 3, VOCAB)]
    assert (vectors[:, :, 1].any(-1).numpy() == (counts >= 2)).all()


def test_hashes_collide_as_chance_does_and_independently():
    first, second = (hashed(np.arange(4096) * 1024, salt, 4096) for salt in (0, 1))
    assert len(set(first)) / 4096 == pytest.approx(1 - 1 / np.e, abs=0.02)
    assert len(set(zip(first, second, strict=True))) > 4090


def test_the_sources_layers():
    assert Memory("v").places(8) == [(2, 1), (2, 3), (2, 5), (2, 7), (3, 1), (3, 5), (3, 7)]


@pytest.mark.parametrize("site", ["input", "v", "y"])
def test_injection_equals_an_edit_of_the_plain_transformer(site):
    model = build(Memory(site, rows=64))
    for gate in model.gates:
        assert not gate.any()
        gate.data.normal_()
    vectors, seen = model.look_up(TOKENS), {}

    def add(activation):
        if site == "input":
            return activation + vectors.sum(2)
        gates = [
            2 * torch.sigmoid(seen["x"][..., :32] @ gate).repeat_interleave(20, -1) for gate in model.gates
        ]
        return activation + gates[0] * vectors[:, :, 0] + gates[1] * vectors[:, :, 1]

    name = {"input": "blocks.0.hook_resid_pre", "v": "blocks.1.attn.hook_v", "y": "blocks.1.attn.hook_z"}[
        site
    ]
    with edited(model.backbone, {"blocks.1.ln1": lambda x: seen.update(x=x), name: add}):
        expected = model.backbone(TOKENS)
    torch.testing.assert_close(model(TOKENS), expected)


def test_the_mlp_trunk_sees_three_tokens_and_no_more():
    model, changed = build(Memory(rows=64), attention=False), TOKENS.clone()
    changed[:, 4] = (changed[:, 4] + 1) % VOCAB
    moved = (model(TOKENS) != model(changed)).any(-1).any(0)
    assert moved.nonzero().flatten().tolist() == [4, 5, 6]


@pytest.mark.parametrize("scale", [1, 300])
def test_the_fused_loss_equals_torchs(scale, monkeypatch):
    monkeypatch.setattr(model_module, "CPU_LOGITS", 100 * VOCAB)  # three parts, the last one short
    model, rows = build(Memory("y", rows=64)).double(), torch.tensor(ROWS)
    model.tables.sparse = False
    model.backbone.unembed.weight.data *= scale
    mean, each = model.loss(rows)
    plain = F.cross_entropy(model(TOKENS).mT, rows[:, 1:], reduction="none")
    torch.testing.assert_close(each, plain)
    weights = list(model.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(3 * mean, weights), torch.autograd.grad(3 * plain.mean(), weights)
    )


@given(st.integers(0, 1000), st.sampled_from([0.0, 0.5, 0.9, 0.999]))
def test_sparse_rmsprop_equals_dense_adam_without_momentum(seed, beta2):
    rng = torch.Generator().manual_seed(seed)
    start = torch.randn(30, 4, generator=rng, dtype=torch.float64)
    sparse, dense = start.clone().requires_grad_(), start.clone().requires_grad_()
    optimizers = SparseRMSProp([sparse], 0.1, beta2), torch.optim.Adam([dense], 0.1, (0.0, beta2), eps=1e-10)
    for step in range(25):
        rows, target = torch.randint(30, (6,), generator=rng), torch.randn(6, 4, generator=rng)
        for table, optimizer in zip((sparse, dense), optimizers, strict=True):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
            (F.embedding(rows, table, sparse=table is sparse) - target).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(sparse, dense)


@pytest.mark.parametrize(
    ("remedy", "read", "held_out"), [("crossfit", 1101, 1111 * 0.75), ("rolling", 1111, 1111)]
)
def test_a_fold_writes_only_its_own_tables(remedy, read, held_out):
    tables = build(Memory(rows=8, remedy=remedy)).tables
    folds = tables.weight.data[1:].view(4, -1)
    folds[:] = torch.tensor([1.0, 10, 100, 1000])[:, None]
    addresses = tables.addresses(TOKENS.numpy())[:, 2:]
    assert (tables(addresses) == held_out).all()
    vectors = tables(addresses, fold=1)
    assert (vectors == read).all()
    vectors.sum().backward()
    assert tables.weight.grad.to_dense()[1:].view(4, -1).any(1).tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    "bad", [{"site": "q"}, {"orders": (4,)}, {"rows": 0}, {"remedy": "zeros"}, {"beta2": 1}]
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        replace(Memory(), **bad)
