"""``l0defense export``."""

from pathlib import Path
from typing import Any

from l0defense.cli.model_loading import load_deployed_model
from l0defense.deployment import export_onnx
from l0defense.utils.files import check_output_writable


def export(
    output: str,
    model: str | None = None,
    classifier: str | None = None,
    weights: str | None = None,
    defence: dict[str, Any] | None = None,
    image_shape: list[int] | None = None,
    classes: list[str] | None = None,
    overwrite: bool = False,
) -> None:
    """Write a model as one ONNX file that takes uint8 (N, C, H, W) images, after checking it in onnxruntime.

    The outputs are logits and, if the model has a certificate, radius. The class names are in the file's metadata.

    Args:
        output: The ONNX file to write.
        model: A checkpoint, as a file or a shipped name.
        classifier: torchvision:NAME, timm:NAME, hf:NAME, or your factory as FILE.py:FUNCTION.
        weights: A state_dict for the classifier.
        defence: A defence in place of the model's own, as in '{name: PartitionVote, stride: 3}'.
        image_shape: The channels, height and width of the input, if the model does not record them.
        classes: The name of each output. Default: those that the model records.
        overwrite: Replace an existing file.
    """
    path = Path(output).expanduser()
    check_output_writable(path, overwrite)
    module = load_deployed_model(model, classifier, weights, defence)
    check = export_onnx(module, path, image_shape=image_shape, classes=classes, overwrite=overwrite)
    print(f"Wrote {output}: uint8 images to {' and '.join(check.output_names)}")
    print(
        f"onnxruntime matches PyTorch on {check.match_count} of {check.image_count} synthetic images; "
        f"the logits differ by at most {check.max_difference:.2g}"
    )
