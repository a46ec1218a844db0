"""The cascades of the adaptive evaluation, as data: which attacks run for each threat, and for how long."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from l0defense.evaluation.results import BLACK_BOX

PRESETS = ("quick", "standard", "thorough")
CURVE_QUERY_DIVISORS = (1, 3, 1)
"""The curve shortens its black-box stages: they start from a pruned adversarial example, and restart on success."""


@dataclass(frozen=True)
class StageSpec:
    """One row of a cascade.

    Args:
        label: The name in reports.
        attack: A name in the attack registry.
        gradient_mode: A key of ``GRADIENT_MODES``, or ``BLACK_BOX``.
        size_option: The constructor parameter that sets the attack's length.
        sizes: Its value for each of ``PRESETS``. 0 omits the stage.
        options: Other constructor arguments.
        queries_per_unit: Gradient steps or queries per unit of ``size_option``.
        warm_start: Continue from the best candidate of the earlier stages.
    """

    label: str
    attack: str
    gradient_mode: str
    size_option: str
    sizes: tuple[int, int, int]
    options: Mapping[str, Any] = field(default_factory=dict)
    queries_per_unit: int = 1
    warm_start: bool = False


_PROJECTED = {"projected": True}
# Gradient stages precede black-box stages, so that the report shows what black-box search adds.
_L0 = (
    StageSpec("greedy levels", "greedy-levels", "exact", "runs", (3, 13, 41), {"steps": 15}, 15),
    StageSpec("greedy corners", "greedy-corners", "identity", "runs", (3, 10, 20), {"steps": 10}, 10),
    StageSpec("sparse-PGD", "sparse-pgd", "exact", "steps", (40, 300, 600)),
    StageSpec("sparse-PGD", "sparse-pgd", "identity", "steps", (20, 200, 400)),
    StageSpec("sparse-PGD", "sparse-pgd", "transfer", "steps", (10, 50, 100)),
    StageSpec("projected sparse-PGD", "sparse-pgd", "exact", "steps", (0, 150, 300), _PROJECTED),
    StageSpec("projected sparse-PGD", "sparse-pgd", "identity", "steps", (0, 100, 200), _PROJECTED),
    StageSpec("sigma-zero", "sigma-zero", "exact", "steps", (0, 100, 200)),
    StageSpec("L0 FMN", "fmn", "identity", "steps", (0, 0, 200)),
    StageSpec("cluster search", "cluster-search", BLACK_BOX, "queries", (700, 6000, 6000), warm_start=True),
    StageSpec("cluster search, fresh start", "cluster-search", BLACK_BOX, "queries", (0, 0, 6000)),
    StageSpec("Sparse-RS", "sparse-rs", BLACK_BOX, "queries", (300, 5000, 10_000)),
    StageSpec("level search", "level-search", BLACK_BOX, "queries", (200, 2000, 6000), warm_start=True),
    StageSpec("level swaps", "level-swaps", "exact", "rounds", (5, 30, 90), warm_start=True),
)

_PGD = (
    StageSpec("PGD", "pgd", "exact", "runs", (4, 10, 20), {"steps": 25}, 25),
    StageSpec("PGD", "pgd", "identity", "runs", (2, 10, 20), {"steps": 25}, 25),
    StageSpec("PGD", "pgd", "transfer", "runs", (1, 4, 10), {"steps": 25}, 25),
    StageSpec("long PGD", "pgd", "exact", "runs", (0, 2, 10), {"steps": 150}, 150),
    StageSpec("long PGD", "pgd", "identity", "runs", (0, 2, 5), {"steps": 150}, 150),
)
_CW_L2 = StageSpec("CW-L2", "cw-l2", "exact", "steps", (20, 200, 600), queries_per_unit=5)
_SQUARE = StageSpec("Square Attack", "square", BLACK_BOX, "queries", (1000, 5000, 10_000))

_PATCH_STEPS, _BOLD = (20, 100, 300), {"step_size": 0.1}
_PATCH = (
    StageSpec("faint patch PGD", "patch-pgd", "exact", "steps", _PATCH_STEPS),
    StageSpec("smooth patch PGD", "patch-pgd", "identity", "steps", _PATCH_STEPS, {"step_size": 0.04, "blur": 5}),
    StageSpec("bold patch PGD", "patch-pgd", "exact", "steps", _PATCH_STEPS, _BOLD),
    StageSpec("bold patch PGD", "patch-pgd", "identity", "steps", _PATCH_STEPS, _BOLD),
    StageSpec("bold patch PGD", "patch-pgd", "transfer", "steps", _PATCH_STEPS, _BOLD),
    StageSpec("multi-window PGD", "patch-pgd", "identity", "runs", (5, 12, 30), {"steps": 12, "step_size": 0.25}, 12),
    StageSpec("position scan", "patch-scan", BLACK_BOX, "queries", (300, 1200, 5000)),
    StageSpec("patch Sparse-RS", "patch-rs", BLACK_BOX, "queries", (400, 2000, 5000), warm_start=True),
    StageSpec("patch Sparse-RS, fresh start", "patch-rs", BLACK_BOX, "queries", (300, 3000, 10_000)),
    StageSpec("patch refinement", "patch-pgd", "exact", "steps", _PATCH_STEPS, _BOLD, warm_start=True),
)

CASCADES: Mapping[str, Sequence[StageSpec]] = {
    "pixel": _L0,
    "value": _L0,
    "l2": (*_PGD, _CW_L2, _SQUARE),
    "linf": (*_PGD, _SQUARE),
    "patch": _PATCH,
}


def create_pasted_stage(patch: Any) -> StageSpec:
    """The stage that tries a given ``Patch`` at random positions."""
    return StageSpec(f"{patch.name}, pasted", "pasted-patch", BLACK_BOX, "tries", _PATCH_STEPS, {"patch": patch})
