import random

import numpy as np
import pytest
import torch
from torch import nn

import l0defense as l0
from l0defense import attacks
from l0defense.evaluation.unaware import UnawareConfig
from l0defense.utils.errors import InputError


def test_accuracy_and_stage_counts_at_each_budget(evaluate_quickly, sum_model, images):
    report = evaluate_quickly(sum_model, pixels=[3, 0, 1, 2], batch_size=2)
    assert report.clean_accuracy == 0.8 and report.robust_accuracy == 0.2 and report.warnings == []
    assert [run["accuracy"] for run in report.record["adaptive"]] == [0.8, 0.6, 0.4, 0.2]
    assert sum_model(report.adversarials).argmax(1).tolist() == [1, 1, 1, 0, 1]
    assert (report.adversarials != images).flatten(1).sum(1).max() == 3
    first, second = report.record["adaptive"][-1]["stages"][:2]
    assert (first["attacked"], first["broken"], second["attacked"]) == (4, 3, 1)


def test_summary_is_the_worst_case_per_image_over_all_threats(evaluate_quickly, apply):
    def classify(x):
        """One white pixel breaks an image with a bright first row, and a small offset breaks the others."""
        lead = torch.where(x[:, 0, 0].median(1).values > 0.3, 0.9 - x.amax((1, 2, 3)), 0.2 - x.mean((1, 2, 3)))
        return torch.stack([lead, -lead], 1)

    x = torch.tensor([0.5, 0.15]).view(2, 1, 1, 1).repeat(1, 1, 6, 6)
    report = evaluate_quickly(apply(classify), x, pixels=1, linf=0.1, attacker="both")
    assert [run.accuracy for run in report.result.adaptive] == [0.5, 0.5] and report.robust_accuracy == 0
    assert classify(report.adversarials).argmax(1).tolist() == [1, 1]
    assert report.corrected_accuracy <= min(run.corrected.accuracy for run in report.result.unaware)


def test_standard_preset_spends_its_documented_queries_on_a_robust_image(evaluate_quickly, sum_model, images):
    report = evaluate_quickly(nn.Sequential(l0.Median(), sum_model), images[3:4], pixels=1, preset="standard")
    stages = report.result.adaptive[0].stages
    assert report.robust_accuracy == 1 and sum(stage.gradients for stage in stages) == 1000
    assert [stage.queries for stage in stages if stage.gradient_mode == "black-box"] == [6000, 5000]
    assert {stage.gradient_mode for stage in stages if stage.gradients} == {"exact", "identity", "transfer"}


def test_randomised_model_is_averaged_and_judged_by_majority(evaluate_quickly, sum_model, apply):
    report = evaluate_quickly(nn.Sequential(apply(lambda x: x + 0.03 * torch.randn_like(x)), sum_model))
    assert report.record["randomised"] and report.robust_accuracy == 0.4


@pytest.mark.parametrize("threat", [{"pixels": 1}, {"patch": 1}, {"linf": 0.95}])
def test_nan_output_breaks_every_class(evaluate_quickly, apply, threat):
    def classify(x):
        logits = 9 * torch.eye(2)[(x[:, 0, 0].median(1).values > 1.05).long()] + 0 * x.sum()
        return logits.masked_fill((x == 1).flatten(1).any(1, keepdim=True), torch.nan)

    report = evaluate_quickly(apply(classify), torch.full((3, 1, 4, 4), 0.1), **{"pixels": None, **threat})
    assert report.clean_accuracy == 1 and report.result.adaptive[0].predictions == [-1] * 3


@pytest.mark.parametrize(
    "search", [lambda *_, **__: 1 / 0, lambda self, model, images, *_, **__: torch.ones_like(images)]
)
def test_crashed_or_over_budget_attack_never_counts_as_robust(evaluate_quickly, sum_model, images, monkeypatch, search):
    monkeypatch.setattr(attacks.SparseRS, "search", search)
    report = evaluate_quickly(sum_model)
    assert report.robust_accuracy == 0 and report.record["adaptive"][0]["outcomes"][2:4] == ["crashed"] * 2
    assert any("crashed" in text for text in report.warnings)
    assert (report.adversarials != images).flatten(1).sum(1).max() <= 2


def test_accuracy_that_rises_with_the_budget_is_flagged_and_corrected(evaluate_quickly, sum_model, monkeypatch):
    for attack in (attacks.GreedyCorners, attacks.SparsePGD, attacks.SparseRS):

        def search(self, model, x, criterion, budget, original=attack.search, **_):
            return original(self, model, x, criterion, budget) if budget < 3 else x

        monkeypatch.setattr(attack, "search", search)
    report = evaluate_quickly(sum_model, pixels=[2, 3])
    assert report.robust_accuracy == 0.4 and any("rose with the budget" in text for text in report.warnings)
    assert sum_model(report.adversarials).argmax(1).tolist() == [1, 1, 0, 0, 1]


