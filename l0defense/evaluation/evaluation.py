"""``evaluate``: upper bounds on the robust accuracy, from attacks."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from l0defense.attacks import Patch
from l0defense.evaluation.adversarials import AdversarialStore
from l0defense.evaluation.aggregation import (
    aggregate_adaptive,
    aggregate_curve,
    aggregate_unaware,
    count_diagnoses,
    score_predictions,
)
from l0defense.evaluation.certificates import summarize_radii
from l0defense.evaluation.common import DEFAULT_PIXELS, create_result, create_threats, prepare_model
from l0defense.evaluation.custom_attacks import CustomAttacks, build_custom_stages
from l0defense.evaluation.diagnostics import diagnose_attacks
from l0defense.evaluation.examples import create_examples
from l0defense.evaluation.inputs import EvaluationInputs
from l0defense.evaluation.model_under_attack import ModelUnderAttack
from l0defense.evaluation.plan import BatchResult, EvaluationPlan
from l0defense.evaluation.presets import CASCADES, PRESETS, create_pasted_stage
from l0defense.evaluation.report import Report
from l0defense.evaluation.results import AdaptiveResult, PatchResult
from l0defense.evaluation.runner import BatchRunner
from l0defense.evaluation.stages import Stage, build_stages
from l0defense.evaluation.targets import create_targets
from l0defense.evaluation.unaware import UnawareConfig, create_attack_task, create_patch_task
from l0defense.models.defended import DefendedModel, find_certifier
from l0defense.threats import L0Threat, PatchThreat, Threat
from l0defense.utils.errors import InputError
from l0defense.utils.files import PathLike
from l0defense.utils.validation import to_list, validate_choice, validate_integer


def _build_cascades(
    threats: Sequence[Threat],
    patches: Sequence[Patch],
    preset: str,
    model: ModelUnderAttack,
    custom: dict[str, list[Stage]],
    curve: bool,
) -> dict[Threat, list[Stage]]:
    """A patch threat's cascade also tries each given patch that fits its budget."""
    cascades = {}
    for threat in threats:
        pasted = [
            create_pasted_stage(p) for p in patches if isinstance(threat, PatchThreat) and p.size <= threat.budget
        ]
        specs, is_curve = [*CASCADES[threat.norm], *pasted], curve and isinstance(threat, L0Threat)
        cascades[threat] = build_stages(specs, preset, threat, model, is_curve) + custom[threat.norm]
    return cascades


def _create_curve_threat(threats: Sequence[Threat], max_pixels: int | None, images: Tensor) -> L0Threat:
    """The largest budget of the curve: ``max_pixels`` or every position, but not below any L0 budget."""
    if not (sparse := [threat for threat in threats if isinstance(threat, L0Threat)]):
        raise InputError("curve=True searches pixel budgets, and only other threats are given; also set pixels")
    position_count = int(sparse[-1].measure(torch.zeros_like(images[:1]), torch.ones_like(images[:1])))
    if max_pixels is None:
        return L0Threat(max(position_count, sparse[-1].budget), sparse[-1].unit)
    return L0Threat(validate_integer("max_pixels", max_pixels, sparse[-1].budget), sparse[-1].unit)


def _create_report(
    runner: BatchRunner, plan: EvaluationPlan, batches: Sequence[BatchResult], settings: dict[str, Any]
) -> Report:
    labels, model = runner.inputs.labels, plan.model
    adaptive: list[AdaptiveResult] = []
    for index, threat in enumerate(plan.cascades):
        previous = adaptive[-1] if adaptive else None
        results = [batch.adaptive[index] for batch in batches]
        adaptive.append(aggregate_adaptive(threat, results, previous, labels, plan.targets))
    unaware = [
        aggregate_unaware(task, [batch.unaware[index] for batch in batches], labels)
        for index, task in enumerate(plan.unaware_tasks)
    ]
    store, radii = (
        AdversarialStore(runner.inputs, batches, adaptive, unaware, plan.curve_threat),
        [batch.radii for batch in batches],
    )
    result = create_result(
        runner,
        model.defended,
        model.predictor,
        settings,
        clean=score_predictions([batch.clean for batch in batches], labels, diagnoses=count_diagnoses(batches)),
        adaptive=adaptive,
        unaware=[run for run in unaware if not isinstance(run, PatchResult)],
        patches=[run for run in unaware if isinstance(run, PatchResult)],
        examples=create_examples(store, model, plan.targets),
        targets=None if plan.targets is None else plan.targets.tolist(),
    )
    if plan.curve_threat is not None:
        result.curve = aggregate_curve(plan.curve_threat, [batch.curve for batch in batches if batch.curve])
    if plan.certifier is not None:
        result.certified = summarize_radii(plan.certifier.certified_norm, torch.cat(radii), list(plan.cascades))
    result.warnings += diagnose_attacks(result, model)
    return Report(result, store)


