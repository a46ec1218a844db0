"""Compressive-sensing defences against sparse and patch attacks.

Names load on first use, so that the command line responds before torch is imported.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from l0defense import attacks as attacks
    from l0defense.certification import *  # noqa: F403
    from l0defense.deployment import export_onnx as export_onnx
    from l0defense.evaluation import certify as certify
    from l0defense.evaluation import evaluate as evaluate
    from l0defense.layers import *  # noqa: F403
    from l0defense.models import Normalize as Normalize
    from l0defense.models import load as load
    from l0defense.models import register_classifier as register_classifier
    from l0defense.models import register_defence as register_defence
    from l0defense.models import register_module as register_module
    from l0defense.models import save as save

__version__ = "0.5.0"

# Every class that these packages export is exported here, and registered if it is a defence.
_DEFENCE_PACKAGES = ("layers", "certification")
# The package that defines each other exported name.
_EXPORTS = {
    "Normalize": "models",
    "certify": "evaluation",
    "evaluate": "evaluation",
    "export_onnx": "deployment",
    "load": "models",
    "register_classifier": "models",
    "register_defence": "models",
    "register_module": "models",
    "save": "models",
}


def _list_packages() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]  # noqa: F405


def _collect_classes() -> dict[str, type]:
    namespaces = [vars(importlib.import_module(f"{__name__}.{package}")) for package in _DEFENCE_PACKAGES]
    return {name: value for namespace in namespaces for name, value in namespace.items() if isinstance(value, type)}


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return [*_collect_classes(), *_EXPORTS]
    if name in _EXPORTS:
        return getattr(importlib.import_module(f"{__name__}.{_EXPORTS[name]}"), name)
    if name[:1].isupper() and name in (classes := _collect_classes()):
        return classes[name]
    if name in _list_packages():
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), *_list_packages()]
