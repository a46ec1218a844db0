"""The interface between attacks and a model: scale-free logits, usable gradients, and query counts."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import foolbox
import torch
from torch import Tensor, nn

from l0defense.attacks.search import AttackCriterion, sanitize_gradient
from l0defense.evaluation.introspection import trace_calls
from l0defense.evaluation.predictor import Predictor
from l0defense.evaluation.results import BLACK_BOX
from l0defense.models.defended import DefendedModel
from l0defense.recovery.signals import apply_straight_through
from l0defense.threats import Bounds
from l0defense.utils.modules import ModuleProxy

QUERY_DRAWS = 8  # Forward passes of a randomised model per query.
MAX_ZERO_GRADIENT_FRACTION = 0.1
MAX_LOGIT = 1e30  # Infinite logits would give NaN margins.
GRADIENT_MODES = {
    "exact": "exact gradients",
    "identity": "identity gradients",
    "transfer": "bare classifier's gradients",
}
UNDEFENDED = "undefended"  # The mode in which both the logits and the gradients are the bare classifier's.


def _compute_zero_fraction(gradient: Tensor | None) -> float:
    """The fraction of images without a usable gradient."""
    return 1.0 if gradient is None else (sanitize_gradient(gradient) == 0).flatten(1).all(1).float().mean().item()


def _replace_gradient(value: Tensor, differentiable: Tensor) -> Tensor:
    return value.detach() + (differentiable - differentiable.detach()).nan_to_num(0.0)


class ModelUnderAttack:
    """A model in eval mode, probed on ``images`` to find how its gradients can be obtained.

    Attributes:
        zero_gradient_fraction: Of the model's own gradient on the probe images; None if it has no gradient.
        gradient_entry: If preprocessing blocks or distorts the gradient, the first submodule behind it. The
            gradient at that module's input is then used as the gradient at the image.
        gradient_modes: The usable keys of ``GRADIENT_MODES``.
    """

    def __init__(self, defended: DefendedModel, images: Tensor, bounds: Bounds) -> None:
        self.defended, self.bounds = defended, bounds
        self.predictor = Predictor(defended.module, images)
        self.discrete_input = defended.find_discrete_input(images)
        self.gradient_entry: nn.Module | None = None
        self._avoid_bounds = False

        extremes = torch.where(torch.rand_like(images) < 0.5, *bounds).to(images.dtype)
        gradient = self._probe_gradient(torch.where(torch.rand_like(images) < 0.1, extremes, images), "exact")
        self._avoid_bounds = gradient is not None and not gradient.isfinite().all()
        gradient = self._probe_gradient(images, "exact")
        self.zero_gradient_fraction = None if gradient is None else _compute_zero_fraction(gradient)
        self._find_gradient_entry(images.lerp(extremes, 0.1 * torch.rand_like(images)).clamp(*bounds))
        modes = GRADIENT_MODES if self.defended.defences else ["exact"]
        self.gradient_modes = [mode for mode in modes if self._probe_gradient(images, mode) is not None]

    def _probe_gradient(self, images: Tensor, mode: str) -> Tensor | None:
        leaf = images.clone().requires_grad_()
        try:
            logits = self.compute_logits(leaf, mode)
            return torch.autograd.grad(AttackCriterion(logits.argmax(1)).compute_margin(logits).sum(), leaf)[0]
        except RuntimeError:
            return None

    def _find_gradient_entry(self, images: Tensor) -> None:
        """Skip preprocessing that has no gradient, or that computes the identity but has another gradient."""
        mode = "identity" if self.defended.defences else "exact"
        calls = trace_calls(self.defended.module, images, self.defended.module.modules())
        entry, gradient = None, self._probe_gradient(images, mode)
        for previous, call in pairwise(calls):
            is_masked = _compute_zero_fraction(gradient) > MAX_ZERO_GRADIENT_FRACTION
            is_identity = not self.predictor.randomised and torch.allclose(
                call.input_values.to(images), images, atol=1e-4
            )
            if call.input is previous.input or not (is_masked or is_identity):
                continue
            self.gradient_entry = call.module
            candidate = self._probe_gradient(images, mode)
            if candidate is None or gradient is None or is_masked:
                is_better = _compute_zero_fraction(candidate) < _compute_zero_fraction(gradient)
            else:
                is_better = bool((candidate - gradient).norm() > 0.01 * candidate.norm())
            if is_better:
                entry, gradient = call, candidate
        self.gradient_entry = entry.module if entry else None
        if entry and not self.defended.defences:  # The module that produced that input is taken for the defence.
            producers = [call.module for call in calls if call.output is entry.input and call.input is not entry.input]
            self.defended = DefendedModel(self.defended.module, producers[-1:])

    def resolve_mode(self, mode: str) -> str | None:
        """``mode`` if it is usable, else another gradient mode, which makes the stage a restart; else None."""
        if mode == BLACK_BOX or mode in self.gradient_modes:
            return mode
        return next(iter(self.gradient_modes), None)

    def _forward(self, x: Tensor, replacements: Mapping[nn.Module, nn.Module]) -> Tensor:
        inputs = x
        if x.requires_grad and (entry := self.gradient_entry) is not None:
            inner, inputs = replacements.get(entry, entry), x.detach()

            def forward_entry(value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
                return inner(apply_straight_through(value, x.to(value.dtype)), *args, **kwargs)

            replacements = {**replacements, entry: ModuleProxy(entry, forward_entry)}
        # The clone protects the attack's state from a model that works in place.
        outputs = self.defended.forward_with(replacements, inputs.clone())
        return (self.predictor.convert_to_logits(outputs) * self.predictor.logit_scale).clamp(-MAX_LOGIT, MAX_LOGIT)

    def compute_logits(self, x: Tensor, mode: str) -> Tensor:
        """One forward pass. In every mode but ``UNDEFENDED`` the values are those of the whole model."""
        value_path = self.defended.bypasses if mode == UNDEFENDED else {}
        if not x.requires_grad:
            return self._forward(x, value_path)
        gradient_path = {"identity": self.defended.surrogates, "transfer": self.defended.bypasses}.get(mode, value_path)
        changes_values = mode == "transfer" or (mode == "identity" and self.defended.wraps_classifier)
        if not (changes_values or self._avoid_bounds):
            return self._forward(x, gradient_path)
        with torch.no_grad():
            value = self._forward(x.detach(), value_path)
        if self._avoid_bounds:  # Functions such as sqrt have a non-finite derivative only at the bounds.
            offset = max(1e-4, torch.finfo(x.dtype).eps) * (self.bounds[1] - self.bounds[0])
            x = apply_straight_through(x.clamp(self.bounds[0] + offset, self.bounds[1] - offset), x)
        return _replace_gradient(value, self._forward(x, gradient_path))


class QueryCounter(foolbox.Model):
    """The model as one attack calls it. Averages a randomised model, and records the size of every call."""

    def __init__(self, model: ModelUnderAttack, mode: str, dtype: torch.dtype) -> None:
        self.model, self.mode, self.dtype = model, mode, dtype
        self.call_sizes: list[int] = []
        self.gradient_count = 0

    @property
    def bounds(self) -> foolbox.types.Bounds:
        return foolbox.types.Bounds(*self.model.bounds)

    def __call__(self, inputs: Any) -> Any:
        x = (inputs if isinstance(inputs, Tensor) else inputs.raw).to(self.dtype)
        self.call_sizes.append(len(x))
        with torch.set_grad_enabled(x.requires_grad):
            if x.requires_grad:
                self.gradient_count += len(x)
                x = x.view_as(x)
                x.register_hook(sanitize_gradient)  # foolbox's own attacks use gradients as they are.
            logits = self.model.compute_logits(x, self.mode)
            if self.model.predictor.randomised:
                draws = (self.model.compute_logits(x, self.mode) for _ in range(QUERY_DRAWS - 1))
                logits = sum(draws, logits) / QUERY_DRAWS
        return logits if isinstance(inputs, Tensor) else type(inputs)(logits)
