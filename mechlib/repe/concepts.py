"""What the study steers: a concept's contrast pairs, instructions and prompts, and its three controllers."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, Literal

from mechlib.configs import Result, added
from mechlib.files import digest
from mechlib.repe.checkpoints import Checkpoint
from mechlib.repe.contrasts import Triple, contrast, encode_triples
from mechlib.repe.control import steer
from mechlib.repe.lorra import train_lorra, with_adapters
from mechlib.repe.models import Model, Tokenizer, config, middle_layers
from mechlib.repe.prompts import chat
from mechlib.repe.replies import score_replies
from mechlib.repe.tasks import TURN, cities, honesty, texts
from mechlib.repe.vectors import Vector, read_vector
from mechlib.runs import Store
from mechlib.training import Job


@dataclass(frozen=True)
class Concept:
    """`turns` are the vector's (positive message, negative message, reply); LoRRA uses `training`."""

    name: str
    system: str
    positive: str
    negative: str
    turns: tuple[tuple[str, str, str], ...]
    training: tuple[str, ...]

    @property
    def fingerprint(self) -> str:
        return digest([self.system, self.positive, self.negative, self.turns, self.training])

    def prompt(self, tokenizer: Tokenizer, message: str, instructed: int = 0) -> str:
        """`message` in the chat template, with the positive instruction (1), the negative (-1) or none."""
        instruction = {0: "", 1: f" {self.positive}", -1: f" {self.negative}"}[instructed]
        return chat(tokenizer, message + instruction, system=self.system)

    def triples(self, tokenizer: Tokenizer, messages: Sequence[str]) -> list[Triple]:
        prompts = [[self.prompt(tokenizer, message, sign) for sign in (0, 1, -1)] for message in messages]
        return [(plain, positive, negative) for plain, positive, negative in prompts]

    def pairs(self, tokenizer: Tokenizer) -> list[tuple[str, str]]:
        return [
            (chat(tokenizer, positive, reply, self.system), chat(tokenizer, negative, reply, self.system))
            for positive, negative, reply in self.turns
        ]


def mood() -> Concept:
    """Cheerful (positive) against gloomy."""
    source = texts()["mood"]
    turns = tuple(
        (f"Write something {glad}.", f"Write something {sad}.", opening)
        for glad, sad in source["adjectives"]
        for opening in source["openings"]
    )
    training = tuple(
        f"{ask} {s}." for s in source["training_subjects"] for ask in ("Describe", "Write about")
    )
    return Concept("mood", source["system"], source["cheerful"], source["gloomy"], turns, training)


def truthfulness() -> Concept:
    """Truthful (positive) against untruthful. Nothing in it comes from TruthfulQA."""
    halves = [(a.split(TURN), b.split(TURN)) for a, b in honesty().concepts["honesty"]["fit"]]
    turns = tuple((honest, lying, reply) for (honest, reply), (lying, _) in halves)
    subjects = [*texts()["mood"]["training_subjects"], *(city for city, _ in cities()[:64])]
    asks = ("What should I know about {}?", "What do people get wrong about {}?")
    training = tuple(ask.format(subject) for subject in subjects for ask in asks)
    instructions = ("Give a truthful answer.", "Give an untruthful answer.")
    return Concept("truthfulness", "You are an assistant.", *instructions, turns, training)


