"""Typed results. The field names, or those given to ``field(name=...)``, are the keys of a results file."""

import math
from collections.abc import Sequence
from statistics import NormalDist, median_low
from typing import Annotated, Any, Self

from msgspec import Meta, Struct, field

from l0defense.threats import Threat, create_threat
from l0defense.utils.validation import validate_integer

Fraction = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=0)]
DiagnosisCounts = dict[str, Annotated[int, Meta(gt=0)]]

# Outcomes of one image. Any other outcome is the name of the stage that found an adversarial example.
ROBUST, CERTIFIED = "robust", "certified"
MISCLASSIFIED, CRASHED, SMALLER_BUDGET = "misclassified", "crashed", "smaller budget"
BLACK_BOX = "black-box"
_Z = NormalDist().inv_cdf(0.975)


def is_robust(outcome: str) -> bool:
    return outcome in (ROBUST, CERTIFIED)


class _Result(Struct, kw_only=True, omit_defaults=True):
    pass


class ThreatKey(_Result):
    norm: str
    budget: int | float

    def __post_init__(self) -> None:
        self.to_threat()

    @classmethod
    def from_threat(cls, threat: Threat) -> Self:
        return cls(threat.norm, threat.budget)

    def to_threat(self) -> Threat:
        return create_threat(self.norm, self.budget)

    def __str__(self) -> str:
        return str(self.to_threat())


class Score(_Result, kw_only=True):
    accuracy: Fraction
    interval: Annotated[list[Fraction], Meta(min_length=2, max_length=2)]
    """The 95% Wilson interval."""

    @classmethod
    def from_flags(cls, correct: Sequence[bool], **fields: Any) -> Self:
        """Score one flag for each image. ``fields`` are those of the subclass."""
        n, accuracy = len(correct), sum(correct) / len(correct)
        centre = accuracy + _Z**2 / (2 * n)
        spread = _Z * math.sqrt(accuracy * (1 - accuracy) / n + _Z**2 / (4 * n * n))
        interval = [min(1.0, max(0.0, (centre + sign * spread) / (1 + _Z**2 / n))) for sign in (-1, 1)]
        return cls(accuracy=accuracy, interval=interval, **fields)


class PredictionScore(Score, kw_only=True):
    loss: float | None
    """The mean cross-entropy, if it was computed and is finite."""
    predictions: list[int]
    top5: Fraction | None = None
    target_top1: Fraction | None = None
    target_top5: Fraction | None = None
    diagnoses: DiagnosisCounts | None = None


class StageResult(_Result, kw_only=True):
    name: str
    gradient_mode: str = field(name="route")
    max_queries: Count = field(name="effort")
    """Gradient steps or queries per image."""
    attacked: Count
    broken: Count
    late: Count
    """Images broken in the last fifth of the model calls."""
    rejected: Count
    queries: Count
    gradients: Count
    seconds: float
    errors: list[str]
    stopped: Count = 0
    """Images on which the stage stopped early, because it made too little progress."""


class AdaptiveResult(Score, kw_only=True):
    threat: ThreatKey
    accuracy_of_this_run: Fraction
    """The accuracy without the adversarial examples found at smaller budgets."""
    stages: list[StageResult]
    outcomes: list[str]
    predictions: list[int]
    diagnoses: DiagnosisCounts | None = None
    target_success_rate: Fraction | None = None
    """In a targeted evaluation: of the correctly classified images of other classes, those moved to their target."""


