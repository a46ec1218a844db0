"""Optimizers and the learning-rate schedule."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer, RMSprop
from torch.optim.lr_scheduler import LambdaLR

from l0defense.models.state_dicts import find_last_layer

if TYPE_CHECKING:
    from l0defense.training.config import Recipe

WARMUP_FRACTION, DECAY_FRACTION = 0.05, 0.6
MUON_MOMENTUM = 0.95
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)


def _compute_newton_schulz_factor(gram: Tensor) -> Tensor:
    """The left factor of one Newton-Schulz iteration on a matrix with Gram matrix ``gram``."""
    constant, linear, quadratic = NEWTON_SCHULZ_COEFFICIENTS
    factor = torch.addmm(gram, gram, gram, beta=linear, alpha=quadratic)
    factor.diagonal().add_(constant)
    return factor


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """``matrix`` with its singular values mapped close to 1. The iteration runs on the smaller Gram matrix."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    gram = matrix @ matrix.T
    product = factor = _compute_newton_schulz_factor(gram)
    for _ in range(4):
        gram = factor @ gram @ factor
        factor = _compute_newton_schulz_factor(gram)
        product = factor @ product
    return product @ matrix


class Muon(Optimizer):
    """Orthogonalised Nesterov momentum (Jordan et al. 2024), scaled to AdamW's learning rates (Liu et al. 2025).

    ``torch.optim.Muon`` rejects convolution weights, and computes in bfloat16, which most CPUs emulate.
    A bias is treated as a matrix of one row, without weight decay.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float = 1e-3, weight_decay: float = 0.0) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if not self.state[parameter]:
                    self.state[parameter]["momentum"] = torch.zeros_like(parameter)
                momentum = self.state[parameter]["momentum"].lerp_(parameter.grad, 1 - MUON_MOMENTUM)
                direction = parameter.grad.lerp(momentum, MUON_MOMENTUM)
                if parameter.ndim > 1:
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    update = orthogonalize_matrix(direction.flatten(1))
                else:
                    update = direction.view(1, -1) / direction.norm().clamp(min=1e-12)
                parameter.sub_(update.reshape(parameter.shape), alpha=0.2 * group["lr"] * max(update.shape) ** 0.5)


OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "adamw": partial(AdamW, fused=True),
    "muon": Muon,
    "rmsprop": partial(RMSprop, alpha=0.9),
    "sgd": partial(SGD, momentum=0.9, nesterov=True),
}


def create_optimizer(model: nn.Module, recipe: "Recipe") -> Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [{"params": parameters}]
    if recipe.head_learning_rate is not None:
        head = {parameter for name in find_last_layer(model) for parameter in model.get_submodule(name).parameters()}
        groups = [
            {"params": [parameter for parameter in parameters if parameter not in head]},
            {"params": [parameter for parameter in parameters if parameter in head], "lr": recipe.head_learning_rate},
        ]
    return OPTIMIZERS[recipe.optimizer](groups, lr=recipe.learning_rate, weight_decay=recipe.weight_decay)


def compute_progress(step: int, total_steps: int) -> float:
    """The completed fraction of the run at the midpoint of ``step``."""
    return (step + 0.5) / total_steps


def create_scheduler(optimizer: Optimizer, total_steps: int, first_step: int = 0) -> LambdaLR:
    """Linear warm-up, a constant learning rate, then linear decay to 0. A resumed run starts at ``first_step``."""

    def compute_multiplier(step_offset: int) -> float:
        progress = compute_progress(first_step + step_offset, total_steps)
        return max(0, min(progress / WARMUP_FRACTION, 1, (1 - progress) / DECAY_FRACTION))

    return LambdaLR(optimizer, compute_multiplier)
