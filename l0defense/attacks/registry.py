"""Attacks by name. Training, the evaluation presets and the unaware protocol all construct them here."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import foolbox

from l0defense.attacks.carlini_wagner import CarliniWagnerL0
from l0defense.attacks.classic import BIM, FGSM, FixedStepPGD
from l0defense.attacks.cluster import ClusterSearch
from l0defense.attacks.dense import PGD
from l0defense.attacks.fmn import L0FMN
from l0defense.attacks.greedy import GreedyCorners
from l0defense.attacks.jsma import JSMA
from l0defense.attacks.levels import GreedyLevels, LevelSearch
from l0defense.attacks.patch_pgd import PatchPGD
from l0defense.attacks.patch_search import PastedPatch, PatchRS, PatchScan
from l0defense.attacks.sigma_zero import SigmaZero
from l0defense.attacks.sparse_pgd import SparsePGD
from l0defense.attacks.sparse_rs import SparseRS
from l0defense.attacks.square import SquareAttack
from l0defense.attacks.swaps import LevelSwaps
from l0defense.protocols import DiscreteInput
from l0defense.threats import Threat
from l0defense.utils.validation import validate_choice

# How each constructor parameter that depends on the threat or the model gets its value.
_CONTEXT: Mapping[str, Callable[[Threat, Any], Any]] = {
    "unit": lambda threat, _: threat.norm,
    "norm": lambda threat, _: threat.norm,
    "thermometer": lambda _, discrete_input: discrete_input,
    "levels": lambda _, discrete_input: discrete_input.levels,
}

# Each name maps to a constructor and the context parameters that it takes.
ATTACKS: dict[str, tuple[Callable[..., foolbox.Attack], tuple[str, ...]]] = {
    "cluster-search": (ClusterSearch, ("unit",)),
    "cw-l0": (CarliniWagnerL0, ("unit",)),
    "fmn": (L0FMN, ("unit",)),
    "greedy-corners": (GreedyCorners, ("unit",)),
    "jsma": (JSMA, ("unit",)),
    "sigma-zero": (SigmaZero, ("unit",)),
    "sparse-pgd": (SparsePGD, ("unit",)),
    "sparse-rs": (SparseRS, ("unit",)),
    "greedy-levels": (GreedyLevels, ("thermometer", "unit")),
    "level-search": (LevelSearch, ("levels", "unit")),
    "level-swaps": (LevelSwaps, ("thermometer", "unit")),
    "pgd": (PGD, ("norm",)),
    "square": (SquareAttack, ("norm",)),
    "cw-l2": (partial(foolbox.attacks.L2CarliniWagnerAttack, 5, steps=100, stepsize=0.05, initial_const=0.1), ()),
    "fgsm": (FGSM, ()),
    "bim": (BIM, ()),
    "fixed-step-pgd": (FixedStepPGD, ()),
    "patch-pgd": (PatchPGD, ()),
    "patch-rs": (PatchRS, ()),
    "patch-scan": (PatchScan, ()),
    "pasted-patch": (PastedPatch, ()),
}


def needs_discrete_input(name: str) -> bool:
    return bool({"thermometer", "levels"} & set(ATTACKS[name][1]))


def create_attack(name: str, threat: Threat, discrete_input: DiscreteInput | None = None, **options: Any) -> Any:
    """Construct the attack ``name`` for ``threat``. ``options`` are passed to its constructor."""
    constructor, parameters = ATTACKS[validate_choice("attack", name, ATTACKS)]
    return constructor(**{key: _CONTEXT[key](threat, discrete_input) for key in parameters}, **options)
