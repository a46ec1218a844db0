"""Models from command-line options."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TypedDict

import msgspec
from torch import nn

from l0defense.data import Preprocessing
from l0defense.layers import Defence
from l0defense.models import CLASSIFIERS, build_classifier, build_defence, load
from l0defense.models.building import get_classifier_input_shape, is_wrapping_defence
from l0defense.models.checkpoint import UnusedClassifierError, convert_to_channels_last
from l0defense.models.hugging_face import TransformersClassifier
from l0defense.models.pretrained import HUBS, HubClassifier
from l0defense.protocols import ClassifierWrapper
from l0defense.utils.errors import InputError
from l0defense.utils.validation import format_shape

_PRETRAINED_CLASSES = (HubClassifier, TransformersClassifier)

type LoadedModel = tuple[str, nn.Sequential, dict[str, Any]]
_Side = Annotated[int, msgspec.Meta(ge=1, le=2**14)]


class _Metadata(TypedDict, total=False):
    """The keys of ``model.metadata`` that commands read."""

    classes: list[str] | None
    descriptions: list[str] | None
    image_shape: list[_Side] | None
    preprocessing: dict[str, Any]
    data: str | None


def _prepend_identity(model: nn.Module) -> nn.Sequential:
    """``model`` as a ``Sequential`` in eval mode whose first item is a defence layer or ``Identity``."""
    if isinstance(model, nn.Sequential) and len(model) and isinstance(model[0], Defence | nn.Identity):
        return model.eval()
    return nn.Sequential(nn.Identity(), model).eval()


def _load_checkpoint(checkpoint: str, classifier: str | None) -> LoadedModel:
    if classifier is None or classifier.partition(":")[0] in (*HUBS, TransformersClassifier.hub):
        model = load(checkpoint)  # A checkpoint describes a hub model itself.
        hub_names = [f"{part.hub}:{part.name}" for part in model.modules() if isinstance(part, _PRETRAINED_CLASSES)]
        if classifier not in (None, *hub_names):
            raise UnusedClassifierError(f"{checkpoint} holds another classifier than {classifier}; omit --classifier")
    else:
        model = load(checkpoint, classifier=build_classifier(classifier))
    try:
        Preprocessing(**msgspec.convert(model.metadata, _Metadata).get("preprocessing", {}))
    except (msgspec.ValidationError, InputError, TypeError) as error:
        raise InputError(f"{checkpoint} has invalid metadata: {error}") from error
    sequential = _prepend_identity(model)
    sequential.metadata = model.metadata
    return Path(checkpoint).name.removesuffix(".safetensors"), sequential, model.metadata


def load_models(checkpoints: Sequence[str], classifier: str | None, weights: str | None) -> list[LoadedModel]:
    """For each model: a name, the model with its defence layer (or ``Identity``) first, and its metadata.

    Without ``checkpoints`` the one model is ``classifier``. Otherwise at least one checkpoint must use it.
    """
    if classifier in CLASSIFIERS:
        raise InputError(f"{classifier} is an untrained classifier; train it, then pass the checkpoint as --model")
    if not checkpoints:
        if classifier is None:
            raise InputError(
                "no model is named; give --model CHECKPOINT, or --classifier FILE.py:FUNCTION with --weights"
            )
        model = build_classifier(classifier, weights=weights)
        convert_to_channels_last(model)
        metadata = model.get_pretrained_metadata() if isinstance(model, _PRETRAINED_CLASSES) else {}
        return [(classifier, _prepend_identity(model), metadata)]
    if weights is not None:
        raise InputError("the checkpoint holds its own weights; give --model or --weights, not both")
    models, unused_count = [], 0
    for checkpoint in checkpoints:
        try:
            models.append(_load_checkpoint(checkpoint, classifier))
        except UnusedClassifierError:
            unused_count += 1
            if unused_count == len(checkpoints):
                raise
            models.append(_load_checkpoint(checkpoint, None))
    return models


def load_model(checkpoint: str | None, classifier: str | None, weights: str | None) -> LoadedModel:
    """:func:`load_models` for at most one checkpoint."""
    return load_models([] if checkpoint is None else [checkpoint], classifier, weights)[0]


def replace_defence(defence: dict[str, Any], model: nn.Sequential) -> nn.Sequential:
    """The classifier of a model from :func:`load_model`, with ``defence`` in place of its layer and its wrapper."""
    old_defence, *parts = model
    if len(parts) == 1 and isinstance(parts[0], ClassifierWrapper):
        old_defence, parts = parts[0], [parts[0].get_submodule("classifier")]
    new_defence = build_defence(defence, parts[0] if len(parts) == 1 else nn.Sequential(*parts))
    if image_shape := getattr(model, "metadata", {}).get("image_shape"):
        expected, actual = (get_classifier_input_shape(item, image_shape) for item in (old_defence, new_defence))
        if actual != expected:
            raise InputError(
                f"the classifier was trained on {format_shape(expected)} inputs, but defence={defence} passes it "
                f"{format_shape(actual)}; choose a defence with that output size, or train a classifier for this one"
            )
    if is_wrapping_defence(defence):
        return _prepend_identity(new_defence)
    return nn.Sequential(new_defence, *parts).eval()


def load_deployed_model(
    checkpoint: str | None, classifier: str | None, weights: str | None, defence: dict[str, Any] | None
) -> nn.Module:
    """One model with its ``metadata`` attribute, behind ``defence`` if that is given."""
    _, model, metadata = load_model(checkpoint, classifier, weights)
    model = model if defence is None else replace_defence(defence, model)
    model.metadata = metadata  # type: ignore[assignment]
    return model
