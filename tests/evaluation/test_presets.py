"""On a linear model the true robust accuracy has a closed form for every threat. Each cascade must reach it."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import l0defense as l0

THREATS = {"pixels": 3, "linf": 0.04, "l2": 0.3, "patch": 2}


def create_problem(threat):
    """A linear model with four classes, images, labels, and whether each image is truly robust."""
    generator = torch.Generator().manual_seed(1)
    layer = nn.Linear(75, 4).requires_grad_(False)
    layer.weight[:] = torch.randn(4, 75, generator=generator)
    x = 0.3 + 0.4 * torch.rand(24, 3, 5, 5, generator=generator)  # The dense budgets never reach the bounds.
    layer.bias[:] = -layer.weight.sum(1) / 2
    weights = (layer.weight[1:] - layer.weight[0]).view(3, 3, 5, 5)
    pixel_gains = (weights * ((weights > 0).float() - x[:, None])).sum(2)
    gains = {
        "pixels": pixel_gains.flatten(2).topk(THREATS["pixels"]).values.sum(2),
        "patch": functional.avg_pool2d(pixel_gains, THREATS["patch"], 1, divisor_override=1).amax((2, 3)),
        "linf": THREATS["linf"] * weights.flatten(1).norm(1, 1),
        "l2": THREATS["l2"] * weights.flatten(1).norm(2, 1),
    }[threat]
    logits = layer(x.flatten(1))
    deficits = (logits[:, 1:] + gains - logits[:, :1]).amax(1)
    offset = deficits.sort().values[11:13].mean()  # Half of the images are robust.
    layer.bias[0] += offset
    return nn.Sequential(nn.Flatten(), layer), x, torch.zeros(24, dtype=torch.long), deficits - offset


def get_robust_flags(report):
    return torch.tensor([outcome == "robust" for outcome in report.result.adaptive[0].outcomes])


WRAPPERS = {
    "large logits": lambda net, apply: apply(lambda x, net: 1000 * net(x), net),
    "small logits": lambda net, apply: apply(lambda x, net: 1e-6 * net(x), net),
    "detach": lambda net, apply: apply(lambda x, net: net(x.detach()), net),
    "numpy": lambda net, apply: nn.Sequential(apply(lambda x: torch.from_numpy(x.numpy())), net),
    "reversed gradient": lambda net, apply: apply(lambda x, net: net(2 * x.detach() - x), net),
    "rounding": lambda net, apply: apply(
        lambda x, f, net: net(f(x)), apply(lambda x: (x * 2**20).round() / 2**20), net
    ),
}


@pytest.mark.parametrize("threat", THREATS)
def test_cascade_finds_the_closed_form_accuracy(threat):
    net, x, labels, deficits = create_problem(threat)
    preset = "standard" if threat == "pixels" else "quick"
    report = l0.evaluate(net, x, labels, preset=preset, **{threat: THREATS[threat]})
    assert report.clean_accuracy > 0.8 and torch.equal(get_robust_flags(report), deficits < 0)


@pytest.mark.parametrize(
    ("threat", "wrapper"),
    [("linf", wrapper) for wrapper in WRAPPERS]
    + [(threat, wrapper) for threat in ("pixels", "l2", "patch") for wrapper in ("large logits", "numpy")],
)
def test_logit_scale_and_identity_functions_do_not_change_the_accuracy(threat, wrapper, apply):
    net, x, labels, _ = create_problem(threat)
    report = l0.evaluate(WRAPPERS[wrapper](net, apply), x, labels, preset="quick", **{threat: THREATS[threat]})
    assert report.robust_accuracy == pytest.approx(0.5, abs=1.1 / 24 if threat == "pixels" else 0)


@pytest.mark.parametrize("threat", THREATS)
def test_black_box_stages_approach_the_closed_form_without_gradients(threat, apply):
    net, x, labels, deficits = create_problem(threat)
    model = apply(torch.no_grad()(lambda x: net(x)))
    report = l0.evaluate(model, x, labels, preset="quick", **{threat: THREATS[threat]})
    robust = get_robust_flags(report)
    assert robust[deficits < 0].all() and robust.sum() <= 18 and "Only black-box attacks" in report.warnings[0]


@pytest.mark.parametrize(
    ("threat", "dtype"), [("linf", torch.float16), *((threat, torch.bfloat16) for threat in THREATS)]
)
def test_half_precision_stays_within_budget_and_near_the_closed_form(threat, dtype):
    net, x, labels, _ = create_problem(threat)
    report = l0.evaluate(net.to(dtype), x.to(dtype), labels, preset="quick", **{threat: THREATS[threat]})
    assert not any(stage.errors for stage in report.result.adaptive[0].stages)
    assert report.robust_accuracy == pytest.approx(0.5, abs=0.13)


@pytest.mark.parametrize("threat", [{"linf": 2.2 / 36}, {"l2": 0.4}])
def test_non_finite_gradient_at_black_pixels_does_not_hide_them(evaluate_quickly, sum_model, apply, threat):
    x = torch.zeros(2, 1, 6, 6)
    x[0, 0, 0, :2] = x[1, 0, 0, 0] = 1  # Only the first image can reach a sum of 4, and only through black pixels.
    model = apply(lambda x: sum_model(x.sqrt().square()))
    (run,) = evaluate_quickly(model, x, pixels=None, **threat).result.adaptive
    assert run.outcomes == ["PGD, exact gradients", "robust"]


def test_module_without_gradient_is_the_defence_in_any_container(evaluate_quickly, sum_model, apply):
    blocker = apply(lambda x: (x * 1024).round() / 1024)
    reports = [
        evaluate_quickly(model, attacker="both")
        for model in (nn.Sequential(blocker, sum_model), apply(lambda x, f, net: net(f(x)), blocker, sum_model))
    ]
    for report in reports:
        assert report.robust_accuracy == 0.4 and report.result.defence.startswith("Apply")
        assert "gradient is zero" in report.warnings[0] and report.result.adaptive[0].stages[0].broken == 2


def test_softmax_output_is_flagged_and_attacked(evaluate_quickly, sum_model, apply):
    report = evaluate_quickly(nn.Sequential(sum_model, apply(lambda z: (1000 * z).softmax(1))))
    assert report.robust_accuracy == 0.4 and "softmax" in report.warnings[0]


def test_misleading_gradients_are_flagged(evaluate_quickly, sum_model, images, apply):
    model = apply(lambda x: 2 * sum_model(x).detach() - sum_model(x))
    report = evaluate_quickly(model, images.repeat(12, 1, 1, 1))
    assert report.robust_accuracy == 0.4 and any("Black-box search broke" in text for text in report.warnings)


def test_patch_position_is_searched_where_the_gradient_misleads(evaluate_quickly, apply):
    def classify(x):
        """Only a white square at one position changes the class; the gradient points at another."""
        lead = 1 - 0.01 * x[:, 0, :3, :3].sum((1, 2)) - 2 * (x[:, 0, 7:10, 5:8] > 0.9).flatten(1).all(1)
        return torch.stack([lead, -lead], 1)

    x = torch.full((2, 1, 12, 12), 0.2)
    reports = [evaluate_quickly(apply(classify), x, pixels=None, patch=side) for side in (2, 3)]
    assert [report.robust_accuracy for report in reports] == [1, 0]
