"""The census's recipes, and an experiment that trains in a moment."""

from mechlib.groups import Experiment, load_group
from mechlib.optimizers import Recipe

RECIPES = [
    Recipe("adamw", 1e-3, 1),
    Recipe("muon", 3e-3, 1),
    Recipe("adam", 1e-3, 5e-4),
    Recipe("sgd", 0.2, 5e-4),
]
SMALL = Experiment(
    load_group("S3"), RECIPES[0], train_fraction=0.6, batch=8, width=16, steps=24, every=8, warm_up=4
)
