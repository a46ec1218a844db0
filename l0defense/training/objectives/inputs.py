"""The module that ``Recipe.inputs`` selects for training."""

from typing import Protocol, runtime_checkable

from torch import Tensor, nn

from l0defense.layers import Compress
from l0defense.layers.base import Defence
from l0defense.models.defended import split_input_defence
from l0defense.utils.errors import InputError


@runtime_checkable
class TrainingForward(Protocol):
    """A model whose ``forward`` has no gradient, and that is trained through another method."""

    def forward_training(self, images: Tensor) -> Tensor:
        """Differentiable logits."""


class _TrainingForwardAdapter(nn.Module):
    def __init__(self, model: TrainingForward) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model.forward_training(images)


def _use_training_forward(model: nn.Module) -> nn.Module:
    """``model``, with ``forward_training`` in place of its ``forward`` or that of its last layer, if defined."""
    if isinstance(model, TrainingForward):
        return _TrainingForwardAdapter(model)
    if isinstance(model, nn.Sequential) and (last := _use_training_forward(model[-1])) is not model[-1]:
        return nn.Sequential(*list(model)[:-1], last)
    return model


def select_training_model(model: nn.Module, inputs: str) -> nn.Module:
    """The classifier of ``model`` behind the preprocessing that ``inputs`` names. The parameters are shared."""
    if inputs == "defended":
        return _use_training_forward(model)
    defence, classifier = split_input_defence(model)
    if defence is None:
        raise InputError(f"inputs={inputs!r} needs an nn.Sequential that starts with the defence; or choose 'defended'")
    if inputs == "plain":
        return classifier
    settings = defence.get_settings() if isinstance(defence, Defence) else {}
    if "k" not in settings:
        raise InputError(f"inputs='compressed' takes k from the defence, and {defence} has none; choose 'defended'")
    options = {name: settings[name] for name in ("k", "transform", "dims", "block") if name in settings}
    return nn.Sequential(Compress(**options), classifier)
