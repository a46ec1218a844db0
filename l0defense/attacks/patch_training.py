"""Training a universal, targeted patch (Brown, Mané, Roy, Abadi and Gilmer 2017)."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from l0defense.attacks.patch import Patch, create_patch_mask
from l0defense.attacks.search import Classifier, compute_gradient
from l0defense.threats import PatchThreat
from l0defense.transforms import Basis
from l0defense.utils.errors import InputError
from l0defense.utils.progress import create_progress_bar
from l0defense.utils.validation import validate_integer, validate_number

MIN_SCALE = 0.85  # The smallest scale that training samples.
TARGET_DETECTION_RATE, PENALTY_GAIN = 0.1, 0.3  # Set point and gain of the penalty's controller.


@torch.enable_grad()
def train_patch(
    model: Classifier,
    images: Any,
    target: int,
    size: int,
    *,
    shape: str = "round",
    steps: int = 500,
    batch_size: int = 4,
    learning_rate: float = 0.05,
    roughness: float = 0.0,
    is_detected: Callable[[Tensor], Tensor] | None = None,
    device: torch.device | str | None = None,
    progress: bool = False,
) -> Patch:
    """A patch that makes ``model`` predict ``target`` wherever it is pasted, at any small angle and scale.

    Args:
        model: Maps images in [0, 1] to logits, in eval mode. Include the defence to train through it.
        images: A tensor ``(N, C, H, W)``, or anything else that gives one for a tensor of rows.
        target: The class to force.
        size: The patch's width in pixels.
        shape: ``"round"`` or ``"square"``.
        steps: Adam steps.
        batch_size: Images per step.
        learning_rate: The peak step, in pixel values. It falls to 0 over the last half.
        roughness: The weight of a penalty on the L1 norm of the patch's DCT, counted by frequency.
        is_detected: Returns which patched images a detector flags. ``roughness`` is then adjusted at each step
            to the smallest value that evades the detector.
        device: Where the model is. By default, where the images are.
        progress: Show a progress bar.
    """
    mask, sample = create_patch_mask(size, shape), images[torch.arange(min(1, len(images)))].to(device)
    PatchThreat(size).check_images(sample)
    for name, count in (("the number of images", len(images)), ("steps", steps), ("batch_size", batch_size)):
        validate_integer(name, count, 1)
    weight, classes = validate_number("roughness", roughness, 0), model(sample).shape[1]
    if validate_integer("target", target, 0) >= classes:
        raise InputError(f"target={target} is out of range for a model with {classes} outputs; count from 0")
    if is_detected is not None and not weight:
        raise InputError("is_detected adjusts the penalty, and roughness is 0; choose an initial roughness > 0")

    basis, steps_along = Basis(), torch.arange(size, device=sample.device) / size
    frequency = steps_along[:, None].hypot(steps_along).clamp(min=4 / size)
    free = torch.zeros(sample.shape[1], size, size, device=sample.device, requires_grad=True)
    optimizer = torch.optim.Adam([free], validate_number("learning_rate", learning_rate, 0))

    def render_pixels() -> Tensor:
        # Adam's steps in pixels are white noise, which is what the penalty forbids. These fall with frequency.
        return basis.inverse(free / frequency).sigmoid() if roughness else free + 0.5

    with create_progress_bar(progress) as bar:
        for step in bar.track(range(steps), description="Training the patch"):
            optimizer.param_groups[0]["lr"] = learning_rate * min(1, 2 * (1 - step / steps))
            pixels, batch = render_pixels(), images[torch.randint(len(images), (batch_size,))].to(sample.device)
            pasted = Patch(pixels, mask).paste(batch, min_scale=MIN_SCALE)
            loss = functional.cross_entropy(model(pasted), torch.full((batch_size,), target, device=sample.device))
            if roughness:
                loss = loss + weight * (basis.forward(pixels).abs() * frequency).mean()
            if is_detected is not None:
                weight *= math.exp(
                    PENALTY_GAIN * (float(is_detected(pasted.detach()).float().mean()) - TARGET_DETECTION_RATE)
                )
            free.grad = compute_gradient(loss, free)
            optimizer.step()
            if not roughness:
                free.data.clamp_(-0.5, 0.5)
    return Patch((render_pixels().detach().cpu() * 255).round() / 255, mask, target)  # As a PNG will hold it.
