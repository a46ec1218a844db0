"""A range check that survives export to ONNX, which has no assertions."""

from torch import Tensor, nn

from l0defense.utils.tracing import is_traced


def assert_unit_range_in_graph(x: Tensor) -> Tensor:
    """``x``, computed through an index that is out of bounds unless ``x`` is in [0, 1], so that the runtime raises.

    NaN outputs would not do: ReLU, pooling and ``Repair`` remove NaN, and ``argmax`` turns it into class 0.
    """
    is_in_range = ((x.detach() - 0.5).abs() <= 0.501).all()  # A maximum need not propagate NaN in ONNX.
    index = (~is_in_range).long()[None]
    return x / x.new_ones(1).index_select(0, index)


def check_traced_input(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The forward pre-hook of :func:`guard_input_range`."""
    return (assert_unit_range_in_graph(inputs[0]), *inputs[1:]) if inputs and is_traced() else inputs


def guard_input_range[T: nn.Module](model: T) -> T:
    """Make graphs that are exported from ``model`` fail on images outside [0, 1]. Calls in Python are unchanged."""
    if check_traced_input not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(check_traced_input)
    return model


def remove_input_guards(model: nn.Module) -> None:
    """Undo :func:`guard_input_range` on ``model`` and all its submodules."""
    for hooks in (module._forward_pre_hooks for module in model.modules()):
        for key in [key for key, hook in hooks.items() if hook is check_traced_input]:
            del hooks[key]
