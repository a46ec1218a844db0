"""The exact images that the attacks produced. They are stored as perturbations, and rebuilt on request."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from l0defense.evaluation.inputs import EvaluationInputs
from l0defense.evaluation.plan import BatchResult
from l0defense.evaluation.results import (
    SMALLER_BUDGET,
    AdaptiveResult,
    PatchResult,
    ThreatKey,
    UnawareResult,
    is_robust,
)
from l0defense.threats import Threat, expand_per_image


class AdversarialSet(NamedTuple):
    """One image for each input image, from one attacker at one threat."""

    attacker: str
    """``"adaptive"``, ``"unaware"``, ``"patch"`` or ``"curve"``."""
    name: str
    threat: ThreatKey
    images: Tensor
    """In the caller's layout and dtype, on the device of the caller's images."""
    predictions: Tensor
    """Of the defended model."""


@dataclass(frozen=True)
class AdversarialStore:
    """Methods that take a batch index return channels-first images on the CPU."""

    inputs: EvaluationInputs
    batches: Sequence[BatchResult]
    adaptive: Sequence[AdaptiveResult]
    unaware: Sequence[UnawareResult]
    curve_threat: Threat | None

    def _load_clean(self, batch_index: int) -> Tensor:
        return self.inputs.load_images(self.inputs.slices[batch_index]).cpu()

    def _load_adaptive(self, run_index: int, batch_index: int) -> Tensor:
        images = self.batches[batch_index].adaptive[run_index].perturbation.apply(self._load_clean(batch_index))
        outcomes = self.adaptive[run_index].outcomes[self.inputs.slices[batch_index]]
        if SMALLER_BUDGET not in outcomes:
            return images
        inherited = expand_per_image(torch.tensor([outcome == SMALLER_BUDGET for outcome in outcomes]), images)
        return torch.where(inherited, self._load_adaptive(run_index - 1, batch_index), images)

    def _load_unaware(self, run_index: int, batch_index: int) -> Tensor:
        return self.batches[batch_index].unaware[run_index].perturbation.apply(self._load_clean(batch_index))

    def load_worst_case_batch(self, batch_index: int) -> tuple[Tensor, Tensor]:
        """For each image, the last threat that broke it or else the last threat, and the predictions.

        The unaware attacker's results are used only if the adaptive attacker was not run.
        """
        rows = self.inputs.slices[batch_index]
        images, predictions = self._load_clean(batch_index), self.inputs.labels[rows]
        labels, was_broken = predictions, torch.zeros_like(predictions, dtype=torch.bool)
        for index, run in enumerate(self.adaptive or self.unaware):
            if isinstance(run, AdaptiveResult):
                new_images, new_predictions = (
                    self._load_adaptive(index, batch_index),
                    torch.tensor(run.predictions[rows]),
                )
                broken = torch.tensor([not is_robust(outcome) for outcome in run.outcomes[rows]])
                broken &= new_predictions != labels
            else:
                new_images = self._load_unaware(index, batch_index)
                new_predictions = torch.tensor(self.unaware[index].corrected.predictions[rows])
                broken = new_predictions != labels
            selected, was_broken = broken | ~was_broken, broken | was_broken
            images = torch.where(expand_per_image(selected, images), new_images, images)
            predictions = torch.where(selected, new_predictions, predictions)
        return images, predictions

    def _load_all(self, load_batch: Callable[[int], Tensor]) -> Tensor:
        images = torch.cat([load_batch(index) for index in range(len(self.batches))])
        return self.inputs.restore_images(images)

    def load_worst_cases(self) -> Tensor:
        return self._load_all(lambda index: self.load_worst_case_batch(index)[0])

    def load_adaptive(self, run_index: int) -> Tensor:
        return self._load_all(partial(self._load_adaptive, run_index))

    def iterate_sets(self) -> Iterator[AdversarialSet]:
        for index, run in enumerate(self.adaptive):
            name, predictions = f"adaptive, {run.threat}", torch.tensor(run.predictions)
            yield AdversarialSet("adaptive", name, run.threat, self.load_adaptive(index), predictions)
        if self.curve_threat is not None:
            curves = [batch.curve for batch in self.batches if batch.curve]
            images = self._load_all(lambda index: curves[index].perturbation.apply(self._load_clean(index)))
            key, predictions = ThreatKey.from_threat(self.curve_threat), torch.cat([c.predictions for c in curves])
            yield AdversarialSet("curve", "smallest breaking budget", key, images, predictions)
        patch_count = 0
        for index, task in enumerate(self.unaware):
            attacker, name = "unaware", f"unaware, {task.threat}"
            if isinstance(task, PatchResult):
                attacker, name = "patch", f"patch {(patch_count := patch_count + 1)}, {task.attack}"
            images = self._load_all(partial(self._load_unaware, index))
            yield AdversarialSet(attacker, name, task.threat, images, torch.tensor(task.corrected.predictions))
