"""The names under which checkpoints, ``--defence`` and ``--classifier`` refer to code."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from l0defense.utils.errors import InputError, InputTypeError

type ClassifierBuilder = Callable[[Sequence[int], int], nn.Module]

MODULES: dict[str, type[nn.Module]] = {}
DEFENCES: dict[str, type[nn.Module]] = {}
CLASSIFIERS: dict[str, ClassifierBuilder] = {}


def _add_entry(registry: dict[str, Any], name: str, entry: Any) -> None:
    """A Python module may replace its own entry, as a notebook cell that runs twice does."""
    if (owner := registry.get(name, entry).__module__) != entry.__module__:
        raise InputError(f"name={name!r} is already registered by {owner}; choose another name")
    registry[name] = entry


def register_module[T: type[nn.Module]](module_class: T) -> T:
    """Class decorator: checkpoints store instances by class name and constructor arguments.

    Each constructor argument must be an attribute of the same name, or be returned by a ``get_settings()`` method.
    Its value must be a child module or serializable as JSON.
    """
    if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
        raise InputTypeError(f"module_class={module_class!r} must be a subclass of nn.Module")
    _add_entry(MODULES, module_class.__name__, module_class)
    return module_class


def register_defence[T: type[nn.Module]](defence_class: T) -> T:
    """Class decorator: :func:`register_module`, and ``--defence`` accepts the class name.

    The class is a ``Defence`` layer, or a ``ClassifierWrapper`` with a constructor argument ``classifier``.
    """
    DEFENCES[defence_class.__name__] = register_module(defence_class)
    return defence_class


def register_classifier[T: ClassifierBuilder](name: str) -> Callable[[T], T]:
    """Decorator for ``builder(image_shape, class_count)``: ``--classifier`` accepts ``name``."""
    if not isinstance(name, str) or ":" in name:
        raise InputError(f'name={name!r} must be a string without a colon, as in @register_classifier("my-cnn")')

    def register(builder: T) -> T:
        _add_entry(CLASSIFIERS, name, builder)
        return builder

    return register
