"""Checkpoints: safetensors files whose metadata describes the model. Loading one runs no code from it."""

from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from l0defense.models.description import (
    EXTERNAL,
    build_module,
    describe_model,
    iterate_nodes,
    list_hooked_modules,
)
from l0defense.models.limits import MAX_MODULE_COUNT, AllocationLimit
from l0defense.utils.errors import InputError, MissingExtraError, format_error
from l0defense.utils.files import PathLike, check_overwrite
from l0defense.utils.modules import has_hooks
from l0defense.utils.range_guard import guard_input_range
from l0defense.utils.registry import MODULES
from l0defense.utils.tensor_files import read_tensors, write_tensors


class UnusedClassifierError(InputError):
    """``load`` received a ``classifier`` that is no part of the checkpoint."""


def list_shipped_models() -> dict[str, Path]:
    """The checkpoints that come with the package, by name."""
    return {path.stem: path for path in sorted(Path(__file__).with_name("weights").glob("*.safetensors"))}


def get_metadata(model: nn.Module) -> Mapping[str, Any]:
    """``model.metadata``, or an empty mapping. The caller's own class may use that name for something else."""
    metadata = getattr(model, "metadata", {})
    return metadata if isinstance(metadata, Mapping) else {}


def convert_to_channels_last(model: nn.Module) -> None:
    """Make the convolutions of torch's and this library's classes channels-last, which is faster on a CPU.

    A user's own classes and those of transformers are skipped, because their code may call ``view`` on activations.
    """
    if any(type(module).__module__.startswith("transformers.") for module in model.modules()):
        return
    nodes = [node for _, node in iterate_nodes(describe_model(model))]
    if all(MODULES.get(node["type"], object).__module__.startswith(("torch.", "l0defense.")) for node in nodes):
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _get_nonpersistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict()
    return {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name not in state}


def _list_external_nodes(description: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    nodes = list(islice(iterate_nodes(description), MAX_MODULE_COUNT + 1))
    if len(nodes) > MAX_MODULE_COUNT:
        raise InputError(f"the model has more than {MAX_MODULE_COUNT} modules, which is the limit")
    return {name: node for name, node in nodes if node["type"] == EXTERNAL}


def _rebuild_model(
    description: Mapping[str, Any], tensors: Mapping[str, Tensor], external_modules: Sequence[nn.Module]
) -> nn.Module:
    # Constructors draw initial weights, which must not advance the caller's generator.
    with torch.random.fork_rng([]), AllocationLimit(sum(tensor.nbytes for tensor in tensors.values())):
        return build_module(description, iter(external_modules))


def _get_structure(model: nn.Module) -> dict[str, Any]:
    types = {name: type(module) for name, module in model.named_modules(remove_duplicate=False)}
    return types | {name: value.shape for name, value in model.named_parameters(remove_duplicate=False)}


def _check_same_structure(model: nn.Module, rebuilt: nn.Module) -> None:
    actual, expected = _get_structure(model), _get_structure(rebuilt)
    for name in actual | expected:
        if actual.get(name) != expected.get(name):
            raise InputError(
                f"cannot save the model: {name!r} is {actual.get(name)}, but its parent's constructor builds "
                f"{expected.get(name)}; wrap the modified module in a class of your own"
            )


def _find_changed_buffers(model: nn.Module, rebuilt: nn.Module) -> dict[str, Tensor]:
    """The non-persistent buffers that constructors do not reproduce, as after ``model.half()``."""
    rebuilt_buffers, changed = _get_nonpersistent_buffers(rebuilt), {}
    for name, buffer in _get_nonpersistent_buffers(model).items():
        expected = rebuilt_buffers.get(name)
        is_cast = buffer.is_floating_point() and buffer.dtype != torch.float32
        if expected is not None and (is_cast or not torch.equal(buffer.cpu(), expected.cpu())):
            changed[name] = buffer
    return changed


def save(model: nn.Module, path: PathLike, *, overwrite: bool = False) -> None:
    """Write ``model``, its structure and its ``metadata`` attribute, if it has one, in one atomic step.

    Raises ``InputError``, and names the submodule, if :func:`load` could not reproduce the model.
    """
    check_overwrite(path, overwrite)
    if has_hooks(model) and type(model) in MODULES.values():
        raise InputError(
            f"cannot save the forward hook of the top-level {type(model).__name__}, because a checkpoint holds no "
            "code; remove the hook, or replace it with a layer such as l0defense.models.Normalize"
        )
    description, state = describe_model(model), model.state_dict()
    rebuilt = _rebuild_model(description, state, [*map(model.get_submodule, _list_external_nodes(description))])
    _check_same_structure(model, rebuilt)
    buffers = _find_changed_buffers(model, rebuilt)
    header = {"model": description, "buffers": list(buffers), "metadata": getattr(model, "metadata", {})}
    write_tensors(path, "model", {**state, **buffers}, header)


def _check_external_modules(nodes: Mapping[str, Mapping[str, Any]], modules: Sequence[nn.Module]) -> None:
    if len(modules) < len(nodes):
        raise InputError(
            f"it holds weights for your own modules {list(nodes)}, but never their code or hooks; "
            "build them and pass them as load(path, classifier=...) or --classifier"
        )
    for node, module in zip(nodes.values(), modules, strict=False):
        if missing := set(node.get("hooks", ())) - set(list_hooked_modules(module)):
            raise InputError(f"classifier lacks the forward hooks that were on {sorted(missing)}; register them first")


def _load_tensors(model: nn.Module, tensors: dict[str, Tensor], buffer_names: Sequence[str] | None) -> None:
    buffers = {name: tensors.pop(name) for name in buffer_names or ()}
    model.load_state_dict(tensors, assign=True)
    dtypes = {parameter.dtype for parameter in model.parameters()}
    if buffer_names is None and len(dtypes) == 1 and dtypes != {torch.float32}:  # Up to 0.4.0, files list no buffers.
        model.to(dtypes.pop())
    for name, buffer in buffers.items():
        model.get_buffer(name)  # Raises for a name that is not a buffer.
        parent_name, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(parent_name), attribute, buffer)


