"""Random games, gradient edits and training, each beside the usual way to do it."""

import copy
import math
import time
from dataclasses import replace
from functools import partial

import torch
from harness import benchmark, side_by_side
from torch.nn import functional as F

from mechlib.lens import to_lens
from mechlib.optimizers import Recipe
from mechlib.othello.boards import fit_board_probes
from mechlib.othello.cases import random_cases
from mechlib.othello.edits import GradientEdit, edited_logits
from mechlib.othello.games import random_games
from mechlib.othello.model import illegal_rate, site
from mechlib.othello.sources import Synthetic
from mechlib.othello.training import Training
from mechlib.training import Job, train

PEER_RATES = (2e-3, 4e-3, 1e-3, 8e-3)


@benchmark("othello-games", target=4, peers=["rust-reversi==1.4.4"])
def games(count=20_000):
    from rust_reversi import Board

    def peer():
        moves = 0
        for _ in range(count):
            board = Board()
            while not board.is_game_over():
                if board.is_pass():
                    board.do_pass()
                else:
                    board.do_move(board.get_random_move())
            moves += board.piece_sum() - 4
        return moves

    assert math.isclose(peer(), random_games(count).lengths.sum(), rel_tol=0.002)
    return side_by_side(partial(random_games, count), peer, rounds=5, warm_up=0)


def edit_one(bridge, edit, case):
    """One case through TransformerLens's hooks."""
    square = case.squares[0]

    def descend(probe, stream, hook):
        x = stream[0, -1].clone().requires_grad_()
        labels = probe.probe(x).argmax(-1)
        weights = torch.full(labels.shape, edit.others)
        labels[square], weights[square] = int(case.after.labels(probe.basis)[0, square]), 1
        adam = torch.optim.Adam([x], edit.rate * float(probe.probe.scale))
        with torch.enable_grad():
            for _ in range(edit.steps):
                adam.zero_grad()
                (F.cross_entropy(probe.probe(x), labels, reduction="none") @ weights).backward()
                adam.step()
        return torch.cat([stream[:, :-1], x.detach()[None, None]], dim=1)

    tokens = torch.tensor(case.games.moves[:, : case.games.lengths[0]]).long()
    hooks = [(site(probe.layer), partial(descend, probe)) for probe in edit.probes]
    with torch.no_grad():
        return bridge.run_with_hooks(tokens, fwd_hooks=hooks)[0, -1]


@benchmark("othello-edit", target=20)
def edit(count=256, steps=100):
    """Edits from the second of four layers on 8×8. The work does not depend on the weights."""
    model = Training().untrained()
    probes = fit_board_probes(model, random_games(64), layers=[1, 2, 3], steps=50)
    bridge, cases = to_lens(model), random_cases(random_games(64, seed=1), count)
    method, logits = GradientEdit(probes, steps, rate=0.01), {}

    def ours():
        logits["ours"] = edited_logits(model, cases, [method])[0]

    def peer():
        logits["peer"] = torch.stack([edit_one(bridge, method, cases[i]) for i in range(count)])

    edit_one(bridge, method, cases[0])
    seconds = side_by_side(ours, peer, rounds=1, warm_up=0)
    torch.testing.assert_close(logits["ours"], logits["peer"], atol=1e-3, rtol=0)
    return seconds


def seconds_to(threshold, config, model, limit=math.inf):
    """Seconds of training, less measuring, until few enough top moves are illegal; inf past `limit`."""
    validation, measuring, started = config.source.sample("validation", 200), 0.0, time.perf_counter()
    optimizers = config.recipe.build(dict(model.named_parameters()))

    def measure(_step):
        nonlocal measuring
        now = time.perf_counter()
        row = {"seconds": now - started - measuring, "illegal": illegal_rate(model, validation).value}
        measuring += time.perf_counter() - now
        return row

    last = train(
        model,
        [(optimizer, config.rate_factor) for optimizer in optimizers],
        partial(config.loss, model),
        steps=config.steps,
        seed=config.seed,
        job=Job(),
        clip=lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), config.clip),
        measure=measure,
        every=lambda step: step % max(5, 2 ** step.bit_length() // 64) == 0,
        done=lambda history: history.log[-1]["illegal"] <= threshold or history.log[-1]["seconds"] > limit,
    ).log[-1]
    return last["seconds"] if last["illegal"] <= threshold else math.inf


@benchmark("othello-train", target=2)
def training(threshold=0.08, rates=PEER_RATES):
    """The same shape, first weights, games, warm-up, clipping and precision. Each rate is held constant.

    A peer's run stops once it has taken longer than the best so far.
    """
    config = Training(Synthetic(8), steps=20_000, cooldown=0)
    model, best = config.untrained(), math.inf
    config.loss(copy.deepcopy(model), 0).backward()  # compile the engine before any clock starts
    for rate in rates:
        plain = replace(config, recipe=Recipe("adamw", rate, decay=0.1, beta2=0.99))
        best = min(best, seconds_to(threshold, plain, to_lens(model), limit=best))
    ours = seconds_to(threshold, config, model)
    assert max(ours, best) < math.inf, f"a side never reached {threshold:.0%} illegal moves"
    return ours, best
