"""``l0defense predict``."""

import sys
from dataclasses import asdict
from json import dumps
from typing import Any

from l0defense.cli.model_loading import load_deployed_model
from l0defense.deployment import Prediction, predict_files
from l0defense.threats import create_threat
from l0defense.utils.devices import resolve_device
from l0defense.utils.validation import format_shape


def _format_prediction(prediction: Prediction) -> str:
    line = f"{prediction.file}: {prediction.class_name}"
    line += f" ({prediction.description})" if prediction.description else ""
    if prediction.certified_norm is None:
        return line
    if not prediction.radius:
        return f"{line}, certified radius 0"
    line += f", certified radius: {create_threat(prediction.certified_norm, prediction.radius)}"
    return line + (f" after resizing to {format_shape(prediction.resized_to)}" if prediction.resized_to else "")


def predict(
    inputs: str | list[str],
    model: str | None = None,
    classifier: str | None = None,
    weights: str | None = None,
    defence: dict[str, Any] | None = None,
    image_shape: list[int] | None = None,
    classes: list[str] | None = None,
    json: bool = False,
    batch_size: int = 16,
    device: str = "auto",
) -> int:
    """Print the class of each image file and, if the model has a certificate, its certified radius.

    A file that cannot be read is named on standard error, and the exit code is then 1.

    Args:
        inputs: Image files, or directories of them.
        model: A checkpoint, as a file or a shipped name.
        classifier: torchvision:NAME, timm:NAME, hf:NAME, or your factory as FILE.py:FUNCTION.
        weights: A state_dict for the classifier.
        defence: A defence in place of the model's own, as in '{name: PartitionVote, stride: 3}'.
        image_shape: The channels, height and width to convert images to, if the model does not record them.
        classes: The name of each output. Default: those that the model records.
        json: Print one JSON array, with an object for each file.
        batch_size: Images per forward pass.
        device: auto, cpu, cuda, or another torch device.
    """
    torch_device, predictions = resolve_device(device), []
    module = load_deployed_model(model, classifier, weights, defence).to(torch_device)
    for prediction in predict_files(module, inputs, image_shape=image_shape, classes=classes, batch_size=batch_size):
        predictions.append(prediction)
        if prediction.error is not None:
            print(f"Skipped {prediction.file}: {prediction.error}", file=sys.stderr)
        elif not json:
            encoding = sys.stdout.encoding or "utf-8"
            print(_format_prediction(prediction).encode(encoding, "backslashreplace").decode(encoding))
    if json:
        print(dumps([asdict(prediction) for prediction in predictions], indent=2))
    return int(any(prediction.error is not None for prediction in predictions))
