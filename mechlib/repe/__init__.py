"""Representation engineering: read a concept from a language model's activations, and steer with it."""

from mechlib.repe.activations import collect
from mechlib.repe.contrasts import contrast
from mechlib.repe.control import cascade, steer
from mechlib.repe.lorra import load_adapter, train_lorra
from mechlib.repe.models import load, middle_layers
from mechlib.repe.prompts import chat
from mechlib.repe.replies import complete, score_replies
from mechlib.repe.scans import coloured, scan
from mechlib.repe.stimuli import read_stimuli
from mechlib.repe.vectors import Vector, read_vector

__all__ = [
    "Vector",
    "cascade",
    "chat",
    "collect",
    "coloured",
    "complete",
    "contrast",
    "load",
    "load_adapter",
    "middle_layers",
    "read_stimuli",
    "read_vector",
    "scan",
    "score_replies",
    "steer",
    "train_lorra",
]