@torch.inference_mode(False)
def evaluate(
    model: nn.Module,
    images: Any,
    labels: Any = None,
    *,
    pixels: int | Sequence[int] | None = None,
    unit: str = "pixel",
    l2: float | Sequence[float] | None = None,
    linf: float | Sequence[float] | None = None,
    patch: int | PathLike | Patch | Sequence[int | PathLike | Patch] | None = None,
    preset: str = "standard",
    curve: bool = False,
    max_pixels: int | None = None,
    target: Any = None,
    attacks: CustomAttacks = (),
    attacker: str = "adaptive",
    unaware: UnawareConfig | None = None,
    audit: bool = False,
    bounds: Sequence[Any] = (0, 1),
    layout: str = "auto",
    defence: nn.Module | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    journal: PathLike | None = None,
    progress: bool = False,
    name: str = "model",
    classes: Sequence[str] | None = None,
) -> Report:
    """Attack any classifier, defended or not, and report the worst case for each image.

    The model's mode and the global RNG state are restored afterwards. In a process group, the batches are sharded
    and every process gets the whole report.

    Args:
        model: Maps a batch of images to logits. It is attacked on its own device.
        images: A tensor or NumPy array ``(N, C, H, W)`` within ``bounds``, a ``Dataset`` or a ``DataLoader``.
        labels: The true class of each image: integers, one-hot rows or class names. A data set has its own.
        pixels: One or more L0 budgets. It is 12 unless another threat is given.
        unit: ``"value"`` counts channel values instead of pixels.
        l2: One or more L2 budgets.
        linf: One or more L-infinity budgets.
        patch: One or more patch sizes, patches or their PNG files. Each patch is pasted once on every image, and
            its size is a budget for the adaptive attacker.
        preset: ``"quick"``, ``"standard"`` or ``"thorough"``.
        curve: Search for each image's smallest breaking L0 budget, as ``report.curve``. The results at ``pixels``
            are then read from that curve.
        max_pixels: The largest budget that the curve searches. By default it is the whole image.
        target: Count an image as broken only if it is moved to this class: an index or a name, one of those for
            each image, or ``"random"`` for a random wrong class.
        attacks: Your own attacks, which run after the preset's: foolbox attacks, or functions
            ``attack(model, images, labels, budget)`` that return images. A mapping names them.
        attacker: ``"adaptive"`` knows the defence, ``"unaware"`` is the papers' protocol, or ``"both"``.
        unaware: Settings of the papers' protocol.
        audit: Also attack the images that the model certifies. Breaking one raises ``CertificateViolationError``.
        bounds: The lowest and highest valid value, as numbers or for each channel. With per-channel bounds, ``l2``
            and ``linf`` are measured with each channel mapped to [0, 1].
        layout: ``"channels-first"``, ``"channels-last"`` or ``"no-channels"``. By default it follows the shape.
        defence: The submodule to treat as the defence, if it is not one of this library's layers.
        seed: Fixes every attack, for a given ``batch_size``.
        batch_size: Images attacked together. By default it follows the image size.
        journal: A directory for finished work, from which an interrupted call resumes.
        progress: Show a progress bar.
        name: The model's name in the report.
        classes: Class names, in the order of the model's outputs.
    """
    if pixels is None and max_pixels is not None:
        pixels = min(DEFAULT_PIXELS, validate_integer("max_pixels", max_pixels, 0))
    given = [Patch.load(item) if isinstance(item, str | os.PathLike) else item for item in to_list(patch)]
    patches = [item for item in given if isinstance(item, Patch)]
    threats = create_threats(pixels, [item.size if isinstance(item, Patch) else item for item in given], unit, l2, linf)
    settings: dict[str, Any] = {
        "preset": validate_choice("preset", preset, PRESETS),
        "attacker": validate_choice("attacker", attacker, ("adaptive", "unaware", "both")),
    }
    if attacker == "unaware" and (curve or target is not None or attacks):
        raise InputError(
            "curve, target and attacks apply to the adaptive attacker; choose attacker 'adaptive' or 'both'"
        )
    if max_pixels is not None and not curve:
        raise InputError(f"max_pixels={max_pixels} limits the curve; also set curve=True, or use pixels for a budget")
    tasks = [create_patch_task(PatchThreat(item.size), item) for item in patches]
    if attacker != "adaptive":
        settings["unaware"] = asdict(unaware := unaware or UnawareConfig())
        requested = [threat for threat in threats if not isinstance(threat, PatchThreat) or threat.budget in given]
        tasks = [create_attack_task(threat, unaware) for threat in requested] + tasks
    inputs = EvaluationInputs(model, images, labels, classes, bounds, batch_size, layout)
    defended = DefendedModel(inputs.model, [] if defence is None else [defence])
    runner = BatchRunner(inputs, name, seed, journal, progress)

    with prepare_model(inputs, threats, seed) as probe:
        attacked = ModelUnderAttack(defended, probe, inputs.bounds)
        inputs.check_labels(class_count := attacked.predictor.class_count)
        for item in patches:
            item.check(probe)
            if item.target is not None and item.target >= class_count:
                raise InputError(f"{item.name} forces class {item.target}, and the model has only {class_count}")
        curve_threat = _create_curve_threat(threats, max_pixels, probe) if curve else None
        targets = None if target is None else create_targets(target, inputs, class_count, seed)
        custom = build_custom_stages(attacks, threats, attacked, targets is not None)
        cascades = _build_cascades(threats if attacker != "unaware" else [], patches, preset, attacked, custom, curve)
        certifier = find_certifier(inputs.model) if cascades and not attacked.predictor.randomised else None
        plan = EvaluationPlan(attacked, cascades, tasks, certifier, audit, targets, curve_threat)
        patch_tensors = [tensor for item in patches for tensor in (item.pixels, item.mask)]
        batches = runner.run(plan.process_batch, plan.work_per_batch, attacked.defended.defences, *patch_tensors)
        return _create_report(runner, plan, batches, settings)
