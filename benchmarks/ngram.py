"""The n-gram study: a training step with large tables, and exact counts."""

from collections import Counter
from itertools import count

import numpy as np
import torch
from harness import benchmark, budget, side_by_side, timed

from mechlib.ngram.corpus import load_corpus
from mechlib.ngram.counts import Counts
from mechlib.ngram.experiment import Experiment, Replay
from mechlib.ngram.memory import Memory
from mechlib.ngram.text import Text

VOCAB = 8192


def stepper(memory, dense=False):
    """A function that trains the report's model for one more step, and returns its loss."""
    replay = Replay(Experiment(Text(load_corpus("sotu")), memory))
    optimizers, steps = [optimizer for optimizer, _ in replay.optimizers], count()
    if dense:
        replay.model.tables.sparse = False
        optimizers[-1] = DenseRMSProp(replay.model.tables.weight, memory)

    def step():
        loss = replay.loss_at(next(steps))
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return step


class DenseRMSProp(torch.optim.RMSprop):
    """torch's RMSprop, with the bias correction folded into its rate and its epsilon."""

    def __init__(self, table, memory):
        super().__init__([table], alpha=memory.beta2)
        self.memory, self.steps = memory, count(1)

    def step(self):
        correction = (1 - self.memory.beta2 ** next(self.steps)) ** 0.5
        self.param_groups[0].update(lr=self.memory.rate * correction, eps=1e-10 * correction)
        super().step()


@benchmark("ngram-step", target=10)
def step_against_dense():
    ours, peer = stepper(Memory(rows=2**20)), stepper(Memory(rows=2**20), dense=True)
    for _ in range(3):
        assert abs(ours() - peer()) < 1e-3
    return side_by_side(ours, peer, rounds=5, warm_up=0)


def against_no_table(rows):
    return side_by_side(stepper(Memory(rows=rows)), stepper(None), rounds=25, calls=4)


@benchmark("ngram-tables-small", target=1 / 1.15)
def small_tables():
    return against_no_table(2**12)


@benchmark("ngram-tables-large", target=1 / 1.15)
def large_tables():
    return against_no_table(2**20)


def zipf_tokens(millions):
    """One row of independent tokens, whose frequency falls as 1/rank."""
    random, tokens = np.random.default_rng(0), np.empty((millions, 10**6), np.int32)
    for part in tokens:
        part[:] = VOCAB ** random.random(10**6)
    return tokens.reshape(1, -1)


@benchmark("ngram-counts", target=10)
def counts_against_counter():
    tokens, results = zipf_tokens(10), {}
    plain = tokens[0].tolist()
    seconds = side_by_side(
        lambda: results.update(ours=Counts.of(tokens, 3, VOCAB)),
        lambda: results.update(peer=Counter(zip(plain, plain[1:], plain[2:], strict=False))),
        rounds=3,
        warm_up=0,
    )
    assert np.array_equal(np.sort(results["ours"].counts), sorted(results["peer"].values()))
    return seconds


@budget("ngram-counts-memory", gigabytes=4)
def count_100_million_tokens():
    tokens = zipf_tokens(100)
    return timed(lambda: Counts.of(tokens, 3, VOCAB))
