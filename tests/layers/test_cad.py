"""The CAD layer."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import l0defense as l0
from l0defense.cli.parser import parse_options
from l0defense.models import build_defence
from l0defense.recovery.cad.feedback import Constants
from l0defense.training import train


def build_paper_cad(name="mnist-cad-paper", **overrides):
    settings = parse_options(train, "train", ["--config", name])["defence"]
    return build_defence(settings | {"constants": settings["constants"] | overrides})


@pytest.mark.parametrize(
    ("entries", "distance", "expected"),
    [
        ([1.0] * 10, 99, [True, False, False, False]),
        ([1.0] * 100, 99, [False, False, False, False]),
        ([1.0] * 100, 10, [True, False, False, False]),
        ([4.0] * 10, 10, [False, True, True, False]),
        ([2.0] * 100, 99, [False, False, True, False]),
        ([6.0] * 100, 99, [False, False, False, True]),
    ],
)
def test_constants_implement_the_four_feedback_rules(entries, distance, expected):
    rules = build_paper_cad().constants
    assert isinstance(rules, Constants)
    assert (
        rules.compute_feedback(torch.tensor(entries).expand(1, 1, 4, -1), torch.tensor([[float(distance)]]))[
            0, 0
        ].tolist()
        == expected
    )


def test_paper_constants_select_one_action_per_channel(fashion):
    x = torch.stack([fashion[0][0, 0] / 10, torch.rand(28, 28).round(), torch.zeros(28, 28)])[None]
    layer = build_paper_cad(clean_l2=2, clean_peak=0.2, linf_peak=0.3, residual_floor=0, confidence=0.9)
    assert_close(layer(x)[:, [0, 2]], l0.CoSaMP(80)(x)[:, [0, 2]])
    assert_close(layer(x)[:, 1], l0.BasisPursuit.for_linf(80, 784, 0.04)(x)[:, 1])
    assert layer.diagnose(x) == ["clean"] and layer.diagnose(x[0, 1:2]) == "linf"
    with pytest.raises(ValueError, match="for 3 channels"):
        build_paper_cad("cifar10-cad-paper")(torch.rand(1, 1, 32, 32))


def test_generator_makes_diagnosis_deterministic():
    layer, x = build_paper_cad(clean_l2=0, linf_peak=0, l0_count=999, residual_floor=0), torch.rand(50, 1, 12, 12)
    runs = []
    for seed in (1, 1, 2):
        layer.generator = torch.Generator().manual_seed(seed)
        runs.append(layer.diagnose(x))
    assert runs[0] == runs[1] != runs[2]


@pytest.fixture(scope="module")
def fitted_cad(fashion):
    return l0.CAD(80, false_alarms=0.05).fit(fashion[0][:150])


def test_fitted_rules_classify_attacks_and_select_iht_for_l0(fitted_cad, fashion):
    clean = fashion[0][150:]
    indices = torch.rand(50, 784).topk(20).indices
    attacked = {
        "clean": clean,
        "l0": clean.flatten(1).scatter(1, indices, 1 - clean.flatten(1).gather(1, indices).round()).view_as(clean),
        "l2": (clean + 2 / 28 * torch.randn_like(clean)).clamp(0, 1),
        "linf": (clean + 0.3 * torch.randn_like(clean).sign()).clamp(0, 1),
    }
    for action, images in attacked.items():
        assert fitted_cad.diagnose(images).count(action) >= 42
    is_l0 = torch.tensor([action == "l0" for action in fitted_cad.diagnose(attacked["l0"])])
    result = fitted_cad.recover(attacked["l0"][is_l0])
    repaired = l0.Repair(40, 20, start="clipped").recover(attacked["l0"][is_l0])
    assert_close([result.signal, result.mask], [l0.Compress(80)(repaired.signal), repaired.mask])


def test_fitted_rules_classify_fgsm_on_a_nearest_mean_classifier_as_linf(fitted_cad, fashion):
    images, labels = fashion
    class_means = torch.stack([images[labels == label].mean(0) for label in range(10)])
    gradients = class_means[(labels[150:] + 1) % 10] - class_means[labels[150:]]
    assert fitted_cad.diagnose((images[150:] + 0.3 * gradients.sign()).clamp(0, 1)).count("linf") >= 25


def test_fitted_dense_actions_equal_basis_pursuit_at_their_own_radius(fitted_cad, fashion):
    layer, clean = copy.deepcopy(fitted_cad), fashion[0][150:]
    layer.actions.radii = torch.tensor([0.5, 2.0])
    x = (clean + torch.linspace(0, 0.3, 50).view(-1, 1, 1, 1) * torch.randn_like(clean).sign()).clamp(0, 1)
    diagnoses = layer.diagnose(x)
    for action, radius in {"clean": 0, "l2": 0.5, "linf": 2.0}.items():
        rows = [row for row, diagnosis in enumerate(diagnoses) if diagnosis == action]
        assert rows
        assert_close(layer(x)[rows], l0.BasisPursuit(80, radius)(x[rows]))


def test_fitted_layer_draws_no_random_numbers(fitted_cad, fashion):
    state = torch.get_rng_state()
    fitted_cad(fashion[0])
    assert torch.equal(torch.get_rng_state(), state)


def test_rules_fitted_on_fewer_features_read_the_leading_ones(fitted_cad, fashion):
    truncated, padded = copy.deepcopy(fitted_cad), copy.deepcopy(fitted_cad)
    feature_count = 47  # Release 0.4.0.
    rules = fitted_cad.rules
    truncated.rules.set_buffers(
        {
            "centre": rules.centre[:feature_count],
            "scale": rules.scale[:feature_count],
            "inner": rules.inner[: feature_count + 1],
        }
    )
    padded.rules.inner[feature_count + 1 :] = 0
    x = (fashion[0] + 0.2 * torch.rand(200, 1, 1, 1) * torch.randn_like(fashion[0])).clamp(0, 1)
    assert truncated.diagnose(x) == padded.diagnose(x) and len(set(padded.diagnose(x))) > 1


def test_fitted_state_round_trips_through_state_dict_and_checkpoint(fitted_cad, fashion, tmp_path):
    x, restored = ((fashion[0] + 0.1 * torch.rand(200, 1, 1, 1) * torch.randn(200, 1, 28, 28)).clamp(0, 1), l0.CAD(80))
    restored.load_state_dict(fitted_cad.state_dict())
    l0.save(nn.Sequential(fitted_cad, build_paper_cad().fit(fashion[0])), tmp_path / "cad")
    loaded = l0.load(tmp_path / "cad")
    assert torch.equal(restored(x), fitted_cad(x)) and torch.equal(loaded[0](x), fitted_cad(x))
    assert loaded[1].constants == build_paper_cad().constants and len(loaded[1].state_dict()) == 4


def test_evaluation_reports_diagnoses(fitted_cad, fashion):
    model = nn.Sequential(fitted_cad, l0.load("fashion-mnist-iht")[1])
    record = l0.evaluate(model, fashion[0][:8], fashion[1][:8], linf=0.3, attacker="unaware").record
    assert record["clean"]["diagnoses"]["clean"] >= 7 and record["unaware"][0]["diagnoses"]["linf"] >= 6


def test_invalid_input_raises_with_cause(fitted_cad, fashion):
    x = fashion[0]
    for call, message in [
        (lambda: l0.CAD(80)(x), "call fit"),
        (lambda: fitted_cad(255 * x), r"in \[0, 1\]"),
        (lambda: fitted_cad(x * torch.nan), "finite"),
        (lambda: fitted_cad(x[..., :20]), "fitted on 1x28x28"),
        (lambda: l0.CAD(80).fit(x[:20]), "at least 150"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
