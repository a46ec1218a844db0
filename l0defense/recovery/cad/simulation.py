"""Random perturbations that resemble L0, L2 and L-infinity attacks, as training data for the feedback rules."""

import torch
from torch import Tensor
from torch.nn import functional

from l0defense.transforms import Basis


def _sample_uniform(low: float, high: float, images: Tensor, generator: torch.Generator) -> Tensor:
    return low + (high - low) * torch.rand(len(images), 1, 1, 1, generator=generator)


def _standardize(x: Tensor) -> Tensor:
    return x / x.square().mean((1, 2, 3), keepdim=True).sqrt().clamp(min=1e-12)


def _sample_correlated_noise(images: Tensor, generator: torch.Generator) -> Tensor:
    """Sample noise whose spectrum decays with a random exponent along each axis: white, streaked or smooth."""
    spectrum = torch.randn(images.shape, generator=generator)
    for frequencies in (torch.arange(images.shape[2])[:, None], torch.arange(images.shape[3])):
        spectrum = spectrum / (1 + frequencies / 2) ** _sample_uniform(-0.75, 3, images, generator).relu()
    return _standardize(Basis().inverse(spectrum))


def _simulate_l0(images: Tensor, pixels: int, generator: torch.Generator) -> Tensor:
    """Move 0.1 to 1.1 times ``pixels`` positions towards 0 or 1: scattered, clustered, in lines or on edges."""
    noise, values = torch.rand(2, *images.shape, generator=generator)
    contrast = (functional.max_pool2d(images, 3, 1, 1) + functional.max_pool2d(-images, 3, 1, 1)).amax(1, keepdim=True)
    priority = (
        noise[:, :1]
        + contrast * _sample_uniform(-3, 4, images, generator).relu()
        + _sample_correlated_noise(noise[:, :1], generator) * _sample_uniform(-0.5, 2, images, generator).relu()
    )
    values = (values < _sample_uniform(0.2, 1.5, images, generator)).to(images.dtype)
    priority = priority - 9 * ((values - images).abs().amax(1, keepdim=True) < 0.3)
    ranks = priority.flatten(1).argsort(1, descending=True).argsort(1).view(priority.shape)
    mask = ranks < pixels * _sample_uniform(0.1, 1.1, images, generator)
    return torch.lerp(images, values, mask * _sample_uniform(0.6, 2, images, generator).clamp(max=1))


def _sample_directions(images: Tensor, generator: torch.Generator) -> Tensor:
    """Sample noise that resembles input gradients: spatially correlated, with a spatially varying amplitude."""
    white_noise, log_amplitude = torch.randn(2, *images.shape, generator=generator)
    correlated = torch.lerp(
        white_noise, functional.avg_pool2d(white_noise, 3, 1, 1), _sample_uniform(0, 1, images, generator)
    )
    return correlated * (functional.avg_pool2d(log_amplitude, 5, 1, 2) * _sample_uniform(0, 6, images, generator)).exp()


def _simulate_l2(images: Tensor, budget: float, generator: torch.Generator) -> Tensor:
    directions = _sample_directions(images, generator)
    directions = directions / directions.flatten(1).norm(dim=1).view(-1, 1, 1, 1)
    return (images + directions * budget * _sample_uniform(0.4, 1.3, images, generator)).clamp(0, 1)


def _simulate_linf(images: Tensor, budget: float, generator: torch.Generator) -> Tensor:
    # The gradient of a nearly linear classifier is smooth, and points towards an image of another class.
    class_difference = _standardize(images.roll(1, 0) - images) * _sample_uniform(-2, 2, images, generator).relu()
    signs = (_sample_correlated_noise(images, generator) + class_difference).sign()
    magnitudes = torch.rand(images.shape, generator=generator)
    # Iterative attacks leave some values in the interior of the L-infinity ball.
    magnitudes = (magnitudes / _sample_uniform(-1, 1, images, generator).clamp(min=1e-6)).clamp(max=1)
    return (images + signs * magnitudes * budget * _sample_uniform(0.5, 1.1, images, generator)).clamp(0, 1)


def simulate_attacks(images: Tensor, pixels: int, l2: float, linf: float, generator: torch.Generator) -> list[Tensor]:
    """Return ``images``, and copies with an L0, an L2 and an L-infinity perturbation."""
    l2_images, linf_images = _simulate_l2(images, l2, generator), _simulate_linf(images, linf, generator)
    return [images, _simulate_l0(images, pixels, generator), l2_images, linf_images]