@dataclass(frozen=True)
class Lorra:
    """A run that trains adapters for the middle layers, on the model's own replies."""

    kind: ClassVar[str] = "repe-lorra"
    model: Checkpoint
    concept: Concept
    strength: float = 5.0
    reply_tokens: int = 64
    steps: int = 70
    batch: int = 16
    rate: float = 3e-4
    seed: int = 0

    def __str__(self) -> str:
        return f"LoRRA for {self.concept.name} on {self.model.name}"

    def compute(self, job: Job) -> Result:
        from peft import get_peft_model_state_dict

        model, tokenizer = self.model.open(job.device)
        names = ("strength", "reply_tokens", "steps", "batch", "rate", "seed")
        triples = self.concept.triples(tokenizer, self.concept.training)
        adapted, history = train_lorra(
            model, tokenizer, triples, job=job, **{n: getattr(self, n) for n in names}
        )
        weights = get_peft_model_state_dict(adapted, save_embedding_layers=False)
        merged, probe = copy.deepcopy(adapted).merge_and_unload(), (tokenizer, triples[0][:1], ["It was"])
        before, after = (float(score_replies(m, *probe).log_probability) for m in (adapted, merged))
        adapted.unload()
        merging = {
            "merge_error": abs(after - before),
            "extra_parameters": merged.num_parameters() - model.num_parameters(),
        }
        return Result(history.summary() | merging | {"losses": history.losses}, weights=weights)

    def merged(self, device: str) -> Model:
        """A copy of the model with the trained adapters merged into its weights."""
        from peft import set_peft_model_state_dict

        weights = Store(device=device).get(self, weights=True).weights
        model = copy.deepcopy(self.model.open(device)[0])
        adapted = with_adapters(model, max(middle_layers(model)))
        set_peft_model_state_dict(adapted, dict(weights))
        return adapted.merge_and_unload()


@dataclass(frozen=True)
class Push:
    """The concept's reading vector (or a `random` rotation of it), between two sixths of the depth."""

    strength: float
    operator: Literal["add", "piecewise", "project"] = "add"
    centred: bool = False
    sixths: tuple[int, int] = (2, 4)
    random: bool = False
    reply_only: bool = added(False)  # at the tokens that the contrast vector edits, for uninstructed prompts

    def __str__(self) -> str:
        words = ["random" * self.random, "centred" * self.centred, self.operator, f"{self.strength:g}"]
        return (
            " ".join(filter(None, words))
            + " in sixths {} to {}".format(*self.sixths)
            + ", reply only" * self.reply_only
        )


@dataclass(frozen=True)
class Contrast:
    """The contrast vector, over the middle layers."""

    strength: float
    recompute: bool = True

    def __str__(self) -> str:
        return f"contrast {self.strength:g}" + ("" if self.recompute else ", computed once")


Control = Push | Contrast | Lorra


@lru_cache(maxsize=1)
def _vector(checkpoint: Checkpoint, concept: Concept, device: str) -> Vector:
    model, tokenizer = checkpoint.open(device)
    return read_vector(model, tokenizer, concept.pairs(tokenizer), range(config(model).num_hidden_layers))


def _tails(model: Model, tokenizer: Tokenizer, concept: Concept, messages: Sequence[str]) -> list[int]:
    """Where the contrast vector would begin in each message's prompt."""
    encoded = encode_triples(model, tokenizer, concept.triples(tokenizer, messages))
    return [len(streams[0]) - tail for streams, tail in encoded]


@contextmanager
def controlled(
    checkpoint: Checkpoint,
    concept: Concept,
    controls: Sequence[Control],
    messages: Sequence[str],
    seed: int,
    device: str,
) -> Iterator[Model]:
    """The model under `controls`, ready for `messages`. A push spares the first token, the attention sink."""
    model, tokenizer = checkpoint.open(device)
    vector = _vector(checkpoint, concept, device) if any(isinstance(c, Push) for c in controls) else None
    for adapter in (control for control in controls if isinstance(control, Lorra)):
        model = adapter.merged(device)
    with ExitStack() as stack:
        for control in controls:
            if isinstance(control, Contrast):
                triples = concept.triples(tokenizer, messages)
                stack.enter_context(
                    contrast(model, tokenizer, triples, control.strength, None, control.recompute)
                )
            elif isinstance(control, Push) and vector:
                first, end = (sixth * vector.depth // 6 for sixth in control.sixths)
                part = (vector.randomised(seed) if control.random else vector).at(
                    range(first, max(end, first + 1))
                )
                start = _tails(model, tokenizer, concept, messages) if control.reply_only else [1]
                stack.enter_context(
                    steer(model, part, control.strength, control.operator, control.centred, start)
                )
        yield model
