import pytest
import torch
from torch import nn

import l0defense as l0
from l0defense import attacks
from l0defense.evaluation.certificates import CertificateViolationError
from l0defense.protocols import Certificate
from l0defense.utils.errors import InputError


@pytest.mark.parametrize("output", ["logits", "no gradient", "label only"])
def test_curve_finds_each_smallest_budget(evaluate_quickly, sum_model, images, apply, output):
    model = {
        "logits": sum_model,
        "no gradient": apply(torch.no_grad()(lambda x: sum_model(x))),
        "label only": apply(lambda x: 3 * torch.eye(2)[sum_model(x).argmax(1)]),
    }[output]
    report = evaluate_quickly(model, pixels=[1, 3], curve=True, batch_size=3)
    assert report.curve.breaking_budgets == [1, 2, 3, 4, 0] and report.curve.median_budget == 2
    assert report.curve.points == [(0, 0.8), (1, 0.6), (2, 0.4), (3, 0.2), (4, 0)]
    assert [run.accuracy for run in report.result.adaptive] == [0.6, 0.2]
    *_, smallest = report.iterate_adversarials()
    assert (smallest.images != images).flatten(1).sum(1).tolist() == [1, 2, 3, 4, 0]
    assert sum_model(smallest.images).argmax(1).tolist() == smallest.predictions.tolist() == [1] * 5
    assert sum_model(report.get_adversarials(pixels=1)).argmax(1).tolist() == [1, 0, 0, 0, 1]


@pytest.mark.parametrize("unit", ["pixel", "value"])
def test_curve_matches_the_closed_form_of_a_linear_model(unit):
    layer, x = nn.Linear(75, 2).requires_grad_(False), torch.rand(12, 3, 5, 5)
    layer.bias[0] += 2
    weights = (layer.weight[1] - layer.weight[0]).view(3, 5, 5)
    gains = weights * ((weights > 0).float() - x)
    totals = (gains.sum(1) if unit == "pixel" else gains).flatten(1).sort(descending=True).values.cumsum(1)
    expected = (totals <= -layer(x.flatten(1)).diff()).sum(1) + 1
    report = l0.evaluate(nn.Sequential(nn.Flatten(), layer), x, [0] * 12, unit=unit, curve=True, preset="quick")
    assert report.curve.breaking_budgets == expected.tolist() and len(expected.unique()) > 3


def test_large_budget_is_resolved_to_one_group_of_pixels():
    layer = nn.Linear(400, 2).requires_grad_(False)
    layer.weight[0], layer.weight[1], layer.bias[:] = 0, 1, torch.tensor([199.5, 0])
    model = nn.Sequential(nn.Flatten(), layer)
    (budget,) = l0.evaluate(model, torch.zeros(1, 1, 20, 20), [0], curve=True, preset="quick").curve.breaking_budgets
    assert 200 <= budget <= 204


def test_max_pixels_limits_the_search_and_the_journal_resumes_it(evaluate_quickly, sum_model, tmp_path):
    first, resumed = (
        evaluate_quickly(sum_model, pixels=None, curve=True, max_pixels=1, journal=tmp_path) for _ in "12"
    )
    assert first.curve.breaking_budgets == [1, None, None, None, 0] and first.curve.median_budget is None
    assert resumed.record == first.record and first.robust_accuracy == 0.6
    with pytest.raises(InputError, match="budget=2 is too large"):
        first.curve.get_score(2)


def test_custom_attack_gets_one_budget_at_a_time(evaluate_quickly, sum_model):
    budgets = []

    def record_budget(model, images, labels, budget, targeted=False):
        budgets.append(budget)
        return images

    report = evaluate_quickly(sum_model, curve=True, attacks=record_budget, target=1)
    assert budgets == [1, 2, 3] and report.get_result().target_success_rate == 0.5


def test_crashed_image_is_not_robust_at_any_budget(evaluate_quickly, sum_model, monkeypatch):
    monkeypatch.setattr(attacks.SparseRS, "search", lambda *_, **__: 1 / 0)
    report = evaluate_quickly(sum_model, curve=True)
    assert report.curve.breaking_budgets == [1, 1, 1, 1, 0] and report.robust_accuracy == 0
    assert "crashed in the search for the curve" in report.warnings[0]


class CertifiedSum(nn.Module):
    certified_norm = "pixel"

    def __init__(self, classifier, excess):
        super().__init__()
        self.classifier, self.excess = classifier, excess

    def forward(self, x):
        return self.classifier(x)

    def certify(self, x):
        return Certificate(self(x).argmax(1), (4 - x.sum((1, 2, 3))).long().clamp(min=0) + self.excess)


def test_search_ends_at_the_certified_radius(evaluate_quickly, sum_model):
    report = evaluate_quickly(CertifiedSum(sum_model, 0), curve=True)
    assert report.curve.breaking_budgets == [1, 2, 3, 4, 0] and report.curve.stages[-1].attacked == 0
    assert report.get_result().outcomes[2:] == ["certified", "certified", "misclassified"]
    with pytest.raises(CertificateViolationError, match=r"radius of 1, .* with 1 pixel"):
        evaluate_quickly(CertifiedSum(sum_model, 1), curve=True, audit=True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_pixels": 5}, "also set curve=True"),
        ({"curve": True, "max_pixels": 1}, "max_pixels >= 2"),
        ({"curve": True, "pixels": None, "linf": 0.1}, "also set pixels"),
        ({"curve": True, "attacker": "unaware"}, "adaptive attacker"),
    ],
)
def test_invalid_curve_options_are_refused(evaluate_quickly, sum_model, options, cause):
    with pytest.raises(InputError, match=cause):
        evaluate_quickly(sum_model, **options)


def test_command_takes_a_curve_a_target_and_a_custom_attack(cli, tmp_path):
    (tmp_path / "own.py").write_text("def keep(model, images, labels, budget, targeted):\n    return images\n")
    options = [
        "--data.source",
        "fashion-mnist-sample",
        "--samples",
        3,
        "--preset",
        "quick",
        "--output",
        tmp_path / "run",
    ]
    options += ["--curve", "--max_pixels", 20, "--target", "Bag", "--attacks", tmp_path / "own.py:keep"]
    assert cli("evaluate", "--model", "fashion-mnist-iht", *options)[0] == 0
    (record,) = l0.evaluation.load_results(tmp_path / "run" / "results.json")
    assert record["targets"] == [8] * 3 and record["curve"]["max_budget"] == 20
    assert record["curve"]["stages"][-1]["name"].endswith("own.py:keep, custom attack")
