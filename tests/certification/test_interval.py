import itertools

import pytest
import torch
from torch import nn

import l0defense as l0
from l0defense.certification.templates import MAX_VALUE_COUNT
from l0defense.cli.model_loading import replace_defence
from l0defense.models import build_defended_model
from l0defense.models.defended import DefendedModel
from l0defense.utils.errors import InputError


def create_model(image_shape=(1, 2, 3), levels=(0, 0.1, 1), class_count=3, templates_per_class=2, seed=0):
    """Saturated weights and integer biases, so that bounds are attained and logits tie."""
    generator = torch.Generator().manual_seed(seed)
    classifier = l0.TemplateClassifier(image_shape, class_count, levels, templates_per_class, templates_per_class)
    classifier.weight.data = torch.randint(2, classifier.weight.shape, generator=generator) - 0.5
    classifier.bias.data = torch.randint(3 * image_shape[0], classifier.bias.shape, generator=generator).float()
    return l0.IntervalCertified(l0.Quantize(levels), classifier).eval()


def compute_exact_radii(model):
    """Every quantized image, its prediction, and its true radius from the distances between all pairs."""
    shape = model[1].image_shape
    images = torch.tensor([*itertools.product(model[0].levels, repeat=torch.Size(shape).numel())]).view(-1, *shape)
    predictions = model(images).argmax(1)
    distances = (images[:, None] != images).any(2).flatten(2).sum(2)
    distances[predictions[:, None] == predictions] = shape[1] * shape[2] + 1
    return images, predictions, distances.amin(1) - 1


@pytest.mark.parametrize(
    ("image_shape", "levels"), [((1, 3, 3), (0, 1)), ((1, 2, 3), (0, 0.1, 1)), ((3, 1, 3), (0.2, 0.7))]
)
@pytest.mark.parametrize("weight_noise", [0, 0.4])
def test_radius_never_exceeds_exhaustive_search(image_shape, levels, weight_noise):
    torch.manual_seed(0)
    tight_count = 0
    for seed in range(8):
        model = create_model(
            image_shape, levels, class_count=2 + seed % 2, templates_per_class=1 + seed // 4, seed=seed
        )
        model[1].weight.data += weight_noise * torch.randn_like(model[1].weight)  # Also beyond [-0.5, 0.5].
        images, expected_predictions, exact_radii = compute_exact_radii(model)
        predictions, radii = model.certify(images)
        assert torch.equal(predictions, expected_predictions)
        assert (radii <= exact_radii).all()
        assert (radii >= 0).all()
        tight_count += int(((radii == exact_radii) & (radii > 0)).sum())
    assert tight_count or weight_noise


@pytest.mark.parametrize("channel_count", [1, 3])
def test_majority_classifier_has_exact_radii_and_breaks_ties_to_the_lower_class(channel_count):
    model = create_model((channel_count, 2, 4), (0, 1), class_count=2, templates_per_class=1)
    model[1].weight.data = (
        (10 * torch.eye(2) - 5).repeat_interleave(2 * channel_count, 1).repeat(4, 1, 1)
    )  # Clipped to 0.5.
    model[1].bias.data.zero_()
    images = (torch.arange(8) < torch.arange(9)[:, None]).float().view(9, 1, 2, 4).expand(-1, channel_count, -1, -1)
    predictions, radii = model.certify(images)
    assert predictions.tolist() == [0, 0, 0, 0, 0, 1, 1, 1, 1]
    assert radii.tolist() == [4, 3, 2, 1, 0, 0, 1, 2, 3]


def test_radius_is_at_most_the_pixel_count():
    model = create_model()
    model[1].bias.data[..., 0] = 1e30
    assert model.certify(torch.zeros(1, 1, 2, 3)).radii.tolist() == [6]


def test_logits_are_identical_for_any_batch_and_matmul_precision():
    torch.manual_seed(0)
    classifier = l0.TemplateClassifier((3, 16, 16), 4, 3, templates_per_class=8)
    nn.init.normal_(classifier.weight)
    nn.init.normal_(classifier.bias, std=100)
    model, images = l0.IntervalCertified(l0.Quantize(3), classifier).eval(), torch.rand(16, 3, 16, 16)
    expected = model(images)
    assert torch.equal(torch.cat([model(image[None]) for image in images]), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model(images), expected)
    assert torch.equal(classifier.double()(model[0](images).double()), expected.double())


