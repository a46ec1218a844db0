"""Classifiers, and checkpoints of whole defended models."""

from l0defense.models.architectures import Normalize
from l0defense.models.building import build_classifier, build_defence, build_defended_model
from l0defense.models.checkpoint import list_shipped_models, load, save
from l0defense.utils.registry import CLASSIFIERS, register_classifier, register_defence, register_module

__all__ = [
    "CLASSIFIERS",
    "Normalize",
    "build_classifier",
    "build_defence",
    "build_defended_model",
    "list_shipped_models",
    "load",
    "register_classifier",
    "register_defence",
    "register_module",
    "save",
]