def load(name_or_path: PathLike, *, classifier: nn.Module | Sequence[nn.Module] = ()) -> Any:
    """A shipped or saved model, in eval mode. With a defence layer, ``model[0]`` is that and ``model[1:]`` the rest.

    ``model.metadata`` has the class names, image shape, preprocessing and training settings, where known.
    If the model contains unregistered classes, pass those modules as ``classifier``; they receive the weights.
    """
    path = list_shipped_models().get(str(name_or_path), Path(name_or_path).expanduser())
    if not path.is_file():
        raise FileNotFoundError(
            f"no checkpoint at {name_or_path}; name a file, or one of {', '.join(list_shipped_models())}"
        )
    tensors, header = read_tensors(path, "model")
    modules = [classifier] if isinstance(classifier, nn.Module) else list(classifier)
    try:
        external_nodes = _list_external_nodes(header["model"])
        _check_external_modules(external_nodes, modules)
        model = _rebuild_model(header["model"], tensors, modules)
        _load_tensors(model, tensors, header.get("buffers"))
        model.metadata = header["metadata"]
        convert_to_channels_last(model)
    except MissingExtraError:
        raise
    except Exception as error:  # A malformed header reaches constructors, which raise any type.
        raise InputError(f"cannot load {path}: {format_error(error)}") from error
    for module in modules[len(external_nodes) :]:
        # A classifier of registered classes is stored whole, so passing it again is redundant but consistent.
        description = describe_model(module)
        if description["type"] == EXTERNAL or description not in map(describe_model, model.modules()):
            raise UnusedClassifierError(
                f"{name_or_path} holds another classifier than the given {type(module).__name__}; "
                "omit classifier (--classifier), or name the checkpoint that was trained with it"
            )
    if "image_shape" in get_metadata(model):  # train records it, and trains on images in [0, 1].
        guard_input_range(model)
    return model.eval()