def test_attack_that_is_still_improving_is_flagged(evaluate_quickly, sum_model, apply, monkeypatch):
    def search(self, model, images, criterion, budget, monitor, **_):
        """Finds two pixels for each image, but only Sparse-RS does, and with its last query."""
        monitor(self.queries, torch.arange(len(images)), torch.zeros(len(images)))
        changed = images.clone()
        changed[:, 0, 0, :2] = 1
        return changed if type(self) is attacks.SparseRS else images

    monkeypatch.setattr(attacks.SparseRS, "search", search)
    assert "still improving" in evaluate_quickly(apply(torch.no_grad()(lambda x: sum_model(x)))).warnings[-1]


def test_model_and_rng_state_are_restored(evaluate_quickly, sum_model):
    model = nn.Sequential(layer := l0.IHT(4, 1), nn.Dropout(), sum_model.eval())
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    with torch.inference_mode():
        report = evaluate_quickly(model, attacker="both", unaware=UnawareConfig(known_budget=True))
    assert not report.record["randomised"] and report.record["adaptive"][0]["stages"][0]["gradients"] > 0
    assert [part.training for part in model] == [True, True, False] and model[2][1].weight.grad is None
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1:] == (random.getstate(), np.random.get_state()[1].tolist())
    assert model[0] is layer and layer.t == 1


@pytest.mark.parametrize(("attack", "sizes"), [("jsma", [2, 2, 4, 4, 0]), ("cw-l0", [1, 2, 3, 4, 0])])
def test_unaware_protocol(evaluate_quickly, sum_model, attack, sizes):
    model = nn.Sequential(l0.IHT(1, 0), sum_model)
    uninformed, informed = (
        evaluate_quickly(model, pixels=4, attacker="unaware", unaware=UnawareConfig(attack, known_budget))
        for known_budget in (False, True)
    )
    run = informed.record["unaware"][0]
    assert [run[condition]["accuracy"] for condition in ("clean", "attacked", "corrected")] == [0.8, 0, 0.8]
    assert run["sizes"] == sizes and uninformed.corrected_accuracy == 0
    with pytest.raises(InputError, match="adaptive attacker was not run"):
        _ = informed.robust_accuracy


@pytest.mark.parametrize("attack", ["fgsm", "bim"])
def test_smallest_unaware_attack_ends_at_the_decision_boundary(attack):
    model, levels = nn.Sequential(nn.Flatten(), nn.Linear(4, 2)), torch.tensor([0.51, 0.58, 0.58, 0.7, 0.9])
    model[1].load_state_dict({"weight": torch.tensor([[0.25] * 4, [0.0] * 4]), "bias": torch.tensor([0, 0.5])})
    x, config = levels.view(5, 1, 1, 1).repeat(1, 1, 2, 2), UnawareConfig(attack, smallest=True)
    report = l0.evaluate(model, x, [0] * 5, linf=0.3, attacker="unaware", unaware=config)
    assert report.result.unaware[0].sizes == pytest.approx([0.01, 0.08, 0.08, 0.2, 0.3], abs=0.3 / 256)


def test_defence_behind_another_layer_diagnoses_its_own_input(evaluate_quickly):
    cad = l0.CAD(6, pixels=2, false_alarms=0.2).fit(torch.rand(30, 1, 6, 6))
    model, x = nn.Sequential(nn.AvgPool2d(2), cad, nn.Flatten(), nn.Linear(36, 2)), torch.rand(3, 1, 12, 12)
    result = evaluate_quickly(model, x, attacker="unaware").result
    assert sum(result.clean.diagnoses.values()) == sum(result.unaware[0].diagnoses.values()) == 3


@pytest.mark.parametrize(
    ("predict", "cause"),
    [
        (lambda labels: (labels + 1) % 4, "label 0 is predicted as 1"),
        (lambda labels: 0 * labels + 2, "Nearly every prediction is class 2"),
        (lambda labels: torch.arange(len(labels)) // 4 % 4, "chance level for 4 classes. The model is untrained"),
        (lambda labels: labels, None),
    ],
)
def test_clean_accuracy_at_chance_names_its_cause(evaluate_quickly, apply, predict, cause):
    labels = torch.arange(32) % 4
    x = torch.eye(4)[predict(labels)].view(32, 1, 2, 2)
    warnings = evaluate_quickly(apply(lambda x: 3 * x.flatten(1)), x, labels, pixels=0).warnings
    assert [cause in text for text in warnings] == [True] * (cause is not None)
