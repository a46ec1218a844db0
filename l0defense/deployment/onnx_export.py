"""Export to one ONNX file that takes uint8 images, checked against PyTorch in onnxruntime."""

import copy
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from torch.nn import functional

from l0defense import __version__
from l0defense.deployment.interface import ModelInterface
from l0defense.models.adapters import count_classes
from l0defense.models.defended import find_certifier
from l0defense.utils.errors import InputError, MissingExtraError, format_error
from l0defense.utils.files import PathLike, check_overwrite, write_atomically
from l0defense.utils.logits import compute_logits
from l0defense.utils.modules import use_eval_mode
from l0defense.utils.range_guard import remove_input_guards
from l0defense.utils.rng import seed_rng

INPUT_NAME, OUTPUT_NAMES = "images", ("logits", "radius")
MAX_WEIGHT_BYTES = 2_000_000_000  # A protobuf message holds at most 2 GiB.
CHECK_IMAGE_COUNT = 16
# Rounding can flip a near tie in a top-k selection or a vote, which changes that image's outputs by much more.
MAX_MISMATCH_COUNT = 2
RELATIVE_TOLERANCE = 1e-3  # Of the largest absolute logit of the image.


@runtime_checkable
class SinglePassCertifiable(Protocol):
    """A certifiable model whose ``forward`` and ``certify`` share most of their work."""

    def forward_with_radii(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The scores and the radii."""


class ExportCheck(NamedTuple):
    """The comparison of the exported graph, in onnxruntime, with the model in PyTorch."""

    output_names: list[str]
    image_count: int
    match_count: int
    """Images with the same class and radius, and with logits within the tolerance."""
    max_difference: float
    """Between the logits, over all images."""


class _ServedModel(nn.Module):
    """Maps uint8 images to the logits and, if the model has a certificate, the radii."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        pixels, certifier = images.float() / 255, find_certifier(self.model)
        if certifier is None:
            return (compute_logits(self.model, pixels),)
        if isinstance(certifier, SinglePassCertifiable):
            logits, radii = certifier.forward_with_radii(pixels)
        else:
            logits, radii = compute_logits(self.model, pixels), certifier.certify(pixels).radii
        return logits, radii.masked_fill(logits.isnan().any(1), -1)


def _import_onnxruntime() -> Any:
    try:
        import onnxruntime
        import onnxscript  # noqa: F401 - torch.onnx imports it only after the model is traced.
    except ImportError as error:
        raise MissingExtraError("export needs the onnx extra: pip install '.[onnx]'") from error
    return onnxruntime


def _create_check_images(image_shape: Sequence[int]) -> Tensor:
    """Random images, from smooth to noisy, with some saturated regions."""
    generator, images = torch.Generator().manual_seed(0), []
    for index in range(CHECK_IMAGE_COUNT):
        side = 2 + index
        coarse = torch.rand(1, image_shape[0], side, side, generator=generator) * 1.4 - 0.2
        smooth = functional.interpolate(coarse, image_shape[1:], mode="bilinear")
        images.append(smooth + 0.03 * torch.randn(smooth.shape, generator=generator))
    return torch.cat(images).clamp(0, 1).mul(255).round().byte()


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """The exporter logs its internals, and the self-check replaces its warnings."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)


def _convert_to_onnx(served: _ServedModel, images: Tensor, output_names: Sequence[str]) -> Any:
    """The ``ModelProto``. The batch dimension is dynamic, and nodes hold no stack traces with local paths."""
    try:
        with _silence_exporter():
            program = torch.export.export(served, (images,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
            options = {"input_names": [INPUT_NAME], "output_names": output_names, "dynamic_shapes": ({0: "batch"},)}
            proto = torch.onnx.export(program, (images,), verbose=False, **options).model_proto  # type: ignore
    except InputError:
        raise
    except Exception as error:  # The exporter raises many types, and the innermost cause names the operation.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise InputError(
            "the model cannot be exported; its forward pass must use only operators that ONNX has, no NumPy, and no "
            f"Python branch on tensor values or on the batch size ({format_error(cause)})"
        ) from error
    for node in proto.graph.node:
        node.ClearField("metadata_props")
    return proto


def _compare_outputs(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> tuple[Tensor, float]:
    """Whether each image matches, and the largest difference between the logits."""
    difference = (expected[0] - actual[0]).abs().masked_fill(expected[0] == actual[0], 0).amax(1)
    scale = expected[0].nan_to_num(0, 0, 0).abs().amax(1)
    matches = (difference <= RELATIVE_TOLERANCE * scale) & (expected[0].argmax(1) == actual[0].argmax(1))
    for expected_radii, actual_radii in zip(expected[1:], actual[1:], strict=True):
        matches &= expected_radii == actual_radii
    return matches, difference.max().item()


def _check_graph(content: bytes, images: Tensor, expected: Sequence[Tensor]) -> ExportCheck:
    """Run batches of two sizes that differ from the traced one."""
    onnxruntime = _import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        batches = [session.run(None, {INPUT_NAME: batch.numpy()}) for batch in (images[:1], images[1:])]
    except Exception as error:  # onnxruntime's exceptions have no common base class.
        raise InputError(f"onnxruntime cannot run the exported graph: {format_error(error)}") from error
    actual = [torch.cat(list(map(torch.from_numpy, parts))) for parts in zip(*batches, strict=True)]
    matches, max_difference = _compare_outputs(expected, actual)
    if (mismatch_count := int((~matches).sum())) > MAX_MISMATCH_COUNT:
        raise InputError(
            f"onnxruntime and PyTorch disagree on {mismatch_count} of {len(images)} images, by up to "
            f"{max_difference:.3g} in the logits, so nothing was written; an image's outputs must be finite, and "
            "independent of the other images in its batch and of Python state"
        )
    return ExportCheck(list(OUTPUT_NAMES[: len(actual)]), len(images), int(matches.sum()), max_difference)


def _create_metadata(model: nn.Module, interface: ModelInterface, class_count: int) -> dict[str, str]:
    certifier = find_certifier(model)
    values = {
        "classes": interface.classes or [str(index) for index in range(class_count)],
        "descriptions": interface.descriptions,
        "preprocessing": asdict(interface.preprocessing),
        "certified_norm": None if certifier is None else certifier.certified_norm,
        "l0defense_version": __version__,
    }
    return {key: json.dumps(value) for key, value in values.items() if value is not None}


def export_onnx(
    model: nn.Module,
    path: PathLike,
    *,
    image_shape: Sequence[int] | None = None,
    classes: Sequence[str] | None = None,
    overwrite: bool = False,
) -> ExportCheck:
    """Write ``model`` as one ONNX file, if onnxruntime reproduces its outputs. ``model`` is unchanged.

    The graph maps ``images``, uint8 ``(N, C, H, W)``, to ``logits`` and, if the model has a certificate, ``radius``.

    Args:
        model: Maps images in [0, 1] to logits. It is exported in eval mode and float32.
        path: The file to write.
        image_shape: The ``(C, H, W)`` of its input, for a model without metadata.
        classes: The name of each output. Default: those in the model's metadata.
        overwrite: Replace an existing file.
    """
    check_overwrite(path, overwrite)
    _import_onnxruntime()
    interface = ModelInterface.from_model(model, image_shape, classes)
    if interface.image_shape is None:
        raise InputError("the model does not record its input size; pass image_shape as (C, H, W)")
    served = _ServedModel(copy.deepcopy(model)).cpu().float().requires_grad_(False)
    if (byte_count := sum(parameter.nbytes for parameter in served.parameters())) > MAX_WEIGHT_BYTES:
        raise InputError(f"the weights take {byte_count:,} bytes, and one ONNX file holds {MAX_WEIGHT_BYTES:,}")
    remove_input_guards(served)  # uint8 has no out-of-range values.
    images = _create_check_images(interface.image_shape)
    with use_eval_mode(served), seed_rng(images.device, "export"), torch.no_grad():
        interface.check_class_count(class_count := count_classes(served.model, images[:1] / 255))
        proto = _convert_to_onnx(served, images[:2], OUTPUT_NAMES[: 1 + (find_certifier(model) is not None)])
        if not torch.equal(*(compute_logits(served.model, images[:2] / 255).nan_to_num() for _ in range(2))):
            raise InputError("the model is randomised in eval mode, so no export can be checked; make it deterministic")
        expected = served(images)
    for key, value in _create_metadata(model, interface, class_count).items():
        proto.metadata_props.add(key=key, value=value)
    content = proto.SerializeToString()
    check = _check_graph(content, images, expected)
    write_atomically(path, content)
    return check
