import foolbox
import pytest
import torch

import l0defense as l0
from l0defense.utils.errors import InputError


@pytest.fixture
def backdoor_model(apply):
    """Predicts class 1 only if the first pixel has one exact value, which no built-in attack tries."""

    def classify(x):
        lead = 1 - 2 * (x[:, 0, 0, 0] == 0.3125).float()
        return torch.stack([lead, -lead], 1)

    return apply(classify)


def set_trigger(model, images, labels, budget, targeted=False):
    assert model.train() is model and model(images).argmax(1).tolist() == (1 - labels if targeted else labels).tolist()
    images[:, 0, 0, 0] = 0.3125
    return images.numpy()


@pytest.mark.parametrize("target", [None, 1])
def test_function_joins_the_cascade(evaluate_quickly, backdoor_model, target):
    report = evaluate_quickly(backdoor_model, attacks=set_trigger, target=target)
    stage = report.get_result().stages[-1]
    assert report.get_result().outcomes == ["set_trigger, custom attack"] * 5
    assert (stage.attacked, stage.broken, stage.queries) == (5, 5, 5)


def test_custom_stage_is_not_read_from_the_journal(evaluate_quickly, backdoor_model, tmp_path):
    functions = (lambda model, images, labels, budget: images, set_trigger)
    reports = [evaluate_quickly(backdoor_model, attacks={"own": attack}, journal=tmp_path) for attack in functions]
    assert [report.robust_accuracy for report in reports] == [1, 0]


def test_result_over_budget_is_discarded_with_a_warning(evaluate_quickly, sum_model):
    report = evaluate_quickly(sum_model, attacks=[lambda model, images, labels, budget: torch.ones_like(images)])
    assert report.robust_accuracy == 0.4 and "exceeded the budget or the bounds on 2 of 2" in report.warnings[0]


def test_result_with_another_shape_is_a_crash(evaluate_quickly, sum_model):
    report = evaluate_quickly(sum_model, attacks=[lambda model, images, labels, budget: images[0]])
    assert report.robust_accuracy == 0 and "the result has shape 1x6x6" in report.warnings[0]


def test_foolbox_attack_joins_the_cascade_of_its_own_norm(evaluate_quickly, sum_model):
    attacks = [foolbox.attacks.LinfPGD(steps=3), l0.attacks.JSMA(), l0.attacks.JSMA(theta=0.5)]
    report = evaluate_quickly(sum_model, linf=0.001, attacks=attacks)
    sparse, dense = report.get_result(pixels=2).stages, report.get_result(linf=0.001).stages
    assert [stage.name for stage in sparse[-2:]] == ["JSMA, custom attack 2", "JSMA, custom attack 3"]
    assert dense[-2].name == "Square Attack" and dense[-1].gradients == 12 and report.warnings == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"attacks": [foolbox.attacks.LinfPGD()]}, "give a budget in the attack's norm"),
        ({"attacks": l0.attacks.JSMA}, "an instance"),
        ({"attacks": "jsma"}, "an instance"),
        ({"attacks": lambda images, labels: images}, r"\(model, images, labels, budget\)"),
        ({"attacks": lambda model, images, labels, budget: images, "target": 1}, "targeted=False"),
        ({"attacks": set_trigger, "l2": 1.0}, "one kind of threat"),
    ],
)
def test_unusable_attack_is_refused(evaluate_quickly, sum_model, options, cause):
    with pytest.raises(InputError, match=cause):
        evaluate_quickly(sum_model, **options)
