import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import l0defense as l0
from l0defense.certification import partition_vote
from l0defense.certification.lattices import recover_views
from l0defense.protocols import Certifiable, ClassifierWrapper
from l0defense.utils.errors import InputError, InputTypeError


class BrightnessClassifier(nn.Module):
    """Logits that are rounded, so that they tie, and that are NaN for a mean below -100."""

    def __init__(self, class_count=2, raises_above=math.inf):
        super().__init__()
        self.centres, self.raises_above = torch.linspace(0, 1, class_count), raises_above

    def forward(self, views):
        if (views > self.raises_above).any():
            raise ValueError("value out of range")
        means = views.mean((1, 2, 3))[:, None]
        return (-4 * (means - self.centres).abs()).round().where(means > -100, math.nan)


def build_cnn(**batch_norm_options):
    features = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8, **batch_norm_options), nn.ReLU(), nn.Dropout()
    return nn.Sequential(*features, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 4))


def enumerate_changes(image, pixel_count, values):
    """Every image in which ``pixel_count`` pixels are set to any of ``values``."""
    positions = torch.tensor(list(itertools.combinations(range(image.numel()), pixel_count)), dtype=torch.long)
    assignments = torch.tensor(list(itertools.product(values, repeat=pixel_count)))
    changed = image.flatten().repeat(len(positions), len(assignments), 1)
    changed.scatter_(2, *torch.broadcast_tensors(positions[:, None], assignments))
    return changed.view(-1, *image.shape)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(("shape", "stride"), [((2, 2), 2), ((3, 4), (2, 3)), ((1, 8), (1, 7))])
def test_exhaustive_search_finds_no_change_within_the_radius(shape, stride, class_count):
    model = l0.PartitionVote(BrightnessClassifier(class_count), stride)
    images = (torch.rand(12, 1, 1, 1) + 0.2 * torch.randn(12, 1, *shape)).mul(4).round().clamp(0, 4) / 4
    images[::4, 0, 0, 1] = math.nan
    predictions, radii = model.certify(images)
    assert len(radii.unique()) > 1
    assert torch.equal(model(images).argmax(1), predictions)
    values = [-1e3, -5.0, 0.0, 0.5, 1.0, 5.0, math.inf, math.nan]
    for image, prediction, radius in zip(images, predictions, radii.tolist(), strict=True):
        scores = model(enumerate_changes(image, radius, values))
        assert scores.isfinite().all()
        assert (scores.argmax(1) == prediction).all()
        if class_count == 2:  # The radius is exact.
            assert (model(enumerate_changes(image, radius + 1, [-5.0, 5.0])).argmax(1) != prediction).any()


@pytest.mark.parametrize("size", [None, (9, 4), 2])
@pytest.mark.parametrize("value", [1e30, math.inf, math.nan])
def test_each_pixel_affects_only_its_own_view(size, value):
    model = l0.PartitionVote(build_cnn(), (2, 3), size=size).train()
    images = torch.rand(1, 3, 7, 8).repeat(56, 1, 1, 1)
    expected = model.compute_view_logits(images)
    rows, columns = torch.arange(56) // 8, torch.arange(56) % 8
    images[torch.arange(56), :, rows, columns] = value
    changed = (model.compute_view_logits(images) != expected).any(2)
    assert torch.equal(changed, functional.one_hot(rows % 2 * 3 + columns % 3).bool())


def test_view_that_raises_abstains():
    model = l0.PartitionVote(BrightnessClassifier(raises_above=10), 3)
    images = torch.ones(2, 1, 6, 6)
    images[0, 0, :2, :2] = 1e6
    with pytest.warns(RuntimeWarning, match="value out of range"):
        predictions, radii = model.certify(images)
    assert predictions.tolist() == [1, 1]
    assert radii.tolist() == [2, 4]
    with pytest.raises(ValueError, match="value out of range"):
        model(torch.full((1, 1, 6, 6), 1e6))


def test_out_of_memory_is_not_an_abstention():
    def raise_for_bright_views(module, inputs):
        if inputs[0].max() > 0.5:
            raise torch.OutOfMemoryError

    model = l0.PartitionVote(BrightnessClassifier(), 2)
    model.classifier.register_forward_pre_hook(raise_for_bright_views)
    with pytest.raises(torch.OutOfMemoryError):
        model(torch.eye(2)[None])


def test_vote_ignores_training_mode_and_leaves_it_unchanged():
    model, images = l0.PartitionVote(build_cnn(), 3).train(), torch.rand(5, 3, 9, 9)
    logits = model.compute_view_logits(images)
    assert all(module.training for module in model.modules())
    assert model.classifier[1].num_batches_tracked == 0
    assert torch.equal(logits, model.eval().compute_view_logits(images))


def test_batch_norm_without_running_statistics_is_rejected():
    with pytest.raises(InputError, match=r"classifier\.1 has no running statistics"):
        l0.PartitionVote(build_cnn(track_running_stats=False), 2).eval()(torch.rand(2, 3, 8, 8))


def test_views_are_aligned_with_the_image():
    ramp = (torch.arange(41.0)[:, None] + 2 * torch.arange(47.0)).expand(1, 1, -1, -1)
    views = recover_views(ramp, torch.arange(12)[None], (3, 4), (41, 47))
    torch.testing.assert_close(views[0, :, 0, 8:-8, 8:-8], ramp[0, :, 8:-8, 8:-8].expand(12, -1, -1))


