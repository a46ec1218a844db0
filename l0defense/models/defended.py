"""The description of a defended model: which submodules are defences, and how to run it without them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from l0defense.layers.base import Defence
from l0defense.protocols import Certifiable, ClassifierWrapper, DiscreteInput
from l0defense.recovery.signals import apply_straight_through
from l0defense.utils.errors import InputError
from l0defense.utils.logits import compute_logits
from l0defense.utils.modules import ModuleProxy, substitute_modules


def _forward_identity(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x


def _forward_straight_through(layer: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    with torch.no_grad():
        output = layer(x.detach(), *args, **kwargs)
    return apply_straight_through(output, x) if x.requires_grad else output


class DefendedModel:
    """A model and the defences in it, at any depth: layers (image to image) and wrappers (image to scores).

    Args:
        module: Maps images to class scores.
        defences: Submodules that are defences. Default: every ``Defence`` and ``ClassifierWrapper``.

    Attributes:
        surrogates: For each defence, a replacement with useful gradients. A layer keeps its output and gets the
            gradient of the identity (BPDA).
        bypasses: For each defence, a replacement that does not defend.
    """

    def __init__(self, module: nn.Module, defences: Sequence[nn.Module] = ()) -> None:
        if not set(defences) <= set(module.modules()):
            raise InputError("defence is not a part of the model; pass the submodule itself, as in defence=model[0]")
        self.module = module
        self.defences = list(defences) or [
            part for part in module.modules() if isinstance(part, Defence | ClassifierWrapper)
        ]
        self.wraps_classifier = any(isinstance(defence, ClassifierWrapper) for defence in self.defences)
        self.surrogates: dict[nn.Module, nn.Module] = {}
        self.bypasses: dict[nn.Module, nn.Module] = {}
        for defence in self.defences:
            surrogate, bypass = (
                (defence.forward_surrogate, defence.forward_undefended)
                if isinstance(defence, ClassifierWrapper)
                else (partial(_forward_straight_through, defence), _forward_identity)
            )
            self.surrogates[defence] = ModuleProxy(defence, surrogate)
            self.bypasses[defence] = ModuleProxy(defence, bypass)

    def describe_defences(self) -> str | None:
        """One line that names each defence and its settings, without a wrapped classifier."""
        names = [
            f"{type(part).__name__}({part.extra_repr()})" if isinstance(part, ClassifierWrapper) else repr(part)
            for part in self.defences
        ]
        return " ".join(" ".join(names).split()) or None

    def forward_with(self, replacements: Mapping[nn.Module, nn.Module], images: Tensor) -> Tensor:
        """Run the model with some submodules replaced."""
        with substitute_modules(self.module, replacements):
            return compute_logits(replacements.get(self.module, self.module), images)

    def forward_surrogate(self, images: Tensor) -> Tensor:
        return self.forward_with(self.surrogates, images)

    def forward_undefended(self, images: Tensor) -> Tensor:
        return self.forward_with(self.bypasses, images)

    def find(self, protocol: Any) -> Any:
        """The first module, the model itself included, that implements ``protocol``; otherwise None."""
        return next((part for part in self.module.modules() if isinstance(part, protocol)), None)

    @torch.no_grad()
    def find_discrete_input(self, images: Tensor) -> DiscreteInput | None:
        """The model's discrete encoder, if it receives whole images, so that each value has its own encoding."""
        encoder: DiscreteInput | None = self.find(DiscreteInput)
        if encoder is None:
            return None
        with encoder.record_encodings() as calls:
            self.module(images[:1].clone())
        return encoder if {shape for shape, _ in calls} == {images.shape[1:]} else None


def find_certifier(model: nn.Module) -> Certifiable | None:
    """The part that certifies the whole model. Any other layer around a ``Certifiable`` voids its proof."""
    if isinstance(model, Certifiable):
        return model
    parts = [part for part in model if type(part) is not nn.Identity] if type(model) is nn.Sequential else []
    return find_certifier(parts[0]) if len(parts) == 1 else None


def split_input_defence(model: nn.Module) -> tuple[nn.Module | None, nn.Module]:
    """The defence layer (or ``Identity``) that starts a ``Sequential``, and the rest; otherwise None and the model."""
    if isinstance(model, nn.Sequential) and len(model) > 1 and isinstance(model[0], Defence | nn.Identity):
        return model[0], nn.Sequential(*list(model)[1:])
    return None, model
