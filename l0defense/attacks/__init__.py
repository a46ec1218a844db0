"""Attacks with foolbox's interface: ``attack(fmodel, images, criterion, epsilons=12)``."""

from l0defense.attacks.carlini_wagner import CarliniWagnerL0
from l0defense.attacks.cluster import ClusterSearch
from l0defense.attacks.dense import PGD
from l0defense.attacks.distance import L0Distance
from l0defense.attacks.fmn import L0FMN
from l0defense.attacks.greedy import GreedyCorners
from l0defense.attacks.jsma import JSMA
from l0defense.attacks.levels import GreedyLevels, LevelSearch
from l0defense.attacks.patch import Patch
from l0defense.attacks.patch_pgd import PatchPGD
from l0defense.attacks.patch_search import PastedPatch, PatchRS, PatchScan
from l0defense.attacks.patch_training import train_patch
from l0defense.attacks.sigma_zero import SigmaZero
from l0defense.attacks.sparse_pgd import SparsePGD
from l0defense.attacks.sparse_rs import SparseRS
from l0defense.attacks.square import SquareAttack
from l0defense.attacks.swaps import LevelSwaps

__all__ = [
    "JSMA",
    "L0FMN",
    "PGD",
    "CarliniWagnerL0",
    "ClusterSearch",
    "GreedyCorners",
    "GreedyLevels",
    "L0Distance",
    "LevelSearch",
    "LevelSwaps",
    "PastedPatch",
    "Patch",
    "PatchPGD",
    "PatchRS",
    "PatchScan",
    "SigmaZero",
    "SparsePGD",
    "SparseRS",
    "SquareAttack",
    "train_patch",
]
