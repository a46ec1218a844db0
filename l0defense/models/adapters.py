"""A caller's model as a function from channels-first images to a tensor of ``(N, classes)`` logits."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from l0defense.models.defended import DefendedModel, find_certifier
from l0defense.protocols import Certifiable, Certificate
from l0defense.utils.errors import InputError, format_error
from l0defense.utils.logits import compute_logits
from l0defense.utils.modules import use_eval_mode
from l0defense.utils.rng import seed_rng
from l0defense.utils.validation import format_shape


class AdaptedModel(nn.Module):
    """``model`` behind ``convert_images``, with its output converted by :func:`compute_logits`."""

    def __init__(self, model: nn.Module, convert_images: nn.Module) -> None:
        super().__init__()
        self.convert_images, self.model = convert_images, model

    def forward(self, images: Tensor) -> Tensor:
        return compute_logits(self.model, self.convert_images(images))


class AdaptedCertifier(AdaptedModel):
    """Keeps the certificate of ``model``, which holds because ``convert_images`` maps each pixel separately."""

    def __init__(self, model: nn.Module, convert_images: nn.Module, certifier: Certifiable) -> None:
        super().__init__(model, convert_images)
        self.certified_norm, self._certify = certifier.certified_norm, certifier.certify

    def certify(self, images: Tensor) -> Certificate:
        return self._certify(self.convert_images(images))


@contextmanager
def report_rejected_images(images: Tensor) -> Iterator[None]:
    """Convert the error of a model that is called on ``images`` of another shape or dtype to an ``InputError``."""
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"the model does not take images of {format_shape(images.shape[1:])}: {format_error(error)}"
        ) from error


def probe_model(model: nn.Module, images: Tensor) -> Any:
    """The output of ``model`` in eval mode. The mode, the RNG state and ``images`` are unchanged."""
    with use_eval_mode(model), seed_rng(images.device, "probe"), torch.no_grad(), report_rejected_images(images):
        return model(images.clone())


def _probe_logits(model: nn.Module, images: Tensor) -> tuple[Any, Tensor]:
    """The output of ``model``, and its logits. Raises if it has none."""
    output = probe_model(model, images)
    logits = compute_logits(lambda _: output, images)
    if logits.shape[1] == 2:  # compute_logits recognises a sigmoid only with autograd, which voting wrappers disable.
        with use_eval_mode(model), seed_rng(images.device, "probe"), torch.enable_grad(), suppress(RuntimeError):
            DefendedModel(model).forward_undefended(images.clone().requires_grad_().clone())
    return output, logits


def adapt_model(model: nn.Module, images: Tensor, convert_images: nn.Module | None = None) -> nn.Module:
    """``model`` itself if it takes ``images`` and returns a tensor of logits, and otherwise an adapter around it.

    Args:
        model: A classifier.
        images: A small batch on which it is probed.
        convert_images: Converts ``images`` to the model's layout and range, pixel by pixel.
    """
    output, logits = _probe_logits(model, images if convert_images is None else convert_images(images))
    if logits is output and convert_images is None:
        return model
    certifier = find_certifier(model)
    create_adapter = AdaptedModel if certifier is None else partial(AdaptedCertifier, certifier=certifier)
    return create_adapter(model, nn.Identity() if convert_images is None else convert_images)


def count_classes(model: nn.Module, images: Tensor) -> int:
    """The number of classes of ``model``, from its output for ``images``."""
    return _probe_logits(model, images)[1].shape[1]