@pytest.mark.parametrize("name", ["weight", "bias", "mean_scores"])
def test_nan_in_the_classifier_is_rejected(name):
    model = create_model()
    getattr(model[1], name).data.view(-1)[-1] = torch.nan  # For the weight, a level that the image does not select.
    with pytest.raises(InputError, match="NaN"):
        model.certify(torch.zeros(1, 1, 2, 3))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -1.0, 255.0])
def test_value_outside_the_unit_range_gets_no_prediction_or_certificate(value):
    model, images = create_model(), torch.zeros(2, 1, 2, 3)
    images[1, 0, 0, 0] = value
    for function in (model, model.certify):
        with pytest.raises(InputError, match=r"finite images in \[0, 1\]"):
            function(images)


@pytest.mark.parametrize(
    ("modify_model", "message"),
    [
        (lambda model: model.__setitem__(0, l0.Median()), "consists of IntervalCertified, Median"),
        (lambda model: model.insert(0, nn.AvgPool2d(1)), "AvgPool2d"),
        (lambda model: model.append(nn.Tanh()), "Tanh"),
        (lambda model: model.pop(0), "holds only for"),
        (lambda model: model.__setitem__(0, l0.Quantize(5).eval()), "no exact encoding"),
        (lambda model: model[0].register_forward_hook(lambda *_: None), "model.0 has a forward hook"),
        (lambda model: model.register_forward_pre_hook(lambda *_: None), "model has a forward hook"),
        (lambda model: model[1].train(), r"call model.eval\(\)"),
        (lambda model: model.half(), "torch.float16"),
        (lambda model: model.half().float(), "no exact encoding"),
    ],
)
def test_modified_model_refuses_to_certify(modify_model, message):
    model = create_model()
    modify_model(model)
    with pytest.raises(InputError, match=message):
        model.certify(torch.zeros(1, 1, 2, 3))


def test_slice_and_replaced_defence_have_no_certificate():
    model, images = create_model(), torch.zeros(2, 1, 2, 3)
    assert torch.equal(model[1:](model[0](images)), model(images))
    replaced = replace_defence({"name": "Median"}, model)
    for other in (model[1:], model[1], replaced, nn.Sequential(l0.Median(), model)):
        assert not hasattr(other, "certify")
        with pytest.raises(InputError, match="certificate"):
            l0.certify(other, images, [0, 0], pixels=1)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.zeros(1, 1, 3, 2), "pass a batch of 1x2x3 images"),
        (torch.zeros(1, 1, 2, 3, dtype=torch.float16), "images has type torch.float16"),
        (torch.zeros(1, 1, 2, 3).numpy(), "images has type ndarray"),
    ],
)
def test_invalid_images_are_rejected(images, message):
    with pytest.raises(InputError, match=message):
        create_model().certify(images)


def test_unbatched_image_and_empty_batch_are_accepted():
    model, images = create_model(), torch.ones(1, 1, 2, 3)
    assert torch.equal(model(images[0]), model(images)[0])
    assert model.certify(images[0]) == tuple(column[0] for column in model.certify(images))
    assert model.certify(images[:0]).radii.shape == (0,)


def test_image_too_large_for_exact_arithmetic_is_rejected():
    with pytest.raises(InputError, match="at most 65,536 values"):
        l0.TemplateClassifier((1, 1, MAX_VALUE_COUNT + 1), 2, levels=2)


def test_templates_need_a_quantizing_defence():
    with pytest.raises(InputError, match="choose the defence Quantize"):
        build_defended_model({"name": "none"}, "templates", (1, 4, 4), 2)


def test_checkpoint_keeps_the_certificate(tmp_path):
    model, images = create_model(), torch.rand(8, 1, 2, 3, generator=torch.Generator().manual_seed(0))
    l0.save(model, tmp_path / "model.safetensors")
    loaded = l0.load(tmp_path / "model.safetensors")
    assert torch.equal(loaded(images), model(images))
    assert torch.equal(loaded.certify(images).radii, model.certify(images).radii)
    assert DefendedModel(loaded).find_discrete_input(images) is loaded[1].encoder
