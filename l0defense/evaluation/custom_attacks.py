"""The caller's own attacks, as the last stages of a cascade."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import foolbox
import torch
from torch import Tensor, nn

from l0defense.attacks.distance import L0Distance
from l0defense.attacks.window import WindowDistance
from l0defense.evaluation.model_under_attack import ModelUnderAttack, QueryCounter
from l0defense.evaluation.results import BLACK_BOX
from l0defense.evaluation.stages import Stage
from l0defense.threats import Threat
from l0defense.utils.errors import InputError, InputTypeError
from l0defense.utils.validation import format_shape

type CustomAttack = foolbox.Attack | Callable[..., Any]
type CustomAttacks = CustomAttack | Sequence[CustomAttack] | Mapping[str, CustomAttack]

_LP_NORMS = {0: ("pixel", "value"), 2: ("l2",), torch.inf: ("linf",)}


class _CountedModule(nn.Module):
    """A ``QueryCounter`` as a module with the model's parameters, which torchattacks and ART require."""

    def __init__(self, counter: QueryCounter) -> None:
        super().__init__()
        self.counter, self.module, self.training = counter, counter.model.defended.module, False

    def train(self, mode: bool = True) -> "_CountedModule":
        """The model stays in eval mode, whatever the attack requests."""
        return self

    def forward(self, images: Tensor) -> Tensor:
        return self.counter(images)


class _FunctionAttack:
    """Gives ``function(model, images, labels, budget)`` the ``run`` method of a foolbox attack."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def run(self, model: QueryCounter, images: Tensor, criterion: Any, epsilon: float) -> Tensor:
        if isinstance(criterion, foolbox.TargetedMisclassification):
            result = self.function(_CountedModule(model), images, criterion.target_classes.raw, epsilon, targeted=True)
        else:
            result = self.function(_CountedModule(model), images, criterion.labels.raw, epsilon)
        result = torch.as_tensor(result, device=images.device)
        if result.shape != images.shape:
            raise InputError(f"the result has shape {format_shape(result.shape)}, not {format_shape(images.shape)}")
        return result


def _get_norms(distance: Any) -> Sequence[str]:
    """The threat norms that a foolbox distance measures."""
    if isinstance(distance, L0Distance):
        return ("patch",) if isinstance(distance, WindowDistance) else (distance.unit,)
    return _LP_NORMS.get(getattr(distance, "p", -1), ())


def _check_function(name: str, function: Any, norms: set[str], targeted: bool) -> None:
    parameters = "model, images, labels, budget" + ", targeted=False" * targeted
    try:
        if isinstance(function, type):
            raise TypeError
        inspect.signature(function).bind(None, None, None, None, **({"targeted": True} if targeted else {}))
    except TypeError:
        raise InputTypeError(
            f"the attack {name} must be an instance of a foolbox attack, or a function of ({parameters})"
        ) from None
    if len(norms) > 1:
        raise InputError(
            f"the attack {name} is a function, so its budget could be any of {', '.join(sorted(norms))}; "
            "evaluate one kind of threat at a time"
        )


def build_custom_stages(
    attacks: CustomAttacks, threats: Sequence[Threat], model: ModelUnderAttack, targeted: bool
) -> dict[str, list[Stage]]:
    """The stages for each norm of ``threats``. A foolbox attack applies to the norm of its ``distance``."""
    named: list[tuple[str, Any]]
    if isinstance(attacks, Mapping):
        named = list(attacks.items())
    else:
        items = attacks if isinstance(attacks, list | tuple) else [attacks]
        named = [(getattr(attack, "__name__", type(attack).__name__), attack) for attack in items]
    stages: dict[str, list[Stage]] = {threat.norm: [] for threat in threats}
    mode, names = model.resolve_mode("exact") or BLACK_BOX, [name for name, _ in named]
    for index, (name, attack) in enumerate(named):
        norms = set(stages)
        if isinstance(attack, foolbox.attacks.base.AttackWithDistance):
            if not (norms := norms & set(_get_norms(attack.distance))):
                raise InputError(
                    f"the attack {name} measures {attack.distance!r}, and the threats are "
                    f"{', '.join(map(str, threats))}; give a budget in the attack's norm"
                )
        else:
            _check_function(name, attack, norms, targeted)
            attack = _FunctionAttack(attack)
        label = f"{name}, custom attack" + f" {index + 1}" * (names.count(name) > 1)
        for norm in norms:
            stages[norm].append(Stage(label, attack, mode, 0, is_custom=True))
    return stages