@pytest.mark.parametrize("size", [(30, 50), (7, 9)])
def test_stride_one_matches_bicubic_resize(size):
    images = torch.rand(2, 3, 20, 24)
    expected = functional.interpolate(images, size, mode="bicubic", antialias=True)
    views = recover_views(images, torch.zeros(2, 1, dtype=torch.long), (1, 1), size)[:, 0]
    torch.testing.assert_close(views[..., 2:-2, 2:-2], expected[..., 2:-2, 2:-2], atol=1e-5, rtol=0)


@pytest.mark.parametrize("chunk_views", [4, 20])
def test_chunks_bound_the_batch_size_and_keep_scores_and_gradients(monkeypatch, chunk_views):
    model, images = l0.PartitionVote(build_cnn(), 3, size=6), torch.rand(5, 3, 10, 11, requires_grad=True)

    def compute_outputs():
        surrogate = model.forward_surrogate(images)
        return model(images), surrogate, torch.autograd.grad(surrogate[:, 0].sum(), images)

    expected, batch_sizes = compute_outputs(), []
    monkeypatch.setattr(partition_vote, "get_chunk_size", lambda size, images: chunk_views)
    model.classifier.register_forward_pre_hook(lambda module, inputs: batch_sizes.append(len(inputs[0])))
    torch.testing.assert_close(compute_outputs(), expected)
    assert max(batch_sizes) <= chunk_views


def test_certify_classifies_each_view_once():
    model, batch_sizes = l0.PartitionVote(build_cnn(), (2, 5)), []
    model.classifier.register_forward_pre_hook(lambda module, inputs: batch_sizes.append(len(inputs[0])))
    model.certify(torch.rand(3, 3, 10, 10))
    assert sum(batch_sizes) == 30


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_unbatched_input_matches_batched(dtype):
    model = l0.PartitionVote(build_cnn(), 3, size=8).to(dtype).eval()
    images = torch.rand(1, 3, 10, 13, dtype=dtype)
    for method in (model, model.forward_surrogate, model.forward_undefended):
        torch.testing.assert_close(method(images[0]), method(images)[0])
    assert [output.shape for output in model.certify(images[0])] == [(), ()]
    assert model.forward_training(images[0]).shape == (4,)


def test_empty_batch_gives_empty_outputs():
    model, images = l0.PartitionVote(build_cnn(), 2), torch.rand(0, 3, 8, 8)
    assert model(images).shape == (0, 4)
    assert model.certify(images).radii.shape == (0,)


@pytest.mark.parametrize("logit_scale", [1e-3, 1.0, 1e3])
def test_surrogate_gradient_finds_an_attack_of_radius_plus_one_pixels(logit_scale):
    linear = nn.Linear(36, 2)
    with torch.no_grad():
        linear.weight.copy_(torch.tensor([[-1.0], [1.0]]) * logit_scale / 36)
        linear.bias.copy_(torch.tensor([0.5, -0.5]) * logit_scale)
    model = l0.PartitionVote(nn.Sequential(nn.Flatten(), linear), 3)
    assert isinstance(model, Certifiable)
    assert isinstance(model, ClassifierWrapper)
    image = 0.4 + 0.02 * torch.rand(1, 6, 6)
    assert model.certify(image).radii == 4
    for _ in range(5):
        assert model(image).argmax() == 0
        scores = model.forward_surrogate(image.requires_grad_())
        (gradient,) = torch.autograd.grad(scores[1] - scores[0], image)
        image = image.detach()
        image.view(-1)[(gradient * (1 - image)).argmax()] = 1
    assert model(image).argmax() == 1


def test_training_logits_come_from_one_random_view_per_image():
    model, images = l0.PartitionVote(build_cnn(), 2).eval(), torch.rand(1, 3, 8, 8).expand(64, -1, -1, -1)
    logits = model.forward_training(images)
    matches = torch.isclose(logits[:, None], model.compute_view_logits(images), atol=1e-6).all(2)
    assert matches.any(1).all()
    assert matches.any(0).all()
    assert logits.requires_grad


def test_export_keeps_scores_for_another_batch_size():
    model, images = l0.PartitionVote(build_cnn(), 3, size=8).eval(), torch.rand(5, 3, 10, 11)
    images[0, 0, 0, 0] = math.nan
    program = torch.export.export(model, (images[:2],), dynamic_shapes=({0: torch.export.Dim("batch")},))
    torch.testing.assert_close(program.module()(images), model(images))


@pytest.mark.parametrize(
    ("options", "images", "message"),
    [
        ({"stride": 0}, torch.rand(3, 8, 8), "stride=0"),
        ({"stride": (1, 2, 3)}, torch.rand(3, 8, 8), r"stride=\(1, 2, 3\)"),
        ({"stride": 2, "size": 2.5}, torch.rand(3, 8, 8), "size=2.5"),
        ({"stride": 4}, torch.rand(8, 8, 3), "8x3 image"),
        ({"stride": 2}, torch.rand(8, 8), r"shape \(8, 8\)"),
        ({"stride": 2}, torch.zeros(3, 8, 8, dtype=torch.uint8), "torch.uint8"),
        ({"stride": 2}, torch.rand(3, 8, 8), r"classifier returns shape \(1, 3, 8, 8\)"),
    ],
)
def test_invalid_input_names_the_cause(options, images, message):
    with pytest.raises((InputError, InputTypeError), match=message):
        l0.PartitionVote(nn.Identity(), **options)(images)
