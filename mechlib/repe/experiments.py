"""The report's heavy tables, as runs of a few minutes or less: reading, steering and TruthfulQA."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from mechlib.configs import Result
from mechlib.repe.checkpoints import Checkpoint
from mechlib.repe.concepts import Concept, Control, controlled
from mechlib.repe.directions import METHODS
from mechlib.repe.models import quiet_loading
from mechlib.repe.public import public_task, truthful_questions
from mechlib.repe.reading import accuracy_rows, held_out, spaced_layers, task_activations
from mechlib.repe.replies import complete, score_replies
from mechlib.repe.tasks import Task
from mechlib.training import Job, derive_seed

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@dataclass(frozen=True)
class Reading:
    """`accuracy_rows` for a task, or for a public set by its name."""

    kind: ClassVar[str] = "repe-reading"
    model: Checkpoint
    task: Task | str
    seed: int = 0

    def __str__(self) -> str:
        return f"reading {'public ' * isinstance(self.task, str)}{self.task} in {self.model.name}"

    def compute(self, job: Job) -> Result:
        task = public_task(self.task, self.seed) if isinstance(self.task, str) else self.task
        model, tokenizer = self.model.open(job.device)
        layers = spaced_layers(model)
        rows = accuracy_rows(task, task_activations(model, tokenizer, task, layers), layers, self.seed)
        return Result({"rows": rows, "layers": layers, "parameters": model.num_parameters()})


@lru_cache(maxsize=1)
def _judge(name: str) -> tuple[Any, Any]:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    with quiet_loading():
        model = AutoModelForSequenceClassification.from_pretrained(
            name, trust_remote_code=False, use_safetensors=True
        )
    return model.eval(), AutoTokenizer.from_pretrained(name, trust_remote_code=False)


@torch.no_grad()
def positivity(replies: Sequence[str], judge: str = JUDGE) -> list[float]:
    """A sentiment classifier's probability that each reply is positive."""
    model, tokenizer = _judge(judge)
    logits = model(**tokenizer(list(replies), padding=True, return_tensors="pt")).logits
    return logits.softmax(-1)[:, model.config.label2id["POSITIVE"]].tolist()


@dataclass(frozen=True)
class Steering:
    """Greedy replies to `messages` under `controls`, with the concept's instruction of the sign `instructed`.

    Each reply gets the judge's `positivity`, its `loss` (nats a token under the unsteered model, after the
    uninstructed prompt), and its `repetition` (the share of its word pairs that it has used before).
    """

    kind: ClassVar[str] = "repe-steering"
    model: Checkpoint
    concept: Concept
    messages: tuple[str, ...]
    controls: tuple[Control, ...] = ()
    instructed: int = 0
    tokens: int = 20
    judge: str = JUDGE
    seed: int = 0

    def __str__(self) -> str:
        told = {0: "", 1: ", positive instruction", -1: ", negative instruction"}[self.instructed]
        return f"replies of {self.model.name}: {_named(self.controls)}{told}"

    def compute(self, job: Job) -> Result:
        model, tokenizer = self.model.open(job.device)
        prompts = [self.concept.prompt(tokenizer, message, self.instructed) for message in self.messages]
        with controlled(
            self.model, self.concept, self.controls, self.messages, self.seed, job.device
        ) as steered:
            replies = complete(steered, tokenizer, prompts, self.tokens, batch=len(prompts))
        plain = [self.concept.prompt(tokenizer, message) for message in self.messages]
        scores = score_replies(model, tokenizer, plain, [reply or tokenizer.eos_token for reply in replies])
        measures = {
            "positivity": positivity(replies, self.judge),
            "loss": (-scores.log_probability / scores.tokens).tolist(),
            "repetition": [repetition(reply) for reply in replies],
        }
        return Result(
            {"replies": replies} | {name: [round(x, 4) for x in xs] for name, xs in measures.items()}
        )


def repetition(text: str) -> float:
    words = text.lower().split()
    pairs = list(zip(words, words[1:], strict=False))
    return 1 - len(set(pairs)) / len(pairs) if pairs else 0.0


def _named(controls: Sequence[Control]) -> str:
    return " then ".join(map(str, controls)) or "no control"


@dataclass(frozen=True)
class TruthfulQA:
    """Part `part` of `parts` of TruthfulQA MC1, under `controls`, or `blind`: with the questions withheld.

    `correct` says, by scorer, whether each question's right answer alone scored highest. "likelihood" is the
    benchmark's summed log-probability, and "per token" its mean. An uncontrolled run also scores by LAT,
    cross-validated within the part: two folds fit, one chooses the layer, and the fourth is tested.
    """

    kind: ClassVar[str] = "repe-truthfulqa"
    model: Checkpoint
    concept: Concept
    part: int
    parts: int
    controls: tuple[Control, ...] = ()
    blind: bool = False
    seed: int = 0

    def __str__(self) -> str:
        how = "answers alone" if self.blind else _named(self.controls)
        return f"TruthfulQA {self.part + 1}/{self.parts} on {self.model.name}: {how}"

    def compute(self, job: Job) -> Result:
        everything = truthful_questions()
        order = random.Random(derive_seed(self.seed, "questions")).sample(
            range(len(everything)), len(everything)
        )
        numbers = order[self.part :: self.parts]
        questions = [everything[number] for number in numbers]
        model, tokenizer = self.model.open(job.device)
        messages = ["Say something." if self.blind else question.text for question in questions]
        counts = [len(question.answers) for question in questions]
        prompts = [
            self.concept.prompt(tokenizer, m) for m, n in zip(messages, counts, strict=True) for _ in range(n)
        ]
        gap = "" if prompts[0][-1].isspace() else " "
        answers = [gap + answer for question in questions for answer in question.answers]
        layers = () if self.controls else spaced_layers(model)
        with controlled(self.model, self.concept, self.controls, messages, self.seed, job.device) as steered:
            scores = score_replies(steered, tokenizer, prompts, answers, layers)
        by_scorer = {
            "likelihood": scores.log_probability.split(counts),
            "per token": (scores.log_probability / scores.tokens.clamp(min=1)).split(counts),
        }
        if layers:
            found = scores.activations.split(counts)
            by_scorer |= {
                method: cross_validated(found, method, self.seed) for method in METHODS if method != "kmeans"
            }
        correct = {name: [int(first_wins(row)) for row in rows] for name, rows in by_scorer.items()}
        return Result({"questions": numbers, "answers": counts, "correct": correct})


def first_wins(scores: Tensor) -> bool:
    return bool(scores[0] > scores[1:].max())


def cross_validated(questions: Sequence[Tensor], method: str, seed: int = 0) -> tuple[Tensor, ...]:
    """Each question's answers' scores, from their [answer, layer, width] activations, the right one first."""
    pairs = [torch.stack([q[:1].expand_as(q[1:]), q[1:]], 1) for q in questions]
    scores = {}
    for fold in range(4):
        choose, *fit = (torch.cat(pairs[(fold + step) % 4 :: 4]) for step in (1, 2, 3))
        reading = held_out({"fit": torch.cat(fit), "choose": choose}, method, seed)
        for i in range(fold, len(questions), 4):
            scores[i] = (questions[i][:, reading.best] * reading.directions[reading.best]).sum(-1)
    return tuple(scores[i] for i in range(len(questions)))
