"""The object that ``evaluate`` and ``certify`` return."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from l0defense.evaluation.adversarials import AdversarialSet, AdversarialStore
from l0defense.evaluation.results import AdaptiveResult, CertifiedResult, CurveResult, EvaluationResult, Score
from l0defense.evaluation.serialization import Record, convert_to_record
from l0defense.utils.errors import InputError


class Report:
    """One model's results. With several threats, each accuracy is the worst case per image over all of them."""

    def __init__(self, result: EvaluationResult, store: AdversarialStore | None = None) -> None:
        self.result = result
        self._store = store

    @cached_property
    def record(self) -> Record:
        """``result`` as the plain data that a results file stores."""
        return convert_to_record(self.result)

    @property
    def clean_accuracy(self) -> float:
        return self.result.clean.accuracy

    def _get_adaptive(self) -> list[AdaptiveResult]:
        if not self.result.adaptive:
            raise InputError("the adaptive attacker was not run; evaluate with attacker='adaptive' or 'both'")
        return self.result.adaptive

    @property
    def robust_accuracy(self) -> float:
        """An upper bound: the fraction of images that no attack of the adaptive attacker broke."""
        self._get_adaptive()
        return self.result.worst_case.accuracy

    @property
    def corrected_accuracy(self) -> float:
        """Accuracy against an attacker who is unaware of the defence, and under the given patches."""
        if not (runs := [*self.result.unaware, *self.result.patches]):
            raise InputError("the unaware attacker was not run; evaluate with attacker='unaware' or 'both'")
        rows = zip(self.result.labels, *(run.corrected.predictions for run in runs), strict=True)
        return Score.from_flags([len(set(row)) == 1 for row in rows]).accuracy

    def _get_certified(self) -> CertifiedResult:
        if self.result.certified is None:
            raise InputError("the model has no certificate for these threats; use robust_accuracy")
        return self.result.certified

    @property
    def certified_accuracy(self) -> float:
        """A lower bound: the fraction of images that are provably classified correctly under every threat."""
        certified = self._get_certified()
        if not certified.budgets or any(certified.get_score(run.threat) is None for run in self.result.adaptive):
            return 0.0
        return min(score.accuracy for score in certified.budgets)

    @property
    def radii(self) -> Tensor:
        """Each image's certified radius, or -1 where the prediction is wrong."""
        return torch.tensor(self._get_certified().radii)

    @property
    def median_radius(self) -> int:
        return self._get_certified().median_radius

    @property
    def curve(self) -> CurveResult:
        """Each image's smallest breaking budget, the robust accuracy at every budget, and the median."""
        if self.result.curve is None:
            raise InputError("no robustness curve was searched; evaluate with curve=True")
        return self.result.curve

    @property
    def warnings(self) -> list[str]:
        return self.result.warnings

    def _get_store(self) -> AdversarialStore:
        if self._store is None:
            raise InputError("certify runs no attack; call evaluate for adversarial examples")
        return self._store

    @cached_property
    def adversarials(self) -> Tensor:
        """The worst case found for each image. One that is misclassified, or skipped as certified, is unchanged."""
        return self._get_store().load_worst_cases()

    def iterate_adversarials(self) -> Iterator[AdversarialSet]:
        """Every attacked image, with one set for each attacker and threat. Each set is built when it is reached."""
        return self._get_store().iterate_sets()

    def _find_adaptive_index(self, threat: dict[str, float]) -> int:
        keys = [
            {"pixels" if run.threat.norm in ("pixel", "value") else run.threat.norm: run.threat.budget}
            for run in self._get_adaptive()
        ]
        if not threat and len(keys) == 1:
            return 0
        if threat not in keys:
            actual, *choices = (", ".join(f"{name}={value}" for name, value in key.items()) for key in (threat, *keys))
            problem = f"{actual} was not evaluated" if threat else "several threats were evaluated"
            raise InputError(f"{problem}; choose one of {', '.join(choices)}")
        return keys.index(threat)

    def get_result(self, **threat: float) -> AdaptiveResult:
        """The adaptive attacker's result at one threat, named as in ``evaluate``: ``get_result(pixels=12)``."""
        return self.result.adaptive[self._find_adaptive_index(threat)]

    def get_adversarials(self, **threat: float) -> Tensor:
        """The images behind ``get_result(**threat)``. For a robust image, the candidate with the lowest margin."""
        return self._get_store().load_adaptive(self._find_adaptive_index(threat))

    def __repr__(self) -> str:
        names = ["clean_accuracy"] + ["certified_accuracy"] * bool(self.result.certified)
        names += ["robust_accuracy"] * bool(self.result.adaptive)
        return f"Report({', '.join(f'{name}={getattr(self, name):.4f}' for name in names)}, warnings={self.warnings})"
