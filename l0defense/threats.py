"""Threat models: the set of perturbations that an attacker may apply. Independent of every attack's own checks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from l0defense.utils.errors import InputError
from l0defense.utils.validation import format_shape, validate_choice, validate_integer, validate_number

type Bounds = tuple[float, float]


def expand_per_image(values: Tensor, images: Tensor) -> Tensor:
    """View ``(N,)`` values so that they broadcast against ``images``."""
    return values.view(-1, *[1] * (images.ndim - 1))


def promote_to_float32(x: Tensor) -> Tensor:
    """Convert half precision to float32; other dtypes are unchanged."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


@dataclass(frozen=True)
class Threat(ABC):
    """All perturbations whose :meth:`measure` is at most ``budget``. Images are ``(N, C, *spatial)``."""

    budget: float

    @property
    @abstractmethod
    def norm(self) -> str:
        """The key in ``THREATS`` and in results files."""

    @property
    @abstractmethod
    def axis_label(self) -> str:
        """The label of a plot axis over the budget."""

    @abstractmethod
    def measure(self, clean: Tensor, perturbed: Tensor) -> Tensor:
        """The size of each image's perturbation."""

    def get_tolerance(self, bounds: Bounds) -> float:
        """The rounding error that :meth:`contains` allows on top of the budget."""
        return 0

    def contains(self, clean: Tensor, perturbed: Tensor, bounds: Bounds) -> Tensor:
        """Whether each perturbed image is within the budget and the bounds."""
        in_bounds = ((perturbed >= bounds[0]) & (perturbed <= bounds[1])).flatten(1).all(1)
        return in_bounds & (self.measure(clean, perturbed) <= self.budget + self.get_tolerance(bounds))

    def get_required_radius(self, certified_norm: str) -> int | None:
        """The certified radius in ``certified_norm`` that covers this threat, or None if no radius does."""
        return None

    def check_images(self, images: Tensor) -> None:  # noqa: B027
        """Raise if the threat does not apply to images of this shape."""


@dataclass(frozen=True)
class L0Threat(Threat):
    """Up to ``budget`` pixels (all channels of a position) or channel values take any value."""

    budget: int
    unit: str = "pixel"

    def __post_init__(self) -> None:
        object.__setattr__(self, "budget", validate_integer("pixels", self.budget, 0))
        validate_choice("unit", self.unit, ("pixel", "value"))

    def __str__(self) -> str:
        return f"{self.budget} {self.unit}{'' if self.budget == 1 else 's'}"

    @property
    def norm(self) -> str:
        return self.unit

    @property
    def axis_label(self) -> str:
        return f"Changed {self.unit}s"

    def get_required_radius(self, certified_norm: str) -> int | None:
        return self.budget if certified_norm == "pixel" else None

    def measure(self, clean: Tensor, perturbed: Tensor) -> Tensor:
        changed = perturbed != clean
        return (changed.any(1) if self.unit == "pixel" and clean.ndim > 2 else changed).flatten(1).sum(1)


@dataclass(frozen=True)
class LpThreat(Threat):
    """Any perturbation whose Lp norm over all values of the image is at most ``budget``."""

    order: ClassVar[float]
    display_name: ClassVar[str]

    def __post_init__(self) -> None:
        object.__setattr__(self, "budget", validate_number(self.norm, self.budget, 0, torch.finfo().max))

    def __str__(self) -> str:
        return f"{self.display_name} {self.budget:.3g}"

    @property
    def norm(self) -> str:
        return f"l{self.order:g}"

    @property
    def axis_label(self) -> str:
        return f"{self.display_name} budget"

    def compute_norm(self, delta: Tensor) -> Tensor:
        return torch.linalg.vector_norm(delta.flatten(1), self.order, 1)

    def measure(self, clean: Tensor, perturbed: Tensor) -> Tensor:
        return self.compute_norm(promote_to_float32(perturbed) - promote_to_float32(clean))

    def get_tolerance(self, bounds: Bounds) -> float:
        return 1e-5 * self.budget + 1e-6 * (bounds[1] - bounds[0])

    @abstractmethod
    def clip(self, delta: Tensor) -> Tensor:
        """Project a perturbation on the ball of radius ``budget``."""

    @abstractmethod
    def compute_steepest_direction(self, gradient: Tensor) -> Tensor:
        """The vector of norm 1 that has the largest inner product with ``gradient``."""

    def project(self, clean: Tensor, perturbed: Tensor, bounds: Bounds) -> Tensor:
        """A point of the threat set near ``perturbed``, in ``clean``'s dtype. Rounding is towards ``clean``."""
        origin = promote_to_float32(clean)
        exact = (origin + self.clip(perturbed - origin)).clamp_(*bounds)
        if exact.dtype == clean.dtype:
            return exact
        rounded = exact.to(clean.dtype)
        return torch.where((rounded - origin).abs() > (exact - origin).abs(), rounded.nextafter(clean), rounded)


class L2Threat(LpThreat):
    order = 2
    display_name = "L2"

    def clip(self, delta: Tensor) -> Tensor:
        norms = self.compute_norm(delta).clamp(min=torch.finfo(delta.dtype).tiny)
        return delta * expand_per_image((self.budget / norms).clamp(max=1), delta)

    def compute_steepest_direction(self, gradient: Tensor) -> Tensor:
        return gradient / expand_per_image(self.compute_norm(gradient), gradient).clamp(min=torch.finfo().tiny)


class LinfThreat(LpThreat):
    order = torch.inf
    display_name = "L-inf"

    def clip(self, delta: Tensor) -> Tensor:
        return delta.clamp(-self.budget, self.budget)

    def compute_steepest_direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()


@dataclass(frozen=True)
class PatchThreat(Threat):
    """All pixels of one axis-aligned square with side ``budget`` take any value."""

    budget: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "budget", validate_integer("patch", self.budget, 1))

    def __str__(self) -> str:
        return f"{self.budget}-pixel patch"

    @property
    def norm(self) -> str:
        return "patch"

    @property
    def axis_label(self) -> str:
        return "Patch size"

    def get_required_radius(self, certified_norm: str) -> int | None:
        return {"patch": self.budget, "pixel": self.budget**2}.get(certified_norm)

    def measure(self, clean: Tensor, perturbed: Tensor) -> Tensor:
        """The side of the smallest square that contains every change."""
        changed = (perturbed != clean).any(1)
        width, height = (
            ((line.cumsum(1) > 0) & (line.flip(1).cumsum(1).flip(1) > 0)).sum(1)
            for line in (changed.any(1), changed.any(2))
        )
        return torch.maximum(width, height)

    def check_images(self, images: Tensor) -> None:
        if images.ndim != 4:
            raise InputError(f"the images have shape {tuple(images.shape)}; a patch needs (N, C, height, width)")
        if self.budget > (side := min(images.shape[2:])):
            raise InputError(f"a {self} does not fit {format_shape(images.shape[2:])} images; choose <= {side}")


THREATS: dict[str, Callable[..., Threat]] = {
    "pixel": L0Threat,
    "value": partial(L0Threat, unit="value"),
    "l2": L2Threat,
    "linf": LinfThreat,
    "patch": PatchThreat,
}


def create_threat(norm: str, budget: float) -> Threat:
    return THREATS[validate_choice("norm", norm, THREATS)](budget)
