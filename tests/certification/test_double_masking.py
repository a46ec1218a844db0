import itertools

import pytest
import torch
from torch import nn

import l0defense as l0
from l0defense.certification.masks import create_covering_masks
from l0defense.utils.errors import InputError


class MeanClassifier(nn.Module):
    """Predicts the nearest of three brightness levels. The logits are rounded, so they tie; a white image is NaN."""

    def __init__(self):
        super().__init__()
        self.pass_count = 0

    def forward(self, images):
        self.pass_count += len(images)
        means = images.mean((1, 2, 3))[:, None]
        return (-40 * (means - torch.tensor([0.4, 0.5, 0.6])).abs()).round().where(means < 0.99, torch.nan)


def paste_everywhere(image, patch):
    counts = (length - side + 1 for length, side in zip(image.shape[1:], patch.shape[1:], strict=True))
    for top, left in itertools.product(*map(range, counts)):
        patched = image.clone()
        patched[:, top : top + patch.shape[1], left : left + patch.shape[2]] = patch
        yield patched


@pytest.mark.parametrize("count", [1, 2, 3, 6])
@pytest.mark.parametrize(("size", "patch_size"), [((9, 14), (2, 3)), ((7, 7), (7, 1)), ((12, 5), (4, 4))])
def test_every_patch_position_is_covered(size, patch_size, count):
    image = torch.zeros(1, *size)
    masks = create_covering_masks(image[None], patch_size, count)
    union = masks.get_union(torch.arange(masks.mask_count)[:, None])
    patches = torch.stack(list(paste_everywhere(image, torch.ones(1, *patch_size)))).bool()
    assert masks.mask_count <= count**2 and (patches[:, None] <= union).flatten(2).all(2).any(1).all()


def test_mask_geometry_matches_the_paper():
    masks = create_covering_masks(torch.empty(0, 3, 224, 224), (32, 32), 6)
    assert masks.mask_count == 36 and masks.rows.sum(1).tolist() == [64] * 6


@pytest.mark.parametrize("fill", ["iht", "grey"])
def test_no_patch_changes_a_certified_prediction(fill):
    model = l0.DoubleMasking(MeanClassifier(), (2, 3), masks_per_axis=3, fill=fill)
    images = (torch.linspace(0.33, 0.67, 12).view(-1, 1, 1, 1) + 0.15 * torch.randn(12, 1, 7, 8)).clamp(0, 1)
    predictions, radii = model.certify(images)
    assert set(radii.tolist()) == {0, 2} and torch.equal(model(images).argmax(1), predictions)
    patches = [torch.full((1, 2, 3), value) for value in (0, 1, torch.nan, torch.inf)]
    unchanged, bare_unchanged = [], []
    for image, prediction in zip(images, predictions, strict=True):
        patched = torch.stack([x for patch in patches for x in paste_everywhere(image, patch)])
        unchanged.append((model(patched).argmax(1) == prediction).all())
        bare_unchanged.append((model.classifier(patched.nan_to_num(0.5, 1)).argmax(1) == prediction).all())
    certified = radii > 0
    assert torch.stack(unchanged)[certified].all() and not torch.stack(unchanged).all()
    assert not torch.stack(bare_unchanged)[certified].all()


def test_single_covering_mask_overrules_the_majority():
    class WhitePixelDetector(nn.Module):
        def forward(self, images):
            return torch.stack([torch.full((len(images),), 0.9), images.amax((1, 2, 3))], 1)

    model, image = l0.DoubleMasking(WhitePixelDetector(), 2, masks_per_axis=3), torch.zeros(1, 8, 8)
    assert model.certify(image).radii == 2
    image[:, :2, :2] = 1
    assert model.forward_undefended(image).argmax() == 1 and model(image).argmax() == 0


@pytest.mark.parametrize("corner_class", [0, 1])
def test_tied_majority_goes_to_the_lower_class(corner_class):
    class CornerDetector(nn.Module):
        """Predicts corner_class if exactly one top corner is masked, so no mask is unanimous."""

        def forward(self, images):
            is_one_masked = (images[:, 0, 0, 0] == 0.5) != (images[:, 0, 0, -1] == 0.5)
            return nn.functional.one_hot((is_one_masked == corner_class).long(), 2).float()

    model = l0.DoubleMasking(CornerDetector(), 2, masks_per_axis=2, fill="grey")
    assert [x.item() for x in model.certify(torch.zeros(1, 8, 8))] == [0, 0]


def test_values_under_a_mask_never_reach_the_classifier():
    model, inputs = l0.DoubleMasking(MeanClassifier(), 3, masks_per_axis=2), []
    model.classifier.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    images = torch.rand(1, 3, 12, 12).repeat(2, 1, 1, 1)
    images[1, :, :3, :3] = torch.tensor([torch.nan, torch.inf, 0])
    model(images)
    clean, patched = inputs[0].unflatten(0, (2, 4))
    assert [torch.equal(*pair) for pair in zip(clean, patched, strict=True)] == [True, False, False, False]


def test_certification_stops_at_the_first_failed_pair():
    model = l0.DoubleMasking(MeanClassifier(), 4, fill="grey")
    assert model.certify(torch.full((1, 27, 27), 0.2)).radii == 4 and model.classifier.pass_count == 666
    model.classifier.pass_count = 0  # One grey mask leaves this image in class 0, and two do not.
    assert model.certify(torch.full((1, 27, 27), 0.458)).radii == 0 and model.classifier.pass_count < 60


def test_nan_logits_are_not_certified():
    model = l0.DoubleMasking(MeanClassifier(), 2, masks_per_axis=3)
    assert [x.item() for x in model.certify(torch.ones(1, 8, 8))] == [-1, 0]
    assert model(torch.ones(1, 8, 8)).isnan().all()


@pytest.mark.parametrize(
    ("images", "cause"), [(255 * torch.rand(1, 3, 8, 8), r"outside \[0, 1\]"), (torch.rand(1, 8, 8, 3), "exceeds")]
)
def test_invalid_images_name_their_cause(images, cause):
    with pytest.raises(InputError, match=cause):
        l0.DoubleMasking(MeanClassifier(), 4)(images)


def test_checkpoint_certify_and_audit(tmp_path):
    classifier = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    l0.save(l0.DoubleMasking(classifier, 2, masks_per_axis=2), tmp_path / "model.safetensors")
    model, images = l0.load(tmp_path / "model.safetensors"), torch.eye(3)[..., None, None].repeat(1, 1, 12, 12)
    report = l0.certify(model, images, [0, 1, 0])
    assert report.radii.tolist() == [2, 2, -1] and str(report.result.certified.budgets[0].threat) == "2-pixel patch"
    audited = l0.evaluate(model, images[:1], [0], patch=2, preset="quick", audit=True)
    assert audited.certified_accuracy == audited.robust_accuracy == 1
    with pytest.raises(InputError, match="does not cover 12 pixels"):
        l0.certify(model, images, [0, 1, 0], pixels=12)
