"""``l0defense patch``."""

from dataclasses import replace
from typing import Any, Literal, Protocol, runtime_checkable

import torch
from torch import Tensor

from l0defense.attacks import train_patch
from l0defense.cli.data_loading import load_patch_training_images
from l0defense.cli.model_loading import load_model, replace_defence
from l0defense.data import Data
from l0defense.data.hashes import encode_hashes
from l0defense.data.labels import normalize_class_name
from l0defense.models.defended import DefendedModel
from l0defense.utils.devices import resolve_device
from l0defense.utils.errors import InputError
from l0defense.utils.files import check_output_writable, lock_output
from l0defense.utils.rng import seed_rng
from l0defense.utils.validation import validate_choice

INITIAL_ROUGHNESS = 10.0


@runtime_checkable
class PatchDetector(Protocol):
    """A defence layer that leaves an image unchanged if its score is below ``threshold``."""

    threshold: float

    def score(self, x: Tensor) -> Tensor:
        """One detection score for each image."""


def _find_class_index(target: int | str, classes: list[str], descriptions: list[str]) -> int:
    """Look a class up by its name, by one of the comma-separated terms of its description, or by its index."""
    if isinstance(target, int):
        return classes.index(str(target)) if str(target) in classes else target
    matches = [
        index for index, name in enumerate(classes) if normalize_class_name(name) == normalize_class_name(target)
    ] or [index for index, text in enumerate(descriptions) if target.casefold() in text.casefold().split(", ")]
    if len(matches) != 1:
        raise InputError(
            f"target={target!r} names {len(matches)} of the model's classes {matches or ''}; give its index"
        )
    return matches[0]


def patch(
    target: int | str,
    data: Data,
    model: str | None = None,
    classifier: str | None = None,
    weights: str | None = None,
    defence: dict[str, Any] | None = None,
    size: int = 80,
    shape: Literal["round", "square"] = "round",
    attacker: Literal["unaware", "adaptive"] = "unaware",
    roughness: float | None = None,
    steps: int = 500,
    batch_size: int = 4,
    samples: int = 1000,
    seed: int = 0,
    output: str = "runs/patch.png",
    device: str = "auto",
    overwrite: bool = False,
    progress: bool = True,
) -> None:
    """Train a universal patch that forces one class, and save it as a PNG for evaluate --patch.

    Args:
        target: The class to force, by name (toaster) or index.
        data: The source of the images. Its training split is used.
        model: A checkpoint, as a file or a shipped name.
        classifier: torchvision:NAME, timm:NAME, hf:NAME, or your factory as FILE.py:FUNCTION.
        weights: A state_dict for the classifier.
        defence: A defence in place of the model's own, as in '{name: PatchwiseIHT, size: 80}'.
        size: The patch's width in pixels.
        shape: The patch's shape.
        attacker: The adaptive attacker trains through the defence; the unaware one on the undefended classifier.
        roughness: The weight of a penalty that makes the patch sparse in the DCT. An adaptive attacker
            keeps it just high enough for PatchwiseIHT to miss the patch, starting from 10 by default. Otherwise
            the default is 0.
        steps: Adam steps.
        batch_size: Images per step.
        samples: The maximum number of training images. The PNG records them, and evaluate excludes them.
        seed: The random seed.
        output: The PNG to write.
        device: auto, cpu, cuda, or another torch device.
        overwrite: Replace an existing file.
        progress: Show a progress bar.
    """
    torch_device, adaptive = resolve_device(device), attacker == "adaptive"
    with lock_output(output):
        check_output_writable(output, overwrite)
        _, module, metadata = load_model(model, classifier, weights)
        images = load_patch_training_images(data, module, metadata, samples)
        validate_choice("the number of channels in a PNG", images.image_shape[0], (1, 3))
        target_index = _find_class_index(target, images.classes, metadata.get("descriptions") or [])
        module = module if defence is None else replace_defence(defence, module)
        defended = DefendedModel(module.to(torch_device).requires_grad_(False))
        if adaptive and not defended.defences:
            raise InputError("attacker='adaptive' needs a defence to train through; give --defence")
        detector = defended.find(PatchDetector) if adaptive else None
        if roughness is None:
            roughness = 0.0 if detector is None else INITIAL_ROUGHNESS

        @torch.no_grad()
        def detect_patches(x: Tensor) -> Tensor:
            return (detector(x) != x).flatten(1).any(1)  # type: ignore[misc]

        with seed_rng(torch_device, seed):
            trained = train_patch(
                defended.forward_surrogate if adaptive else defended.forward_undefended,
                images,
                target_index,
                size,
                shape=shape,
                steps=steps,
                batch_size=batch_size,
                roughness=roughness,
                is_detected=detect_patches if detector is not None and roughness else None,
                device=torch_device,
                progress=progress,
            )
        image_hashes = encode_hashes(images.compute_image_hashes())
        replace(trained, adaptive=adaptive, image_hashes=image_hashes).save(output, overwrite=overwrite)
    print(f"Wrote {output}")
