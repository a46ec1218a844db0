"""Image classifiers from transformers, with the preprocessing of their image processor."""

import inspect
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from l0defense.data.labels import get_imagenet_classes
from l0defense.models.architectures import Normalize
from l0defense.models.image_processors import measure_processor
from l0defense.models.state_dicts import get_class_count, load_weights, remove_parallel_prefix
from l0defense.utils.errors import InputError, MissingExtraError, format_error
from l0defense.utils.registry import register_module


def _import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise MissingExtraError("hf: models need the hf extra: pip install '.[hf]'") from error
    return transformers


def _remove_code_references(config: Any) -> Any:
    """``config`` without the keys through which transformers would load code, a kernel or another model."""
    if not isinstance(config, Mapping):
        return config
    return {
        key: _remove_code_references(value)
        for key, value in config.items()
        if not key.startswith("_") and not key.endswith("_implementation") and key not in ("auto_map", "num_labels")
    }


def _build_network(config: Mapping[str, Any]) -> nn.Module:
    transformers, options = _import_transformers(), _remove_code_references(config)
    model_type = options.pop("model_type", None)
    if model_type == "timm_wrapper":
        raise InputError("the model wraps a timm model; name it as timm:NAME")
    network_config = transformers.AutoConfig.for_model(model_type, **options)
    return transformers.AutoModelForImageClassification.from_config(
        network_config, dtype=torch.float32, trust_remote_code=False
    )


@register_module
class TransformersClassifier(nn.Module):
    """A transformers image classifier behind its normalisation, so that it maps pixels in [0, 1] to logits.

    The arguments describe the whole model, so a checkpoint loads without network access. The weights are random.

    Args:
        name: The repository or directory that it came from.
        config: The content of its ``config.json``.
        preprocessing: The arguments of ``Preprocessing`` that resize and crop as its image processor does.
        mean: For :class:`Normalize`, as is ``std``.
        is_bgr: Whether the network takes the channels in reverse order.
    """

    hub = "hf"

    def __init__(
        self,
        name: str,
        config: Mapping[str, Any],
        preprocessing: Mapping[str, Any],
        mean: Sequence[float],
        std: Sequence[float],
        is_bgr: bool = False,
    ) -> None:
        super().__init__()
        self.name, self.config, self.preprocessing = name, config, preprocessing
        self.mean, self.std, self.is_bgr = mean, std, is_bgr
        self.net, self.normalize = _build_network(config), Normalize(mean, std)
        # Without this option, a vision transformer takes only the size that it was trained on.
        has_option = "interpolate_pos_encoding" in inspect.signature(self.net.forward).parameters
        self._options = {"return_dict": True} | ({"interpolate_pos_encoding": True} if has_option else {})

    def forward(self, x: Tensor) -> Tensor:
        return self.net(self.normalize(x.flip(1) if self.is_bgr else x), **self._options).logits

    def get_pretrained_metadata(self) -> dict[str, Any]:
        """The preprocessing, and the class names if the config has any. ImageNet-1k classes are WordNet ids."""
        labels = [label for _, label in sorted(self.config["id2label"].items(), key=lambda item: int(item[0]))]
        classes, imagenet_classes = labels, get_imagenet_classes()
        if labels[-len(imagenet_classes) :][0].startswith("tench") and len(labels) >= len(imagenet_classes):
            classes = [*labels[: -len(imagenet_classes)], *imagenet_classes]  # Some heads start with "background".
        has_names = len(labels) > 1 and labels[0] != "LABEL_0"
        return {
            "classes": classes if has_names else None,
            "descriptions": labels if has_names and classes is not labels else None,
            "preprocessing": dict(self.preprocessing),
        }


def _download_model(name: str, has_weights: bool) -> tuple[dict[str, Any], Any, dict[str, Tensor] | None]:
    """The config, the image processor and, if ``has_weights``, the tensors that the repository holds."""
    transformers, source, state = _import_transformers(), str(Path(name).expanduser()), None
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        if has_weights:
            network, info = transformers.AutoModelForImageClassification.from_pretrained(
                source, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
            )
            state = {key: value for key, value in network.state_dict().items() if key not in info["missing_keys"]}
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load hf:{name} as an image classifier: {format_error(error)}") from error
    return json.loads(config.to_json_string(use_diff=False)), processor, state


def build_transformers_classifier(
    name: str, class_count: int | None, state: Mapping[str, Tensor] | None, pretrained: bool
) -> TransformersClassifier:
    """Build the model ``name``, a repository or a directory from ``save_pretrained``.

    Args:
        name: The repository or directory.
        class_count: A head of another size is replaced by a new one. Default: that of the weights.
        state: Weights to use in place of the repository's.
        pretrained: Without ``state``, load the repository's weights.
    """
    config, processor, own_state = _download_model(name, pretrained and state is None)
    state = own_state if state is None else remove_parallel_prefix(state)
    with torch.device("meta"):
        layers = _build_network(config).named_modules()
    head_names = [key for key, layer in layers if isinstance(layer, nn.Linear) and "classifier" in key]
    stored_count = len(config["id2label"]) if state is None else get_class_count(state, head_names)
    logit_count = 1 if (class_count, stored_count) == (2, 1) else class_count or stored_count
    if logit_count is None:
        raise InputError(
            f"hf:{name} has no classification head, so its outputs are features, not logits; "
            "train a head with l0defense train, then pass the checkpoint as --model"
        )
    config.pop("label2id", None)
    if logit_count != len(config["id2label"]):
        config["id2label"] = {str(index): f"LABEL_{index}" for index in range(logit_count)}
    classifier = TransformersClassifier(name, _remove_code_references(config), **measure_processor(processor))
    if state is not None:
        for head_name in head_names:  # Gradients from a random head would distort the features.
            nn.init.zeros_(classifier.net.get_parameter(f"{head_name}.weight"))
        load_weights(classifier.net, state, head_names)
    return classifier
