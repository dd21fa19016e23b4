"""Random games, gradient edits and training, each beside the usual way to do it."""

import math
import sys
import time
from functools import partial

import torch
from harness import benchmark, side_by_side
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters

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

# The rates that need the fewest steps: of 2e-3, 4e-3 and 8e-3; and of 5e-4, 1e-3, 2e-3 and 4e-3.
RATES = {"muon": 8e-3, "adamw": 1e-3}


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


def seconds_to(threshold, config, model, every=20):
    """Seconds of training, less measuring, until few enough top moves are illegal.

    The rate is constant, and what is measured is an average of about the last 5% of the steps' weights. That
    stands in for the cool-down of a run whose length is known.
    """
    validation, weights = config.source.sample("validation", 200), list(model.parameters())
    mean, measuring, started = parameters_to_vector(weights).detach(), 0.0, time.perf_counter()

    def measure(step):
        nonlocal measuring
        now, latest = time.perf_counter(), parameters_to_vector(weights)
        mean.lerp_(latest, min(1, every / max(0.05 * step, 1)))
        vector_to_parameters(mean, weights)
        row = {"seconds": now - started - measuring, "illegal": illegal_rate(model, validation).value}
        vector_to_parameters(latest, weights)
        measuring += time.perf_counter() - now
        return row

    last = train(
        model,
        config.optimizers(model),
        partial(config.loss, model),
        steps=config.steps,
        seed=config.seed,
        job=Job(),
        clip=lambda: torch.nn.utils.clip_grad_norm_(weights, config.clip),
        measure=measure,
        every=every,
        done=lambda history: history.log[-1]["illegal"] <= threshold,
    ).log[-1]
    assert last["illegal"] <= threshold, f"{config.recipe} never reached {threshold:.0%} illegal moves"
    print(f"{config.recipe}: {last['step']} steps", file=sys.stderr)
    return last["seconds"]


@benchmark("othello-train", target=2)
def training(threshold=0.08):
    """The same shape, first weights, games, warm-up, clipping and precision."""
    ours, peer = (
        Training(Synthetic(8), steps=20_000, cooldown=0, recipe=Recipe(name, rate, decay=0.1, beta2=0.99))
        for name, rate in RATES.items()
    )
    ours.loss(ours.untrained(), 0).backward()  # compile the engine before any clock starts
    return seconds_to(threshold, ours, ours.untrained()), seconds_to(
        threshold, peer, to_lens(peer.untrained())
    )
