"""Optional capabilities of a defence. A module has one when it defines the members; no base class is required."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import torch
from torch import Tensor


@runtime_checkable
class Fittable(Protocol):
    """A defence that ``train`` calibrates on clean training images."""

    def get_fit_sample_count(self, image_shape: Sequence[int]) -> int:
        """The maximum number of images that :meth:`fit` uses."""

    def fit(self, clean: Tensor) -> Self:
        """Calibrate on ``(N, C, H, W)`` images."""


@runtime_checkable
class Diagnosing(Protocol):
    """A defence that classifies the perturbation. ``evaluate`` reports the counts."""

    def diagnose(self, x: Tensor) -> Any:
        """One string for each image."""


@runtime_checkable
class Recovering(Protocol):
    """A defence that reports which positions it replaced."""

    def recover(self, x: Tensor) -> Any:
        """An object with ``signal``, ``coefficients`` and ``mask``."""


@runtime_checkable
class Budgeted(Protocol):
    """A defence that assumes ``t`` corrupted positions: one number, or one for each image."""

    t: int | Tensor


@runtime_checkable
class ClassifierWrapper(Protocol):
    """A defence that contains its classifier and returns class scores."""

    def forward_undefended(self, images: Tensor) -> Tensor:
        """The logits of the classifier without the defence."""

    def forward_surrogate(self, images: Tensor) -> Tensor:
        """Differentiable scores that approximate ``forward``. Attacks optimise these."""


class Certificate(NamedTuple):
    """The result of ``certify``. Both tensors are int64 with shape ``(N,)``."""

    predictions: Tensor
    radii: Tensor
    """The largest budget at which each prediction provably stays the same."""


@runtime_checkable
class Certifiable(Protocol):
    """A model that proves its own robustness."""

    certified_norm: str
    """The ``norm`` of the threat that the radii refer to."""

    def certify(self, images: Tensor) -> Certificate:
        """The prediction and certified radius of each image."""


@runtime_checkable
class DiscreteInput(Protocol):
    """A module that encodes each input value as one indicator per step between ``levels``.

    The gradient with respect to the encoding gives the first-order loss change for every value and level.
    """

    levels: list[float]

    def record_encodings(self) -> AbstractContextManager[list[tuple[torch.Size, Tensor]]]:
        """While active, each forward call appends its input's image shape and its output, as an autograd leaf."""

    def group_by_step(self, encoding: Tensor) -> Tensor:
        """An encoding, or its gradient, as ``(N, groups, len(levels) - 1, values per group)``."""

    def get_value_indices(self, image_shape: Sequence[int]) -> Tensor:
        """For each value of an image, its flat index within one step of :meth:`group_by_step`."""
