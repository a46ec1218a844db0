"""The target classes of a targeted evaluation."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from l0defense.data import encode_labels
from l0defense.evaluation.inputs import EvaluationInputs
from l0defense.utils.errors import InputError
from l0defense.utils.rng import seed_rng

RANDOM_TARGET = "random"


def create_targets(target: Any, inputs: EvaluationInputs, class_count: int, seed: int) -> Tensor:
    """One class for each image, from one class or its name, a sequence of them, or ``RANDOM_TARGET``."""
    labels = inputs.labels
    if isinstance(target, str) and target == RANDOM_TARGET:
        with seed_rng(labels.device, seed, "targets"):
            return (labels + torch.randint_like(labels, 1, class_count)) % class_count
    values = np.asarray(target.cpu() if isinstance(target, Tensor) else target)
    subject = "target" if values.ndim else f"target={target!r}"
    if values.dtype.kind in "bSU" and (values.dtype.kind == "b" or inputs.classes is None):
        raise InputError(f"{subject} is not a class index; give an index, or pass the class names as classes")
    try:
        targets = encode_labels(values if values.ndim else values.repeat(len(labels)), inputs.classes)[0]
    except InputError as error:
        raise InputError(f"{subject} is invalid: {error}") from error
    if len(targets) != len(labels):
        raise InputError(f"target has {len(targets)} classes; give one class, or one for each of {len(labels)} images")
    if targets.max() >= class_count:
        raise InputError(f"{subject} includes class {targets.max()}; choose from 0 to {class_count - 1}")
    if torch.equal(targets, labels):
        raise InputError(f"{subject} equals the label of every image; choose other classes")
    return targets
