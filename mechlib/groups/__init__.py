"""Instruments for Transformers that multiply the elements of a finite group."""

from mechlib.groups.characters import irrep_dims, sectors
from mechlib.groups.circuits import SITES, classify, main_sectors, measure_circuit
from mechlib.groups.codes import (
    Additive,
    affine_transfer,
    code_sectors,
    ideal_code,
    irrep_shares,
    product_clustering,
    product_code,
)
from mechlib.groups.experiment import Experiment, Switch
from mechlib.groups.families import load_group
from mechlib.groups.group import Group
from mechlib.groups.interventions import Site
from mechlib.groups.model import multiply
from mechlib.groups.task import Task, accuracy, observe

__all__ = [
    "SITES",
    "Additive",
    "Experiment",
    "Group",
    "Site",
    "Switch",
    "Task",
    "accuracy",
    "affine_transfer",
    "classify",
    "code_sectors",
    "ideal_code",
    "irrep_dims",
    "irrep_shares",
    "load_group",
    "main_sectors",
    "measure_circuit",
    "multiply",
    "observe",
    "product_clustering",
    "product_code",
    "sectors",
]
