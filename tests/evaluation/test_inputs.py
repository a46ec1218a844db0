import numpy as np
import pytest
import torch
from torch import nn

import l0defense as l0
from l0defense.data import exclude_training_images, open_images
from l0defense.data.hashes import encode_hashes
from l0defense.utils.errors import InputError


@pytest.mark.parametrize("convert", [lambda x: x[:, 0], lambda x: x.permute(0, 2, 3, 1)])
@pytest.mark.parametrize("threat", [{"pixels": 2}, {"pixels": None, "patch": 1}])
def test_budget_counts_pixels_in_every_layout(evaluate_quickly, sum_model, images, convert, threat):
    x, pixel_count = convert(images), threat["pixels"] or 1
    report = evaluate_quickly(sum_model, x, **threat)
    assert report.robust_accuracy == pytest.approx(0.8 - 0.2 * pixel_count) and report.adversarials.shape == x.shape
    assert (report.adversarials != x).flatten(1).sum(1).max() == pixel_count


def test_channels_last_pixel_includes_all_channels(evaluate_quickly, sum_model):
    x = torch.full((1, 6, 2, 3), 1.5 / 36)  # Three white values are enough, and two are not.
    assert evaluate_quickly(sum_model, x, pixels=1).robust_accuracy == 0
    assert evaluate_quickly(sum_model, x, pixels=2, unit="value").robust_accuracy == 1


def test_multichannel_signal_keeps_its_channel_axis(evaluate_quickly, sum_model, images):
    convolution = nn.Conv1d(6, 6, 1, bias=False)
    nn.init.dirac_(convolution.weight)
    assert evaluate_quickly(nn.Sequential(convolution, sum_model), images[:, 0], pixels=1).robust_accuracy == 0
    assert evaluate_quickly(sum_model, images[:, 0], pixels=1, layout="channels-first").robust_accuracy == 0


def test_normalised_images_are_accepted_at_their_own_bounds(evaluate_quickly, sum_model, images, apply):
    mean, std = 0.1307, 0.3081
    images[4, 0, 0, :2] = torch.tensor([0.0, 1.0])
    model = nn.Sequential(apply(lambda x: x * std + mean), sum_model)
    report = evaluate_quickly(model, (images - mean) / std, bounds=(-mean / std, (1 - mean) / std))
    assert report.robust_accuracy == 0.4 and report.warnings == []


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (torch.eye(2)[[0, 0, 0, 0, 1]], None),
        (["dark"] * 4 + ["light"], None),
        (["low"] * 4 + ["high"], ["low", "high"]),
    ],
)
def test_one_hot_and_string_labels(evaluate_quickly, sum_model, labels, classes):
    report = evaluate_quickly(sum_model, labels=labels, classes=classes, pixels=0)
    assert report.clean_accuracy == 1 and report.result.labels == [0, 0, 0, 0, 1]


def test_exported_module_is_attacked(evaluate_quickly, sum_model, images):
    model = nn.Sequential(l0.Quantize(73), sum_model)
    exported = torch.export.export(model, (images,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)).module()
    report = evaluate_quickly(exported)
    assert report.robust_accuracy == 0.4 and "exported graph" in report.warnings[0]


@pytest.mark.parametrize(
    ("convert", "options", "cause"),
    [
        (lambda x: x * 255, {}, "outside bounds"),
        (lambda x: x * torch.nan, {}, "outside bounds"),
        (lambda x: (10 * x).byte(), {}, "floating-point"),
        (lambda x: x[..., :5], {}, "does not take images of 1x6x5"),
        (torch.clone, {"labels": [2] * 5}, "2 outputs"),
        (torch.clone, {"labels": [0, 0]}, "each of the 5 images"),
        (torch.clone, {"labels": ["light"] * 5}, "the labels name 1 classes"),
        (torch.clone, {"pixels": 1.5}, "pixels=1.5"),
        (torch.clone, {"linf": float("inf")}, "linf=inf"),
        (torch.clone, {"preset": "fast"}, "'quick'"),
        (torch.clone, {"defence": nn.Identity()}, "not a part of the model"),
    ],
)
def test_invalid_input_names_its_cause(evaluate_quickly, sum_model, images, convert, options, cause):
    with pytest.raises(InputError, match=cause):
        evaluate_quickly(sum_model, convert(images), **options)


def test_training_images_are_refused_and_classes_are_matched_by_name(evaluate_quickly, sum_model, images, tmp_path):
    np.savez(tmp_path / "data.npz", x=images, y=["low"] * 4 + ["high"])
    data = open_images(tmp_path / "data.npz", "test")
    training = {"image_hashes": encode_hashes(data.compute_image_hashes()[:2])}
    sum_model.metadata = {"classes": ["low", "high"], "training": training}
    with pytest.raises(InputError, match="trained on 2 of the 5 images"):
        evaluate_quickly(sum_model, data, data.labels)
    held_out = exclude_training_images(data, sum_model.metadata)
    report = evaluate_quickly(sum_model, held_out, held_out.labels, pixels=0)
    assert held_out.labels.tolist() == [1, 1, 0] and report.result.labels == [0, 0, 1] and report.clean_accuracy == 1
