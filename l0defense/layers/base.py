"""The base class that marks a module as an input defence."""

import inspect
from typing import Any

from torch import Tensor, nn


class Defence(nn.Module):
    """A layer that maps an image to a preprocessed image of the same shape.

    ``evaluate`` finds these layers in a model, and attacks it with and without them.

    Shape:
        - Input: ``(N, C, *spatial)`` or ``(C, *spatial)``.
        - Output: the shape and dtype of the input.
    """

    def get_settings(self) -> dict[str, Any]:
        """Return the constructor arguments that rebuild this layer."""
        names = [
            name for name in inspect.signature(type(self)).parameters if name != "generator" and hasattr(self, name)
        ]
        values = {name: getattr(self, name) for name in names}
        return {name: value.tolist() if isinstance(value, Tensor) else value for name, value in values.items()}

    def extra_repr(self) -> str:
        parameters = inspect.signature(type(self)).parameters
        non_default = [
            (name, value) for name, value in self.get_settings().items() if value != parameters[name].default
        ]
        return ", ".join(f"{name}={value!r}" for name, value in non_default)
