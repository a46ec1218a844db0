"""The papers' protocol: attack the bare classifier, then apply the defence to the result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import foolbox
import torch
from torch import Tensor, nn

from l0defense.attacks import Patch
from l0defense.attacks.registry import create_attack
from l0defense.evaluation.bisection import find_smallest_perturbations
from l0defense.evaluation.model_under_attack import UNDEFENDED, ModelUnderAttack, QueryCounter
from l0defense.evaluation.predictor import Predictions
from l0defense.evaluation.runner import Batch
from l0defense.evaluation.stages import run_attack
from l0defense.protocols import Budgeted
from l0defense.threats import L0Threat, LpThreat, Threat, expand_per_image, promote_to_float32
from l0defense.utils.validation import validate_choice

CONDITIONS = ("clean", "attacked", "corrected")


@dataclass(frozen=True)
class UnawareAttack:
    """One attack of the protocol.

    Args:
        attack: A name in the attack registry.
        options: Its constructor arguments.
        targeted: Draw a random wrong target class for each image.
        minimal: Minimise the perturbation, instead of stopping within the budget.
        scalable: ``smallest`` can bisect over its budget.
    """

    attack: str
    options: dict[str, Any] = field(default_factory=dict)
    targeted: bool = False
    minimal: bool = False
    scalable: bool = False


_L0_ATTACKS = {
    "jsma": UnawareAttack("jsma", targeted=True),
    "cw-l0": UnawareAttack("cw-l0", targeted=True, minimal=True),
}
# For each norm, by the name that ``unaware.attack`` takes. The first is the default.
UNAWARE_ATTACKS = {
    "pixel": _L0_ATTACKS,
    "value": _L0_ATTACKS,
    "l2": {"cw-l2": UnawareAttack("cw-l2")},
    "linf": {
        "pgd": UnawareAttack("fixed-step-pgd", scalable=True),
        "fgsm": UnawareAttack("fgsm", scalable=True),
        "bim": UnawareAttack("bim", scalable=True),
    },
    "patch": {"patch-pgd": UnawareAttack("patch-pgd", {"step_size": 0.1})},
}


@dataclass
class UnawareConfig:
    """The attacker who does not know that there is a defence.

    Args:
        attack: jsma or cw-l0 (both with random targets) for pixels, cw-l2 for L2, pgd, fgsm or bim for
            L-infinity, and patch-pgd for a patch size. Default: the first of these for each threat.
        known_budget: Set the defence's t to the attack's size, as Bafna et al. do: the budget under JSMA, and
            each image's own count under CW-L0.
        smallest: For L-infinity, bisect for the smallest successful perturbation of each image within the budget.
    """

    attack: str | None = None
    known_budget: bool = False
    smallest: bool = False


@dataclass(frozen=True)
class UnawareTask:
    """One attack, or one pasted ``patch``, at one budget."""

    name: str
    threat: Threat
    spec: UnawareAttack
    config: UnawareConfig
    patch: Patch | None = None


def create_attack_task(threat: Threat, config: UnawareConfig) -> UnawareTask:
    choices = UNAWARE_ATTACKS[threat.norm]
    name = validate_choice(
        f"for the {threat.norm} threat, unaware.attack", config.attack or next(iter(choices)), choices
    )
    return UnawareTask(name, threat, choices[name], config)


def create_patch_task(threat: Threat, patch: Patch) -> UnawareTask:
    return UnawareTask(patch.name, threat, UnawareAttack("pasted-patch", {"patch": patch}), UnawareConfig(), patch)


class UnawareState(NamedTuple):
    clean: Predictions
    attacked: Predictions
    corrected: Predictions
    sizes: Tensor
    query_count: int


def _perturb_images(task: UnawareTask, counter: QueryCounter, images: Tensor, labels: Tensor) -> Tensor:
    spec, threat, model = task.spec, task.threat, counter.model
    attack = create_attack(spec.attack, threat, **spec.options)
    if spec.targeted:
        class_count = model.predictor.class_count
        targets = (labels + torch.randint_like(labels, 1, class_count)) % class_count
        criterion = foolbox.TargetedMisclassification(targets)
        return run_attack(attack, counter, images, criterion, 0 if spec.minimal else threat.budget)
    if not (spec.scalable and isinstance(threat, LpThreat)):
        return run_attack(attack, counter, images, labels, threat.budget)
    if task.config.smallest:
        return find_smallest_perturbations(attack, counter, images, labels, threat.budget, model.bounds)
    result = run_attack(attack, counter, promote_to_float32(images), labels, threat.budget)
    return threat.project(images, result, model.bounds)


@contextmanager
def _override_budgets(defences: Sequence[nn.Module], counts: Tensor) -> Iterator[None]:
    previous = [(layer, layer.t) for layer in defences if isinstance(layer, Budgeted)]
    try:
        for layer, _ in previous:
            layer.t = counts
        yield
    finally:
        for layer, t in previous:
            layer.t = t


def run_unaware_task(
    task: UnawareTask, model: ModelUnderAttack, batch: Batch, bare: Predictions
) -> tuple[UnawareState, Tensor]:
    """The state and the attacked images. ``bare`` holds the bare classifier's predictions on the clean images."""
    images, labels, threat = batch.images, batch.labels, task.threat
    entry = batch.get_cache_entry(task, *((task.patch.pixels, task.patch.mask) if task.patch else ()))
    with batch.seed_rng("unaware"):
        if (cached := entry.read()) is None:
            counter = QueryCounter(model, UNDEFENDED, images.dtype)
            cached = {"perturbed": _perturb_images(task, counter, images, labels)}, sum(counter.call_sizes)
            entry.write(*cached)
    perturbed, query_count = cached[0]["perturbed"], cached[1]
    perturbed = torch.where(
        expand_per_image(threat.contains(images, perturbed, model.bounds), images), perturbed, images
    )
    sizes = threat.measure(images, perturbed)
    informed = model.defended.defences if task.config.known_budget and isinstance(threat, L0Threat) else []
    counts = sizes if task.spec.minimal else torch.full_like(labels, int(min(threat.budget, images[0].numel())))
    with batch.seed_rng("unaware predictions"):
        attacked = model.predictor.predict(perturbed, labels, model.defended.forward_undefended)
        with _override_budgets(informed, counts.clamp(max=images.shape[2:].numel() - 1)):
            corrected = model.predictor.predict(perturbed, labels)
    return UnawareState(bare.to_cpu(), attacked.to_cpu(), corrected.to_cpu(), sizes.cpu(), query_count), perturbed
