"""Classifiers and defences from the user's functions, named as ``FILE.py:FUNCTION`` or ``MODULE:FUNCTION``."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from l0defense.layers import Defence
from l0defense.protocols import Certifiable, ClassifierWrapper
from l0defense.utils.errors import InputError, InputTypeError
from l0defense.utils.imports import import_object
from l0defense.utils.logits import compute_logits


class CustomLayer(Defence):
    """Marks a factory's module as a defence layer, so that attacks also run without it and through its surrogate."""

    def __init__(self, layer: nn.Module, name: str) -> None:
        super().__init__()
        self.layer, self.name = layer, name

    def forward(self, x: Tensor) -> Tensor:
        output = self.layer(x)
        if not isinstance(output, Tensor) or output.shape != x.shape:
            raise InputError(
                f"defence={self.name!r} must return images of its input's shape {tuple(x.shape)}; if it returns "
                "logits, give the factory a parameter named classifier"
            )
        return output

    def __repr__(self) -> str:
        return self.name


class CustomWrapper(nn.Module):
    """Marks a factory's module as a defence that contains ``classifier``. Its own gradient is the surrogate."""

    def __init__(self, wrapper: nn.Module, classifier: nn.Module, name: str) -> None:
        super().__init__()
        self.wrapper, self.classifier, self.name = wrapper, classifier, name

    def forward(self, images: Tensor) -> Tensor:
        return compute_logits(self.wrapper, images)

    def forward_surrogate(self, images: Tensor) -> Tensor:
        return self.forward(images)

    def forward_undefended(self, images: Tensor) -> Tensor:
        return compute_logits(self.classifier, images)

    def extra_repr(self) -> str:
        return self.name


def _call_factory(factory: Any, arguments: Mapping[str, Any], requirement: str) -> nn.Module:
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        raise InputTypeError(f"{requirement} ({error})") from error
    module = None if isinstance(factory, nn.Module) else factory(**arguments)
    if not isinstance(module, nn.Module):
        raise InputTypeError(requirement)
    return module


def build_custom_classifier(name: str) -> nn.Module:
    requirement = f"classifier={name!r} must be a function without arguments that returns an nn.Module"
    classifier = _call_factory(import_object(name), {}, requirement)
    if getattr(classifier, "num_classes", None) == 0:  # timm's convention for a feature extractor.
        raise InputError(f"classifier={name!r} has num_classes=0, so its outputs are features, not logits; add a head")
    return classifier


def takes_classifier(name: str) -> bool:
    """Whether the factory ``name`` builds a defence around its parameter ``classifier``."""
    factory = import_object(name)
    return callable(factory) and "classifier" in inspect.signature(factory).parameters


def build_custom_defence(name: str, options: Mapping[str, Any]) -> nn.Module:
    """Call the factory ``name`` with ``options``. If those have a ``classifier``, the result maps images to logits."""
    requirement = (
        f"defence={name!r} must be a function that returns an nn.Module; its parameters are the defence's options "
        "and, if the module returns logits, classifier"
    )
    module = _call_factory(import_object(name), options, requirement)
    settings = ", ".join(f"{key}={value!r}" for key, value in options.items() if key != "classifier")
    label = f"{name}({settings})" if settings else name
    if "classifier" not in options:
        return module if isinstance(module, Defence) else CustomLayer(module, label)
    if isinstance(module, ClassifierWrapper | Certifiable):
        return module
    return CustomWrapper(module, options["classifier"], label)
