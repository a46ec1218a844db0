"""A model's structure as JSON data, and back. A description can name only registered classes."""

import inspect
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

from torch import nn

from l0defense import certification, layers
from l0defense.layers.thermometer import Cells, Thermometer
from l0defense.models.limits import check_argument_limits
from l0defense.protocols import ClassifierWrapper
from l0defense.utils.errors import InputError
from l0defense.utils.modules import has_hooks
from l0defense.utils.registry import MODULES, register_defence, register_module
from l0defense.utils.validation import validate_choice

EXTERNAL = "external"
_UNSTORED_ARGUMENTS = ("device", "dtype", "args", "kwargs", "pretrained", "generator")
_TORCH_MODULES = (
    "AdaptiveAvgPool2d AvgPool2d BatchNorm1d BatchNorm2d Conv1d Conv2d Conv3d Dropout Dropout2d Flatten GELU "
    "GroupNorm Identity LayerNorm LeakyReLU Linear MaxPool2d ReLU Sequential SiLU Tanh"
)


@runtime_checkable
class Configurable(Protocol):
    """A module whose constructor arguments are not all attributes of the same name."""

    def get_settings(self) -> dict[str, Any]:
        """The constructor arguments that rebuild this module."""


def _register_builtin_modules() -> None:
    """Exporting a defence from ``l0defense.layers`` or ``l0defense.certification`` is its registration."""
    for module_class in (Cells, Thermometer, *(getattr(nn, name) for name in _TORCH_MODULES.split())):
        register_module(module_class)
    for exported in (*vars(layers).values(), *vars(certification).values()):
        is_subclass = isinstance(exported, type) and exported is not layers.Defence
        if is_subclass and issubclass(exported, (layers.Defence, ClassifierWrapper)):
            register_defence(exported)


_register_builtin_modules()


def _get_parameters(module_class: type[nn.Module]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(module_class).parameters
    return {name: parameter for name, parameter in parameters.items() if name not in _UNSTORED_ARGUMENTS}


def _get_arguments(module: nn.Module) -> dict[str, Any]:
    parameters = _get_parameters(type(module))
    if isinstance(module, Configurable):
        return {name: child for name, child in module.named_children() if name in parameters} | module.get_settings()
    try:
        values = {name: getattr(module, name) for name in parameters}
    except AttributeError as error:
        raise InputError(
            f"cannot describe {type(module).__name__}: {error}; store each constructor argument as an attribute "
            "of the same name, or define get_settings()"
        ) from error
    if "bias" in values and not isinstance(values["bias"], int | float):  # torch.nn stores a Parameter or None.
        values["bias"] = values["bias"] is not None
    if not type(module).__module__.startswith(("torch.", "l0defense.models.")):
        return values
    # Omitting defaults keeps a file readable by versions that lack a newer argument.
    return {name: value for name, value in values.items() if value != parameters[name].default}


def list_hooked_modules(model: nn.Module) -> list[str]:
    """The names of the submodules for which :func:`has_hooks` is true. The root's name is empty."""
    return [name for name, module in model.named_modules() if has_hooks(module)]


def _describe_external(module: nn.Module) -> dict[str, Any]:
    hooked_names = list_hooked_modules(module)
    return {"type": EXTERNAL, "hooks": hooked_names} if hooked_names else {"type": EXTERNAL}


def _describe_registered(module: nn.Module, allow_external: bool = False) -> dict[str, Any] | None:
    """None if ``module`` needs code that is not registered. Only with ``allow_external`` may a child need it."""
    if MODULES.get(type(module).__name__) is not type(module) or has_hooks(module):
        return None
    description: dict[str, Any] = {"type": type(module).__name__}
    children: dict[str, nn.Module]
    if isinstance(module, nn.Sequential) and not _get_parameters(type(module)):
        # named_children would omit a module that appears twice.
        children = {name: child for name, child in module._modules.items() if child is not None}
    else:
        arguments = _get_arguments(module)
        children = {name: value for name, value in arguments.items() if isinstance(value, nn.Module)}
        description["arguments"] = {name: value for name, value in arguments.items() if name not in children}
        if any(list_hooked_modules(child) for name, child in module.named_children() if name not in children):
            return None
        if not children:
            return description
    description["children"] = []
    for name, child in children.items():
        node = _describe_registered(child)
        if node is None and not (allow_external or isinstance(module, ClassifierWrapper)):
            return None
        description["children"].append([name, node or _describe_external(child)])
    return description


def describe_model(model: nn.Module) -> dict[str, Any]:
    """The structure of ``model``.

    A child of a top-level ``Sequential`` or of a ``ClassifierWrapper`` is "external" if it contains an unregistered
    class or a hook.
    """
    return _describe_registered(model, allow_external=type(model) is nn.Sequential) or _describe_external(model)


def iterate_nodes(description: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each node of ``description``, parents first, with its submodule's name."""
    yield path, description
    for name, child in description.get("children", ()):
        yield from iterate_nodes(child, f"{path}.{name}" if path else name)


def create_module(type_name: str, arguments: Mapping[str, Any]) -> nn.Module:
    """An instance of the class that is registered as ``type_name``."""
    module_class = MODULES[type_name]
    parameters = _get_parameters(module_class)
    for name in arguments:
        validate_choice(f"an option of {type_name}", name, parameters)
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise InputError(f"{type_name} needs the option {name!r}")
    check_argument_limits(type_name, arguments)
    return module_class(**{name: tuple(v) if isinstance(v, list) else v for name, v in arguments.items()})


def build_module(description: Mapping[str, Any], external_modules: Iterator[nn.Module]) -> nn.Module:
    """The inverse of :func:`describe_model`. External nodes take the next item of ``external_modules``."""
    type_name = description["type"]
    if type_name == EXTERNAL:
        return next(external_modules)
    if type_name not in MODULES:
        raise InputError(
            f"layer type={type_name!r} is unknown; upgrade l0defense, or import the file that registers the class "
            "(on the command line, --import FILE.py)"
        )
    children = OrderedDict(
        (name, build_module(child, external_modules)) for name, child in description.get("children", ())
    )
    if issubclass(MODULES[type_name], nn.Sequential) and "arguments" not in description:
        return MODULES[type_name](children)
    return create_module(type_name, {**description.get("arguments", {}), **children})
