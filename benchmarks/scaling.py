"""How time grows from the notebooks' usual size to ten times that.

Models are tiny, so that a call's own work shows. Each benchmark prints a line a call on stderr, and reports
its worst: "ours" is the CPU time on the large input, and the "peer" is the time on the usual one, multiplied
by the growth of the job. So 1× is growth in step with the job, and less is faster growth.
"""

import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from harness import benchmark, budget, timed

RNG = np.random.default_rng(0)
SPLITS = ("fit", "choose", "test")


def cpu_seconds(work):
    started, calls = time.process_time(), 0
    while (spent := time.process_time() - started) < 0.1:
        work()
        calls += 1
    return spent / calls


def row(name, usual, prepare, growth=10):
    """`prepare(size)` builds the input and returns the call. At ten times the size, the job is `growth`×."""
    work = prepare(usual)
    work()
    small, large = cpu_seconds(work), cpu_seconds(prepare(10 * usual))
    print(
        f"  {name:<34}{usual:>11,}{small:9.3f} s{large:9.3f} s{large / small:6.1f}× (job {growth}×)",
        file=sys.stderr,
    )
    return large, growth * small


def scaling(table):
    """Register a generator of the arguments of `row`. It gets a temporary folder."""

    def worst():
        torch.set_num_threads(1)
        with tempfile.TemporaryDirectory() as folder:
            return max((row(*line) for line in table(Path(folder))), key=lambda pair: pair[0] / pair[1])

    return benchmark(f"scaling-{table.__name__}", target=0.5)(worst)


def sentences(count, words):
    """Made-up words with Zipf's frequencies, so that the vocabulary grows with the text."""
    return [" ".join(map("w{}".format, line)) for line in RNG.zipf(1.1, (count, words)) % 100_000]


def stimuli(count):
    return {name: list(zip(sentences(count, 6), sentences(count, 6), strict=True)) for name in SPLITS}


def activations(count):
    return {name: torch.randn(count, 2, 4, 256) for name in SPLITS}


@scaling
def groups(folder):
    """A table has order² entries. `formation_point` scores ten times the classes on four times the pairs."""
    from mechlib.groups import Experiment, census, characters, circuits, load_group, subgroups
    from mechlib.optimizers import Recipe
    from mechlib.runs import Store

    def dihedral(call):
        return lambda order: partial(call.__wrapped__, load_group(f"D{order // 2}"))

    def table_file(order):
        np.savetxt(folder / "table.csv", load_group(f"C{order}").table, "%d", ",")
        return partial(load_group, folder / "table.csv")

    def formation(order):
        tiny = Experiment(load_group(f"C{order}"), recipe, width=16)
        characters.sectors(tiny.group)
        task = tiny.task()
        return partial(circuits.formation_point, tiny.initial_model().eval(), task.fit, task.test, task.group)

    def stored(count):
        store = Store(cache=folder, shipped=folder)
        plan = [replace(run.config, seed=seed) for seed in range(count)]
        for config in plan:
            store.add(replace(run, config=config))
        return lambda: census.census_table(census.collect(store, plan))

    def test(seeds):
        seed, arm = map(pd.Series, np.divmod(np.arange(4 * seeds), 4))
        return partial(census.paired_p_value, pd.DataFrame(RNG.random((4 * seeds, 6))), seed, arm, 999)

    recipe = Recipe("muon", 3e-3, 1.0)
    [run] = Store().available([Experiment(load_group("S5"), recipe)])
    yield "load_group: order", 120, table_file, 100
    yield "sectors: order", 120, dihedral(characters.sectors), 100
    yield "subgroup_classes: order", 120, dihedral(subgroups.subgroup_classes), 100
    yield "formation_point: order", 120, formation, 40
    yield "collect, census_table: runs", 32, stored
    yield "paired_p_value: seeds", 32, test


@scaling
def othello(folder):
    from mechlib.othello import boards, cases, edits, model, readers, saliency
    from mechlib.othello.games import random_games
    from mechlib.transformer import Transformer

    def transcripts(count):
        (folder / "games.txt").write_text("\n".join(random_games(count).transcripts()))
        return partial(readers.read_games, folder / "games.txt")

    def errors(count):
        return partial(edits.edit_errors, tiny, cases.random_cases(random_games(count), count), [edit])

    def maps(count):
        return partial(saliency.saliency, tiny, model.self_play(tiny, count, 8, 20), edit)

    tiny = Transformer(model.othello_shape(8, 2, 8, 1)).eval()
    probes = boards.fit_board_probes(tiny, random_games(20, seed=1), steps=2)
    edit = edits.GradientEdit(probes, steps=5)
    yield "random_games: games", 5000, lambda n: partial(random_games, n)
    yield "read_games: games", 1000, transcripts
    yield "score_probes: games", 500, lambda n: partial(boards.score_probes, tiny, probes, random_games(n))
    yield "random_cases: cases", 1000, lambda n: partial(cases.random_cases, random_games(n), n)
    yield "edit_errors: cases", 1000, errors
    yield "saliency: positions", 100, maps


@scaling
def ngram(folder):
    from mechlib.ngram import census, corpus, kneser_ney
    from mechlib.ngram.counts import Counts, context_keys

    def rows(count):
        return RNG.zipf(1.2, (count, 65)) % 1024

    def text_file(size):
        (folder / "corpus.txt").write_text("".join(f"{i:>99}\n" for i in range(size // 100)))
        return lambda: corpus.split(corpus.load_corpus(folder / "corpus.txt").documents())

    def look_up(count):
        tokens = rows(count)
        return lambda: Counts.of(tokens, 4, 1024)[context_keys(tokens, 4, 1024)]

    yield "load_corpus, split: bytes", 12_000_000, text_file
    yield "Counts, with look-up: rows", 4800, look_up
    yield "KneserNey: rows", 4800, lambda n: partial(kneser_ney.KneserNey, rows(n), 1024)
    yield "copied_share: rows", 4800, lambda n: partial(census.copied_share, rows(n), rows(n // 10))


@scaling
def repe(folder):
    from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

    from mechlib.ngram.text import train_tokenizer
    from mechlib.repe import collect, contrast, read_stimuli, reading, score_replies

    def statements(count):
        lines = (f"{i} {text},{i % 2}\n" for i, text in enumerate(sentences(count, 6)))
        (folder / "facts.csv").write_text("statement,label\n" + "".join(lines))
        return lambda: read_stimuli(folder / "facts.csv").splits()

    def contrasted(count):
        triples = [[f"Question {i}.{mood} Reply:" for mood in ("", " Sad!", " Glad!")] for i in range(count)]
        steered = contrast(model, tokenizer, triples)(score_replies)
        return partial(steered, model, tokenizer, [plain for plain, *_ in triples], ["w1"] * count)

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=train_tokenizer(sentences(500, 6), 400))
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 1}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=400, **shape))
    yield "read_stimuli, splits: rows", 2500, statements
    yield "collect: texts", 1000, lambda n: partial(collect, model, tokenizer, sentences(n, 4))
    yield "score_replies, contrast: prompts", 200, contrasted
    yield "held_out: pairs", 500, lambda n: partial(reading.held_out, activations(n), "pca")
    yield "controls: pairs", 500, lambda n: partial(reading.controls, activations(n), stimuli(n))


@budget("scaling-memory", gigabytes=1)
def memory():
    """The bag of words on 5,000 pairs a split, whose texts × words would take gigabytes as a dense matrix."""
    from mechlib.repe.reading import bag_of_words

    return timed(partial(bag_of_words, stimuli(5000)))