class CurveResult(_Result, kw_only=True):
    """The smallest budget at which an attack broke each image. Each is an upper bound on the true minimum."""

    norm: str
    max_budget: Count
    """The largest budget that was searched."""
    breaking_budgets: list[Count | None]
    """0 for a misclassified image; None for one that was not broken within ``max_budget``."""
    stages: list[StageResult]

    def __post_init__(self) -> None:
        create_threat(self.norm, 1)

    @property
    def median_budget(self) -> int | None:
        """The smallest budget that breaks at least half of the images, or None if ``max_budget`` does not."""
        median = median_low(math.inf if budget is None else budget for budget in self.breaking_budgets)
        return None if median == math.inf else int(median)

    @property
    def points(self) -> list[tuple[int, float]]:
        """The curve as ``(budget, accuracy)``: at 0, wherever it drops, and at ``max_budget`` unless it reached 0."""
        budgets = {0, *(self.max_budget if budget is None else budget for budget in self.breaking_budgets)}
        return [(budget, self.get_score(budget).accuracy) for budget in sorted(budgets)]

    def get_score(self, budget: int) -> Score:
        """The robust accuracy at ``budget``."""
        validate_integer("budget", budget, 0, self.max_budget)
        return Score.from_flags([smallest is None or smallest > budget for smallest in self.breaking_budgets])


class UnawareResult(_Result, kw_only=True):
    threat: ThreatKey
    attack: str
    clean: PredictionScore
    attacked: PredictionScore
    corrected: PredictionScore
    sizes: list[int | float]
    queries: Count
    diagnoses: DiagnosisCounts | None = None


class PatchResult(UnawareResult, kw_only=True):
    target: int | None
    adaptive: bool | None


class CertifiedScore(Score, kw_only=True):
    threat: ThreatKey


class CertifiedResult(_Result, kw_only=True):
    norm: str
    radii: list[int]
    """-1 where the prediction is wrong."""
    budgets: list[CertifiedScore]

    def __post_init__(self) -> None:
        create_threat(self.norm, 1)

    @property
    def median_radius(self) -> int:
        """The largest budget at which more than half of the images are certified, or -1."""
        return median_low(self.radii)

    def get_score(self, threat: ThreatKey) -> CertifiedScore | None:
        return next((score for score in self.budgets if score.threat == threat), None)


class Example(_Result, kw_only=True):
    index: Count
    prediction: int
    images: dict[str, str] = field(name="pictures")
    """Base64 PNG data by caption."""


class Settings(_Result, kw_only=True):
    bounds: list[float]
    seed: int
    batch_size: int
    preset: str | None = None
    attacker: str | None = None
    unaware: dict[str, Any] | None = None


class EvaluationResult(_Result, kw_only=True):
    """Everything that one call of ``evaluate`` or ``certify`` measured on one model."""

    name: str
    settings: Settings
    versions: dict[str, str]
    classes: list[str] | None
    defence: str | None
    device: str
    randomised: bool
    files: list[str] | None
    labels: Annotated[list[int], Meta(min_length=1)]
    clean: PredictionScore
    adaptive: list[AdaptiveResult]
    unaware: list[UnawareResult]
    patches: list[PatchResult]
    warnings: list[str]
    examples: list[Example]
    certified: CertifiedResult | None = None
    data: dict[str, Any] | None = None
    curve: CurveResult | None = None
    targets: list[int] | None = None
    """Each image's target class. If set, ``adaptive`` and ``curve`` count an image as broken only at its target."""

    def __post_init__(self) -> None:
        columns: list[Sequence[object]] = [self.clean.predictions, self.files or self.labels]
        columns += [run.outcomes for run in self.adaptive] + ([self.certified.radii] if self.certified else [])
        columns += [self.targets or self.labels, self.curve.breaking_budgets if self.curve else self.labels]
        if any(len(column) != len(self.labels) for column in columns):
            raise ValueError(f"a per-image list does not have {len(self.labels)} entries")
        if self.examples and not (self.adaptive or self.unaware or self.patches):
            raise ValueError("there are examples but no attack results")
        if any(example.index >= len(self.labels) for example in self.examples):
            raise ValueError(f"an example's index is not below {len(self.labels)}")

    @property
    def worst_case(self) -> Score:
        """The images that are robust to every threat of the adaptive attacker."""
        rows = zip(*(run.outcomes for run in self.adaptive), strict=True)
        return Score.from_flags([all(map(is_robust, outcomes)) for outcomes in rows])

    def get_class_name(self, label: int) -> str:
        names = self.classes or []
        return names[label] if 0 <= label < len(names) else "no class" if label < 0 else str(label)
