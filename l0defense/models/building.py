"""Classifiers, defences and defended models from names and settings."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn

from l0defense.certification import IntervalCertified, TemplateClassifier
from l0defense.layers.thermometer import Cells, Thermometer
from l0defense.models.checkpoint import convert_to_channels_last
from l0defense.models.description import EXTERNAL, create_module, describe_model
from l0defense.models.factories import build_custom_classifier, build_custom_defence, takes_classifier
from l0defense.models.hugging_face import TransformersClassifier, build_transformers_classifier
from l0defense.models.pretrained import HUBS, HubClassifier, build_from_state_dict
from l0defense.models.state_dicts import find_last_layer, load_weights, read_state_dict
from l0defense.protocols import ClassifierWrapper
from l0defense.utils.errors import InputError, format_error
from l0defense.utils.files import PathLike
from l0defense.utils.logits import compute_logits
from l0defense.utils.modules import use_eval_mode
from l0defense.utils.registry import CLASSIFIERS, DEFENCES
from l0defense.utils.validation import format_shape, validate_choice, validate_integer

TEMPLATES = "templates"


@runtime_checkable
class Quantizing(Protocol):
    """A defence layer whose output takes only the values in ``levels``."""

    levels: list[float]


@runtime_checkable
class Resizing(Protocol):
    """A wrapper that passes images of another shape to its classifier."""

    def get_classifier_input_shape(self, image_shape: Sequence[int]) -> Sequence[int]:
        """The ``(C, H, W)`` that the classifier receives for images of ``image_shape``."""


def get_classifier_input_shape(defence: nn.Module, image_shape: Sequence[int]) -> tuple[int, ...]:
    """The ``(C, H, W)`` that the classifier behind or inside ``defence`` receives."""
    return tuple(defence.get_classifier_input_shape(image_shape) if isinstance(defence, Resizing) else image_shape)


def _build_registered_classifier(
    name: str, image_shape: Sequence[int], class_count: int, levels: Sequence[float] | None
) -> nn.Module:
    if name == TEMPLATES:
        if levels is None:
            raise InputError(f"classifier={name!r} needs quantized images; choose the defence Quantize")
        return TemplateClassifier(image_shape, class_count, levels)
    if levels is None:
        return CLASSIFIERS[name](image_shape, class_count)
    classifier = CLASSIFIERS[name]((image_shape[0] * (len(levels) - 1), *image_shape[1:]), class_count)
    first, *rest = classifier if type(classifier) is nn.Sequential else [classifier]
    stem = [Thermometer(levels, first.side)] if isinstance(first, Cells) else [Thermometer(levels), first]
    return nn.Sequential(*stem, *rest)


def build_classifier(
    name: str,
    shape: Sequence[int] = (),
    classes: int | None = None,
    weights: PathLike | None = None,
    pretrained: bool = True,
    levels: Sequence[float] | None = None,
) -> nn.Module:
    """Build a classifier.

    Args:
        name: A registered classifier, ``torchvision:NAME``, ``timm:NAME``, ``hf:NAME``, or a factory without
            arguments, as ``FILE.py:FUNCTION`` or ``MODULE:FUNCTION``.
        shape: The ``(C, H, W)`` of its input.
        classes: The number of logits. A head of another size in the weights is then replaced by a new one.
        weights: A file with a ``state_dict``.
        pretrained: Without ``weights``, download those of a torchvision, timm or transformers model.
        levels: A registered classifier reads the thermometer code of these levels.
    """
    hub, colon, model_name = name.partition(":")
    state = None if weights is None else read_state_dict(weights)
    if colon and hub == TransformersClassifier.hub:
        return build_transformers_classifier(model_name, classes, state, pretrained)
    if colon and hub in HUBS:
        if state is None:
            return HubClassifier(hub, model_name, classes, shape[1:], pretrained=pretrained)
        return build_from_state_dict(hub, model_name, state, classes, shape[1:])
    if colon:
        classifier = build_custom_classifier(name)
    else:
        choices = [*CLASSIFIERS, TEMPLATES, "torchvision:NAME", "timm:NAME", "hf:NAME", "FILE.py:FUNCTION"]
        validate_choice("classifier", name, choices)
        classifier = _build_registered_classifier(name, shape, validate_integer("classes", classes, 2), levels)
    if state is not None:
        load_weights(classifier, state, () if colon else find_last_layer(classifier))
    return classifier


def is_wrapping_defence(settings: Mapping[str, Any]) -> bool:
    """Whether ``settings`` names a defence that contains its classifier."""
    if ":" in (name := str(settings.get("name"))):
        return takes_classifier(name)
    validate_choice("defence.name", settings.get("name"), [*DEFENCES, "none", "FILE.py:FUNCTION"])
    return name != "none" and issubclass(DEFENCES[name], ClassifierWrapper)


def build_defence(settings: Mapping[str, Any], classifier: nn.Module | None = None) -> nn.Module:
    """A defence from a mapping such as ``{"name": "IHT", "k": 35, "t": 20}``. The name "none" is the identity.

    A name ``FILE.py:FUNCTION`` or ``MODULE:FUNCTION`` is a factory, which receives the other entries.
    A defence that wraps its classifier needs ``classifier``; a layer ignores it.
    """
    options = {key: value for key, value in settings.items() if key != "name"}
    if is_wrapping_defence(settings):
        if classifier is None:
            raise InputError(f"defence.name={settings['name']!r} returns class scores, not images; choose a layer")
        options["classifier"] = classifier
    if ":" in settings["name"]:
        return build_custom_defence(settings["name"], options)
    return create_module("Identity" if settings["name"] == "none" else settings["name"], options)


def _check_logits(classifier: nn.Module, name: str, input_shape: Sequence[int], class_count: int) -> None:
    try:
        with use_eval_mode(classifier), torch.no_grad():
            logits = compute_logits(classifier, torch.zeros(1, *input_shape))
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"the classifier does not take {format_shape(input_shape)} images: {format_error(error)}"
        ) from error
    if logits.shape[1] < class_count:
        raise InputError(
            f"classifier={name!r} returns shape {tuple(logits.shape)} for one image; expected shape (1, {class_count})"
        )


def build_defended_model(
    defence_settings: Mapping[str, Any],
    classifier_name: str,
    image_shape: Sequence[int],
    class_count: int,
    weights: PathLike | None = None,
) -> nn.Module:
    """An untrained ``nn.Sequential(layer, classifier)``, or the wrapping defence with the classifier inside it."""
    defence = build_defence(defence_settings, nn.Identity())
    if describe_model(defence)["type"] == EXTERNAL:
        raise InputError(
            f"defence={defence_settings['name']!r} has classes that a checkpoint cannot store; for training, subclass "
            "l0defense.Defence, decorate the class with @l0defense.register_defence, and pass its file as --import"
        )
    input_shape = get_classifier_input_shape(defence, image_shape)
    levels = defence.levels if isinstance(defence, Quantizing) else None
    classifier = build_classifier(classifier_name, input_shape, class_count, weights, levels=levels)
    convert_to_channels_last(classifier)
    _check_logits(classifier, classifier_name, input_shape, class_count)
    if is_wrapping_defence(defence_settings):
        return build_defence(defence_settings, classifier)
    return (IntervalCertified if classifier_name == TEMPLATES else nn.Sequential)(defence, classifier)
