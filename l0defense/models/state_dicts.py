"""Bare ``state_dict`` files, whose last layer may have another number of classes than the classifier."""

from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from l0defense.utils.errors import InputError, format_error
from l0defense.utils.files import PathLike


def read_state_dict(path: PathLike) -> dict[str, Tensor]:
    """The tensors of a safetensors file, or of a ``torch.save`` file, which is read without running its code."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"no weights at {path}; name a file that holds a state_dict")
    try:
        state = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # Each reader has its own error types for a foreign file.
        raise InputError(
            f"cannot read {path} as a state_dict ({type(error).__name__}); save model.state_dict()"
        ) from error
    if isinstance(state, Mapping):  # The training scripts of timm and torchvision nest it under these keys.
        state = next((state[key] for key in ("state_dict", "model") if isinstance(state.get(key), Mapping)), state)
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise InputError(f"{path} holds a {type(state).__name__} that is not a state_dict; save model.state_dict()")
    return dict(state)


def remove_parallel_prefix(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """``state`` without the key prefix that ``DistributedDataParallel`` adds."""
    return {key.removeprefix("module."): value for key, value in state.items()}


def find_last_layer(classifier: nn.Module) -> list[str]:
    """The name of the last linear or convolutional layer, in a list that is empty if there is none."""
    return [name for name, module in classifier.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)][-1:]


def get_class_count(state: Mapping[str, Tensor], head_names: Collection[str]) -> int | None:
    """The number of outputs of the head in ``state``, or None if it has no head."""
    return next((len(state[key]) for name in head_names if (key := f"{name}.weight") in state), None)


def load_weights(classifier: nn.Module, state: Mapping[str, Tensor], head_names: Collection[str] = ()) -> None:
    """Load ``state`` strictly, except that the layers in ``head_names`` keep their weights if it does not fit them."""
    initial_state = classifier.state_dict()
    if not any(key.startswith("module.") for key in initial_state):
        state = remove_parallel_prefix(state)
    if get_class_count(state, head_names) != get_class_count(initial_state, head_names):
        prefixes = tuple(f"{name}." for name in head_names)
        state = {**state, **{key: value for key, value in initial_state.items() if key.startswith(prefixes)}}
    try:
        classifier.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(f"the weights do not fit the classifier: {format_error(error)}") from error
