"""Training objectives. Importing a module registers its objectives as values of ``Adversary.attack``."""

from l0defense.training.objectives import adversarial, interval, vote  # noqa: F401
from l0defense.training.objectives.base import OBJECTIVES, Batch, Objective, register_objective

__all__ = ["OBJECTIVES", "Batch", "Objective", "register_objective"]
