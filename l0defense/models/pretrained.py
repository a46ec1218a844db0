"""Classifiers from torchvision and timm, with the preprocessing that their weights were evaluated with."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from l0defense.data.labels import get_imagenet_classes
from l0defense.models.architectures import Normalize
from l0defense.models.state_dicts import find_last_layer, get_class_count, load_weights, remove_parallel_prefix
from l0defense.utils.errors import InputError, MissingExtraError, format_error
from l0defense.utils.registry import register_module
from l0defense.utils.validation import format_shape, to_list, validate_choice, validate_integer


def _import_timm() -> Any:
    try:
        import timm
    except ImportError as error:
        raise MissingExtraError("timm's models need the timm extra: pip install '.[timm]'") from error
    return timm


class _Timm:
    """One timm architecture. Hub and directory names are rejected, because a checkpoint may supply ``name``."""

    def __init__(self, name: str) -> None:
        self.name, self.timm = name, _import_timm()
        if ":" in name or not self.timm.is_model(name):
            raise InputError(f"timm has no model {name!r}; see timm.list_models()")
        try:
            config = self.timm.models.get_pretrained_cfg(name) or self.timm.models.PretrainedCfg()
        except RuntimeError as error:
            tags = self.timm.list_pretrained(f"{name.partition('.')[0]}.*")
            raise InputError(f"timm has no weights {name!r}; choose one of {', '.join(tags)}") from error
        self.config = config
        self.mean, self.std, self.has_fixed_size = config.mean, config.std, config.fixed_input_size
        self.imagenet_subset = self.timm.data.infer_imagenet_subset({"num_classes": config.num_classes})
        # The head of a contrastive image encoder projects to the text embedding space; it is not a classifier.
        is_projection = not self.imagenet_subset and ("clip" in name or "pe_core" in name)
        self.class_count = 0 if is_projection else config.num_classes
        self.preprocessing = {
            "size": list(config.input_size[1:]),
            "channels": 3,
            "crop_fraction": config.crop_pct,
            "crop_mode": "squash" if config.crop_mode == "squash" else "center",
            "interpolation": config.interpolation,
        }

    def build_network(self, class_count: int, input_size: Sequence[int] | None, pretrained: bool) -> Any:
        if pretrained and not self.config.has_weights:
            raise InputError(f"timm has no pretrained weights for {self.name!r}; pass a state_dict as --weights")
        options = {} if input_size is None else {"img_size": input_size}
        network = self.timm.create_model(self.name, pretrained=pretrained, num_classes=class_count, **options)
        if pretrained and class_count != self.class_count:  # Gradients from a random head would distort the features.
            for head_name in find_last_layer(network):
                nn.init.zeros_(network.get_submodule(head_name).weight)
        return network

    def get_head_names(self, network: nn.Module) -> list[str]:
        return to_list(self.config.classifier)

    def get_classes(self) -> dict[str, list[str]]:
        if not self.imagenet_subset:
            return {}
        info = self.timm.data.ImageNetInfo(self.imagenet_subset)
        return {"classes": list(info.label_names()), "descriptions": info.label_descriptions()}

    def resize_position_embedding(self, network: Any, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        embedding = state.get("pos_embed")
        if embedding is None or not isinstance(network, self.timm.models.VisionTransformer | self.timm.models.Eva):
            return state
        prefix_count = 0 if network.no_embed_class else network.num_prefix_tokens
        resized = self.timm.layers.resample_abs_pos_embed(
            embedding, network.patch_embed.grid_size, num_prefix_tokens=prefix_count
        )
        return {**state, "pos_embed": resized}


class _Torchvision:
    """One torchvision architecture, with its default weights."""

    def __init__(self, name: str) -> None:
        from torchvision import models

        if name not in models.list_models(models):
            raise InputError(f"torchvision has no classifier {name!r}; see torchvision.models.list_models()")
        self.name, self.models, self.weights = name, models, models.get_model_weights(name)["DEFAULT"]
        transforms = self.weights.transforms()
        self.mean, self.std, self.has_fixed_size = transforms.mean, transforms.std, name.startswith("vit_")
        self.class_count = len(self.weights.meta["categories"])
        self.preprocessing = {
            "size": transforms.crop_size * 2,
            "channels": 3,
            "crop_fraction": transforms.crop_size[0] / transforms.resize_size[0],
            "interpolation": transforms.interpolation.value,
        }

    def build_network(self, class_count: int, input_size: Sequence[int] | None, pretrained: bool) -> Any:
        options: dict[str, Any] = {} if input_size is None else {"image_size": input_size[0]}
        if self.name in ("googlenet", "inception_v3"):
            # These return extra outputs in training, and rescale their input only when built with weights.
            options = {"aux_logits": False, "transform_input": True, "init_weights": True}
        network = self.models.get_model(self.name, num_classes=class_count, **options)
        if pretrained:
            state, keys = self.weights.get_state_dict(check_hash=True), network.state_dict()
            if any(key not in state for key in keys):  # Old key names, which only torchvision's builder translates.
                state = self.models.get_model(self.name, weights=self.weights).state_dict()
            state = self.resize_position_embedding(network, {key: state[key] for key in keys})
            load_weights(network, state, self.get_head_names(network))
        return network

    def get_head_names(self, network: nn.Module) -> list[str]:
        return find_last_layer(network)

    def get_classes(self) -> dict[str, list[str]]:
        return {"classes": list(get_imagenet_classes()), "descriptions": list(self.weights.meta["categories"])}

    def resize_position_embedding(self, network: Any, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        if not self.has_fixed_size or "encoder.pos_embedding" not in state:
            return state
        return self.models.vision_transformer.interpolate_embeddings(network.image_size, network.patch_size, {**state})


HUBS: dict[str, type[_Timm | _Torchvision]] = {"torchvision": _Torchvision, "timm": _Timm}


@register_module
class HubClassifier(nn.Module):
    """A torchvision or timm classifier with its own normalisation, so that it takes pixels in [0, 1].

    Args:
        hub: "torchvision" or "timm".
        name: The architecture, for timm optionally with a tag.
        classes: The number of logits. If it differs from the pretrained number, the head is newly initialised.
        input_size: ``(H, W)``. An architecture with a fixed input size, such as a ViT, is built for this size.
        pretrained: Download the weights.
    """

    def __init__(
        self,
        hub: str,
        name: str,
        classes: int | None = None,
        input_size: Sequence[int] | None = None,
        *,
        pretrained: bool = False,
    ) -> None:
        super().__init__()
        self.hub, self.name = validate_choice("hub", hub, HUBS), name
        self.classes = classes if classes is None else validate_integer("classes", classes, 1)
        source = HUBS[hub](name)
        self.input_size = tuple(input_size) if input_size and source.has_fixed_size else None
        if not (class_count := self.classes or source.class_count):
            raise InputError(
                f"{hub}:{name} has no classification head, so its outputs are features, not logits; "
                "train a head with l0defense train, then pass the checkpoint as --model"
            )
        try:
            self.net = source.build_network(class_count, self.input_size, pretrained)
        except (AssertionError, RuntimeError, TypeError) as error:
            size = f" for {format_shape(self.input_size)} images" if self.input_size else ""
            raise InputError(f"cannot build {hub}:{name}{size}: {format_error(error)}") from error
        self.normalize = Normalize(source.mean, source.std)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(self.normalize(x))

    def get_pretrained_metadata(self) -> dict[str, Any]:
        """The library's preprocessing for these weights, and their classes as WordNet ids and as descriptions.

        The classes are None if the head is not the pretrained one.
        """
        source = HUBS[self.hub](self.name)
        preprocessing = source.preprocessing | ({"size": list(self.input_size)} if self.input_size else {})
        classes = source.get_classes() if self.classes in (None, source.class_count) else {}
        return {"classes": None, "descriptions": None, **classes, "preprocessing": preprocessing}


def build_from_state_dict(
    hub: str, name: str, state: Mapping[str, Tensor], class_count: int | None, input_size: Sequence[int] | None
) -> HubClassifier:
    """A :class:`HubClassifier` with the weights in ``state``.

    Without ``class_count`` the head is the one in ``state``, and is never newly initialised.
    """
    source = HUBS[hub](name)
    state = remove_parallel_prefix(state)
    classifier = HubClassifier(hub, name, class_count or 2, input_size)
    head_names = source.get_head_names(classifier.net)
    if class_count is None:
        if not (stored_count := get_class_count(state, head_names)):
            raise InputError(
                f"the weights have no classification head ({', '.join(head_names)}) for {hub}:{name}; "
                "check --classifier, or train a head with l0defense train --weights"
            )
        classifier = HubClassifier(hub, name, stored_count, input_size)
    if classifier.input_size:
        state = dict(source.resize_position_embedding(classifier.net, state))
    load_weights(classifier.net, state, head_names)
    return classifier
