"""The steps that ``evaluate`` and ``certify`` share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from l0defense.evaluation.diagnostics import diagnose_clean_accuracy
from l0defense.evaluation.inputs import EvaluationInputs
from l0defense.evaluation.predictor import Predictor
from l0defense.evaluation.results import EvaluationResult, Settings
from l0defense.evaluation.runner import BatchRunner, get_versions
from l0defense.models.defended import DefendedModel
from l0defense.threats import L0Threat, L2Threat, LinfThreat, PatchThreat, Threat
from l0defense.utils.errors import InputError
from l0defense.utils.modules import use_eval_mode
from l0defense.utils.rng import seed_rng
from l0defense.utils.validation import to_list

DEFAULT_PIXELS = 12
PROBE_COUNT = 32


def create_threats(
    pixels: Any, patch_sizes: Sequence[Any], unit: str = "pixel", l2: Any = None, linf: Any = None
) -> list[Threat]:
    """The threats that the arguments name, without duplicates, and in increasing order within each norm."""
    if pixels is None and l2 is None and linf is None and not patch_sizes:
        pixels = DEFAULT_PIXELS
    groups: list[set[Threat]] = [
        {L0Threat(budget, unit) for budget in to_list(pixels)},
        {L2Threat(budget) for budget in to_list(l2)},
        {LinfThreat(budget) for budget in to_list(linf)},
        {PatchThreat(size) for size in patch_sizes},
    ]
    if not any(groups):
        raise InputError("no budget is given; set pixels, l2, linf or patch to at least one number")
    return [threat for group in groups for threat in sorted(group, key=lambda threat: threat.budget)]


@contextmanager
def prepare_model(inputs: EvaluationInputs, threats: Sequence[Threat], seed: int) -> Iterator[Tensor]:
    """Enter eval mode with gradients enabled and a seeded RNG, and yield the images to probe the model on."""
    with torch.enable_grad(), use_eval_mode(inputs.model), seed_rng(inputs.device, seed):
        probe = inputs.load_images(slice(min(PROBE_COUNT, inputs.batch_size)))
        for threat in threats:
            threat.check_images(probe)
        yield probe


def create_result(
    runner: BatchRunner, defended: DefendedModel, predictor: Predictor, settings: dict[str, Any], **fields: Any
) -> EvaluationResult:
    """``fields`` are the measurements; the rest describes the run."""
    inputs, fields = runner.inputs, {"adaptive": [], "unaware": [], "patches": [], "examples": [], **fields}
    result = EvaluationResult(
        name=runner.name,
        settings=Settings(bounds=list(inputs.bounds), seed=runner.seed, batch_size=inputs.batch_size, **settings),
        versions=get_versions(),
        classes=inputs.classes,
        defence=defended.describe_defences(),
        device=str(inputs.device),
        randomised=predictor.randomised,
        files=inputs.files,
        labels=inputs.labels.tolist(),
        warnings=[],
        **fields,
    )
    result.warnings += diagnose_clean_accuracy(result, predictor.class_count)
    return result
