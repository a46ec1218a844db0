"""The speed of the attacks."""

import time
from collections.abc import Callable
from typing import Any

import foolbox
import torch
from torch import nn

import l0defense as l0
from benchmarks.harness import benchmark_functions, format_duration, print_markdown, time_call
from l0defense import attacks
from l0defense.data import SAMPLE, open_images


def benchmark_jsma(device: torch.device) -> None:
    """All three get the same targets. A result counts as a success only within the 30 pixels."""
    from art.attacks.evasion import SaliencyMapMethod
    from art.estimators.classification import PyTorchClassifier

    net, data = l0.load("fashion-mnist-iht")[1].to(device), open_images(SAMPLE, "test")
    x, targets = data[:100].to(device), ((data.labels[:100] + torch.randint(1, 10, (100,))) % 10).to(device)
    art = SaliencyMapMethod(
        PyTorchClassifier(net, nn.CrossEntropyLoss(), (1, 28, 28), 10, clip_values=(0, 1)), 1.0, 30 / 784, 100, False
    )
    fmodel = foolbox.PyTorchModel(net, (0, 1), device)
    implementations: dict[str, Callable[[], Any]] = {
        "l0defense": lambda: attacks.JSMA()(fmodel, x, foolbox.TargetedMisclassification(targets), epsilons=30)[1],
        "ART": lambda: art.generate(x.cpu().numpy(), torch.eye(10)[targets.cpu()].numpy()),
    }
    try:
        import torchattacks

        peer = torchattacks.JSMA(net, theta=1.0, gamma=30 / 784)
        peer.set_mode_targeted_by_label(quiet=True)
        implementations["torchattacks"] = lambda: peer(x, targets)
    except ImportError:
        print("To include torchattacks: pip install --no-deps torchattacks")
    rows, times = [], {}
    implementations["l0defense"]()
    for name, attack in implementations.items():
        start_time = time.perf_counter()
        perturbed = torch.as_tensor(attack(), device=device)
        times[name], changes = time.perf_counter() - start_time, (perturbed != x).flatten(1).sum(1)
        successes = (net(perturbed).argmax(1) == targets) & (changes <= 30)
        rows.append(
            [
                name,
                format_duration(times[name] / 100),
                f"{times[name] / times['l0defense']:.1f}x",
                f"{successes.float().mean():.0%}",
                str(int(changes.max())),
            ]
        )
    print_markdown(
        "JSMA, 100 images, 30 pixels",
        ["Library", "Per image", "Time against ours", "Target reached", "Most pixels"],
        rows,
    )


class _TimedModel(foolbox.Model):
    """Adds up the time inside the model, forward and backward."""

    bounds = foolbox.types.Bounds(0, 1)

    def __init__(self, model: nn.Module) -> None:
        self.model, self.seconds, self.calls = model, 0.0, 0

    def _add_clock_reading(self, sign: int) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds += sign * time.perf_counter()

    def __call__(self, inputs: Any) -> Any:
        x, self.calls = inputs.view_as(inputs), self.calls + 1
        self._add_clock_reading(-1)
        logits = self.model(x)
        self._add_clock_reading(1)
        if logits.requires_grad:
            logits.register_hook(lambda _: self._add_clock_reading(-1))
            x.register_hook(lambda _: self._add_clock_reading(1))
        return logits


def benchmark_overheads(device: torch.device) -> None:
    data, model = open_images(SAMPLE, "test"), l0.load("fashion-mnist-iht").to(device)
    x, labels, rows = data[:].to(device), data.labels.to(device), []
    benchmark_functions({"warm-up": lambda: model(x.clone().requires_grad_()).sum().backward()}, turns=1)
    implementations: list[Any] = [
        attacks.SparseRS(queries=300),
        attacks.ClusterSearch(queries=300),
        attacks.SparsePGD(steps=50),
    ]
    implementations += [
        attacks.GreedyCorners(),
        attacks.JSMA(),
        attacks.SigmaZero(steps=50),
        attacks.L0FMN(steps=50),
        attacks.CarliniWagnerL0(steps=5),
        attacks.PatchPGD(steps=50),
    ]
    for attack in implementations:
        timed, budget = (
            _TimedModel(model),
            "early_stop" if isinstance(attack, attacks.base.MinimalAttack) else "epsilon",
        )
        total = time_call(lambda: attack.run(timed, x, labels, **{budget: 12}))  # noqa: B023
        rows.append(
            [type(attack).__name__, str(timed.calls), format_duration(total), f"{1 - timed.seconds / total:.0%}"]
        )
    print_markdown(
        "Attacks on fashion-mnist-iht, 200 images, 12 pixels", ["Attack", "Steps", "Time", "Outside the model"], rows
    )
