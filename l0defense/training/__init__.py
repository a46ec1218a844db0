"""Training a classifier behind a defence."""

from l0defense.training.config import Adversary, Recipe
from l0defense.training.engine import fit
from l0defense.training.objectives import Batch, Objective, register_objective
from l0defense.training.run import train
from l0defense.training.validation import compute_metrics

__all__ = ["Adversary", "Batch", "Objective", "Recipe", "compute_metrics", "fit", "register_objective", "train"]
