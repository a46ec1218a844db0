"""Warnings that an evaluation's figures may be wrong."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch

from l0defense.evaluation.model_under_attack import MAX_ZERO_GRADIENT_FRACTION, ModelUnderAttack
from l0defense.evaluation.results import BLACK_BOX, AdaptiveResult, EvaluationResult, StageResult, ThreatKey

MIN_IMAGES = 10  # For a statement on the clean accuracy.


def diagnose_clean_accuracy(result: EvaluationResult, class_count: int) -> Iterator[str]:
    """Names the likely cause if the clean accuracy is at chance level, or the classes appear permuted."""
    labels, predictions, accuracy = result.labels, result.clean.predictions, result.clean.accuracy
    count, chance = len(labels), 1 / class_count
    if count < MIN_IMAGES:
        return
    matches: dict[int, int] = {}  # A greedy one-to-one matching of labels to predictions.
    pairs = Counter(zip(labels, predictions, strict=True))
    for (label, prediction), pair_count in pairs.most_common():
        if pair_count > 1 and label not in matches and prediction not in (-1, *matches.values()):
            matches[label] = prediction
    matched_accuracy = sum(pairs[pair] for pair in matches.items()) / count
    mode, mode_count = Counter(predictions).most_common(1)[0]
    if len(matches) > 1 and matched_accuracy > max(0.7, accuracy + 0.3):
        label, prediction = next(pair for pair in matches.items() if pair[0] != pair[1])
        yield (
            f"Clean accuracy is {accuracy:.1%}, and would be {matched_accuracy:.1%} with the classes in another order: "
            f"label {label} is predicted as {prediction}. The data and the model probably order them differently."
        )
    elif accuracy <= chance + 2 * math.sqrt(chance * (1 - chance) / count) and accuracy < 0.6:
        cause = "The model is untrained, or expects other classes, normalisation, polarity or channel order."
        if mode_count >= 0.9 * count:
            cause = (
                "The model outputs NaN; check its precision and input range."
                if mode < 0
                else f"Nearly every prediction is class {mode}, so the model is untrained or expects another range."
            )
        yield f"Clean accuracy is {accuracy:.1%}, which is chance level for {class_count} classes. {cause}"


def _diagnose_model(model: ModelUnderAttack) -> Iterator[str]:
    if model.predictor.returns_probabilities:
        yield "The model returns softmax probabilities. Attacks used their log, which can saturate; return logits."
    if any(isinstance(part, torch.fx.GraphModule) for part in model.defended.module.modules()):
        yield (
            "The model is an exported graph, which hides its defence layers from the attacks that are built for them. "
            "Evaluate the original module for a tighter figure."
        )
    if model.defended.wraps_classifier:
        return
    remedy = "Only black-box attacks were run."
    if model.gradient_modes:
        remedy = "This is a sign of gradient masking."
    if model.gradient_entry is not None:
        remedy = "Attacks used the gradient behind its preprocessing."
    if model.zero_gradient_fraction is None:
        yield f"The model has no gradient for its input. {remedy}"
    elif model.zero_gradient_fraction > MAX_ZERO_GRADIENT_FRACTION:
        yield f"The gradient is zero on {model.zero_gradient_fraction:.0%} of the probed images. {remedy}"


def _diagnose_failures(stages: Sequence[StageResult], where: str) -> Iterator[str]:
    for stage in stages:
        for error in stage.errors:
            yield f"{stage.name} crashed {where} ({error}). Its images do not count as robust."
        if stage.rejected and not (stage.max_queries or stage.errors):  # Only a custom stage has no query limit.
            yield (
                f"{stage.name} exceeded the budget or the bounds on {stage.rejected} of {stage.attacked} images "
                f"{where}. Those results were discarded."
            )


def _diagnose_cascade(run: AdaptiveResult) -> Iterator[str]:
    count = len(run.outcomes)
    yield from _diagnose_failures(run.stages, f"at {run.threat}")
    first_black_box = next(index for index, stage in enumerate(run.stages) if stage.gradient_mode == BLACK_BOX)
    black_box_broken = sum(stage.broken for stage in run.stages if stage.gradient_mode == BLACK_BOX)
    if first_black_box and black_box_broken >= max(3, 0.1 * count):
        yield (
            f"Black-box search broke {black_box_broken} of {count} images that gradient attacks had missed at "
            f"{run.threat}. Do not rely on gradient attacks alone for this model."
        )
    for stage in run.stages[max(0, first_black_box - 1) :]:
        if stage.late >= max(2, 0.015 * count):
            yield (
                f"{stage.name} was still improving when it stopped at {run.threat}: it broke {stage.late} images "
                "in its last fifth. A longer preset may give a lower figure."
            )


def _diagnose_monotonicity(points: Sequence[tuple[ThreatKey, float]], count: int, subject: str) -> Iterator[str]:
    for (small, low), (large, high) in pairwise(points):
        if small.norm == large.norm and high - low > max(0.01, 1.5 / count):
            yield (
                f"{subject} rose with the budget, from {low:.1%} at {small} to {high:.1%} at {large}, "
                "so the attacks are unreliable on this model."
            )


def diagnose_attacks(result: EvaluationResult, model: ModelUnderAttack) -> Iterator[str]:
    yield from _diagnose_model(model)
    for run in result.adaptive:
        if run.stages:  # A result that was read from the curve has none.
            yield from _diagnose_cascade(run)
    if result.curve is not None:
        yield from _diagnose_failures(result.curve.stages, "in the search for the curve")
    count = len(result.labels)
    yield from _diagnose_monotonicity([(r.threat, r.accuracy_of_this_run) for r in result.adaptive], count, "Accuracy")
    unaware = [(run.threat, run.attacked.accuracy) for run in result.unaware]
    yield from _diagnose_monotonicity(unaware, count, "The bare classifier's accuracy")
    if not result.adaptive:
        yield (
            "Only an attacker unaware of the defence was run. An adaptive attacker is much stronger."
            if result.unaware
            else "Only fixed patches were pasted. A patch optimised for each image is much stronger."
        )
