"""The forms in which a classifier may return its logits."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from l0defense.utils.errors import InputError

_RESHAPING_NODES = ("View", "UnsafeView", "Squeeze", "Unsqueeze", "Reshape", "Select", "Slice", "Clone", "ToCopy")


def _is_sigmoid_output(output: Tensor) -> bool:
    """Whether autograd recorded a sigmoid as the last operation that changed the values."""
    node = None if torch.compiler.is_compiling() else output.grad_fn
    while node is not None and node.name().startswith(_RESHAPING_NODES):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith("Sigmoid")


def _describe_output(output: Any) -> str:
    if isinstance(output, Tensor):
        return f"shape {tuple(output.shape)} ({output.dtype})"
    return f"a {type(output).__name__}" + (f" with the keys {list(output)}" if isinstance(output, Mapping) else "")


def compute_logits(classifier: Callable[[Tensor], Any], images: Tensor) -> Tensor:
    """Call ``classifier`` on a batch, and return ``(N, classes)`` logits.

    The output is a tensor, or has one as its attribute or key ``logits``. A single logit ``z`` for each image becomes
    ``(-z / 2, z / 2)``, whose softmax is ``(1 - sigmoid(z), sigmoid(z))``.

    >>> compute_logits(lambda x: {"logits": x.sum(1)}, torch.tensor([[1.0, 3.0]]))
    tensor([[-2.,  2.]])
    """
    output = logits = classifier(images)
    if not isinstance(output, Tensor):
        logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if isinstance(logits, Tensor) and logits.ndim < 2 and logits.is_floating_point():
        logits = logits[:, None] if logits.shape == images.shape[:1] else logits.reshape(1, -1)  # After squeeze().
    if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[0] != images.shape[0]:
        raise InputError(
            f"the classifier returns {_describe_output(output if logits is None else logits)} for a batch of "
            f"{len(images)}; it must return (N, classes) logits or one logit for each image, as a tensor or under "
            "the name 'logits'"
        )
    if logits.shape[1] > 1:
        return logits
    if not logits.is_floating_point() or _is_sigmoid_output(logits):
        raise InputError(
            "the classifier returns one sigmoid probability or class index for each image; return the logit, which is "
            "positive for class 1"
        )
    return torch.cat([-logits, logits], 1) / 2
