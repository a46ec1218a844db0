"""Compressive-sensing adaptive defence (Gupta, Chattopadhyay and Yadav)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, Self

import torch
from torch import Tensor, nn

from l0defense.layers.base import Defence
from l0defense.recovery.cad.bandit import ACTIONS
from l0defense.recovery.cad.calibration import compute_residuals, fit_radius, fit_rules
from l0defense.recovery.cad.features import fit_gaussian
from l0defense.recovery.cad.feedback import Constants
from l0defense.recovery.cad.simulation import simulate_attacks
from l0defense.recovery.cad.solver import solve_with_constants, solve_with_rules
from l0defense.recovery.iht import Recovery
from l0defense.recovery.signals import apply_batched, check_sparsity, check_unit_range
from l0defense.utils.errors import InputError
from l0defense.utils.validation import MAX_ITERATION_COUNT, validate_integer, validate_number

MAX_FIT_IMAGE_COUNT = 6000
MAX_FIT_ELEMENT_COUNT = 1 << 24


class _FittedBuffers(nn.Module):
    """Buffers whose names and shapes come from ``fit``, or from a ``state_dict``."""

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(_create_missing_buffers)

    def set_buffers(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def cast_buffers(self, x: Tensor) -> dict[str, Tensor]:
        """Return the buffers with the dtype and device of ``x``."""
        return {name: tensor.to(x) for name, tensor in self.named_buffers(recurse=False, remove_duplicate=False)}


def _create_missing_buffers(module: _FittedBuffers, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    module.set_buffers(
        {key.removeprefix(prefix): value.clone() for key, value in state.items() if key.startswith(prefix)}
    )


class CAD(Defence):
    """Classifies the attack on each image, and applies the recovery for that type.

    Call :meth:`fit` on clean images first, or pass the paper's ``constants``.

    Args:
        k: Coefficients kept per channel.
        constants: The paper's rules and bandit, applied per channel instead of the fitted rules.
        pixels: The largest L0 budget that ``fit`` simulates, and ``t`` of the IHT that removes it.
        l2: The L2 budget that ``fit`` simulates. By default, a quarter of the L-infinity attack's L2 norm.
        linf: The L-infinity budget that ``fit`` simulates.
        false_alarms: The false positive rate of the fitted rules on clean images.
        rounds: With ``constants``, the bandit's maximum round count, T. At most 100,000.
        generator: With ``constants``, the bandit's random number generator.

    Shape:
        - Input: ``(N, C, H, W)`` or ``(C, H, W)``, with values in [0, 1] and the image shape that ``fit`` received.
        - Output: the shape and dtype of the input.
    """

    def __init__(
        self,
        k: int,
        *,
        constants: Constants | Mapping[str, Any] | None = None,
        pixels: int = 20,
        l2: float | None = None,
        linf: float = 0.3,
        false_alarms: float = 0.02,
        rounds: int = 24,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.k = validate_integer("k", k, 1)
        self.constants = Constants(**constants) if isinstance(constants, Mapping) else constants
        self.pixels = validate_integer("pixels", pixels, 1)
        self.l2 = None if l2 is None else validate_number("l2", l2, 0)
        self.linf = validate_number("linf", linf, 0, 1)
        self.false_alarms = validate_number("false_alarms", false_alarms, 1e-3, 0.5)
        self.rounds = validate_integer("rounds", rounds, 1, MAX_ITERATION_COUNT)
        self.generator = generator
        self.gaussian, self.rules, self.actions = _FittedBuffers(), _FittedBuffers(), _FittedBuffers()

    def get_settings(self) -> dict[str, Any]:
        return super().get_settings() | ({} if self.constants is None else {"constants": asdict(self.constants)})

    def _validate_input(self, x: Tensor) -> Tensor:
        x = check_unit_range(x, "CAD")
        check_sparsity(self.k, self.pixels if self.constants is None else 0, x.shape[2:], "image")
        return x

    def _get_min_sample_count(self) -> int:
        return max(24, math.ceil(3 / self.false_alarms) if self.constants is None else 0)

    def get_fit_sample_count(self, image_shape: Sequence[int]) -> int:
        """Return the maximum number of images of ``image_shape`` that :meth:`fit` uses."""
        max_count = min(MAX_FIT_IMAGE_COUNT, MAX_FIT_ELEMENT_COUNT // math.prod(image_shape))
        return max(self._get_min_sample_count(), max_count)

    @torch.no_grad()
    def fit(self, clean: Tensor) -> Self:
        """Fit the residual distribution of ``clean``, ``(N, C, H, W)``, and, without ``constants``, the rules.

        A third of the images is held out to set the false positive rate. The result depends only on the images.
        """
        apply_batched(lambda x: [self._validate_input(x)], clean, 2)
        min_count = self._get_min_sample_count()
        if clean.ndim != 4 or len(clean) < min_count:
            raise InputError(
                f"clean has shape {tuple(clean.shape)}, and fit needs a batch of at least {min_count} images; "
                "pass more, or increase false_alarms"
            )
        generator, max_count = torch.Generator().manual_seed(0), self.get_fit_sample_count(clean.shape[1:])
        x = clean[torch.randperm(len(clean), generator=generator)[:max_count]].float().cpu()
        gaussian_images, rule_images, held_out = x.tensor_split(3)
        gaussian = fit_gaussian(compute_residuals(gaussian_images, self.k))
        self.gaussian.set_buffers(gaussian)
        if self.constants is None:
            l2 = self.linf * math.sqrt(x[0].numel()) / 4 if self.l2 is None else self.l2
            originals = rule_images.repeat(max_count // len(x), 1, 1, 1)
            simulated = simulate_attacks(originals, self.pixels, l2, self.linf, generator)
            self.rules.set_buffers(fit_rules(simulated, held_out, self.k, gaussian, self.false_alarms, generator))
            radii = [fit_radius(originals, simulated[ACTIONS.index(name)], self.k) for name in ("l2", "linf")]
            self.actions.set_buffers({"radii": torch.stack(radii)})
        return self.to(clean.device)

    def _solve(self, x: Tensor) -> list[Tensor]:
        x = self._validate_input(x)
        gaussian, rules = self.gaussian.cast_buffers(x), self.rules.cast_buffers(x)
        if self.constants is not None:
            return solve_with_constants(x, self.k, self.constants, gaussian, self.rounds, self.generator)
        if not rules:
            raise InputError("this CAD has no feedback rules; call fit(clean_images) first, or pass constants")
        radii = self.actions.cast_buffers(x)["radii"]
        return solve_with_rules(x, self.k, self.pixels, radii, rules, gaussian)

    def recover(self, x: Tensor) -> Recovery:
        """Return the output of ``forward``, its coefficients, and the positions that the L0 action flagged."""
        return Recovery(*apply_batched(self._solve, x, 2)[:3])

    def forward(self, x: Tensor) -> Tensor:
        return self.recover(x).signal

    @torch.no_grad()
    def diagnose(self, x: Tensor) -> Any:
        """Return ``"clean"``, ``"l0"``, ``"l2"`` or ``"linf"`` per image: a list, or one string if ``x`` is unbatched.

        The result is the most frequent action over the channels. Ties go to the later action in that order.
        """
        actions = apply_batched(self._solve, x, 2)[3]
        counts = (actions[..., None] == torch.arange(len(ACTIONS), device=x.device)).sum(-2)
        indices = (len(ACTIONS) - 1 - counts.flip(-1).argmax(-1)).tolist()
        return ACTIONS[indices] if isinstance(indices, int) else [ACTIONS[index] for index in indices]
