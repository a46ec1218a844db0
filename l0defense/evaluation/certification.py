"""``certify``: proved lower bounds on the robust accuracy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from l0defense.evaluation.certificates import certify_batch, summarize_radii
from l0defense.evaluation.common import create_result, create_threats, prepare_model
from l0defense.evaluation.inputs import EvaluationInputs
from l0defense.evaluation.predictor import Predictor
from l0defense.evaluation.report import Report
from l0defense.evaluation.results import PredictionScore
from l0defense.evaluation.runner import Batch, BatchRunner
from l0defense.models.defended import DefendedModel, find_certifier
from l0defense.protocols import Certifiable
from l0defense.threats import create_threat
from l0defense.utils.errors import InputError
from l0defense.utils.files import PathLike
from l0defense.utils.validation import to_list


def require_certifier(model: nn.Module) -> Certifiable:
    if (certifier := find_certifier(model)) is not None:
        return certifier
    if (part := DefendedModel(model).find(Certifiable)) is not None:
        raise InputError(
            f"the model has layers outside its {type(part).__name__}, which void the certificate; move them into "
            "the classifier, or certify that module alone"
        )
    raise InputError(
        "the model has no certificate; wrap its classifier in PartitionVote or DoubleMasking, train one with --config "
        "photos-certified or mnist-certified, or use evaluate for an upper bound from attacks"
    )


def certify(
    model: nn.Module,
    images: Any,
    labels: Any = None,
    *,
    pixels: int | Sequence[int] | None = None,
    patch: int | Sequence[int] | None = None,
    bounds: Sequence[Any] = (0, 1),
    layout: str = "auto",
    batch_size: int | None = None,
    journal: PathLike | None = None,
    progress: bool = False,
    name: str = "model",
    classes: Sequence[str] | None = None,
) -> Report:
    """Compute a certified radius for each image, and the certified accuracy at each budget.

    The arguments are those of :func:`evaluate`. ``model`` must have a ``certify`` method, as ``PartitionVote`` and
    the ``*-certified`` models do. A pixel certificate covers a patch of side ``s`` from a radius of ``s * s``.
    The default budget is 12 pixels or, for a patch certificate, the largest certified side.
    """
    certifier, has_budget = require_certifier(model), pixels is not None or patch is not None
    threats = create_threats(pixels, to_list(patch)) if has_budget or certifier.certified_norm == "pixel" else []
    for threat in threats:
        if threat.get_required_radius(certifier.certified_norm) is None:
            raise InputError(
                f"the model's {certifier.certified_norm} certificate does not cover {threat}; use evaluate"
            )
    inputs = EvaluationInputs(model, images, labels, classes, bounds, batch_size, layout)
    certifier = require_certifier(inputs.model)
    runner = BatchRunner(inputs, name, 0, journal, progress)

    def process_batch(batch: Batch) -> list[Tensor]:
        return [x.cpu() for x in certify_batch(certifier, batch)]

    with prepare_model(inputs, threats, runner.seed) as probe:
        predictor = Predictor(inputs.model, probe[:2])
        inputs.check_labels(predictor.class_count)
        if predictor.randomised:
            raise InputError("the model is randomised in eval mode, which voids its certificate; make it deterministic")
        predictions, radii = (torch.cat(column) for column in zip(*runner.run(process_batch, 1), strict=True))
    clean = PredictionScore.from_flags(
        (predictions == inputs.labels).tolist(), loss=None, predictions=predictions.tolist()
    )
    threats = threats or [create_threat(certifier.certified_norm, max(1, int(radii.max())))]
    certified = summarize_radii(certifier.certified_norm, radii, threats)
    return Report(create_result(runner, DefendedModel(model), predictor, {}, clean=clean, certified=certified))
