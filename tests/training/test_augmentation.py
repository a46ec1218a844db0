import torch

from l0defense.training import Recipe
from l0defense.training.augmentation import (
    add_haze,
    add_sparse_noise,
    build_augmentations,
    erase_squares,
    flip_images,
    shift_images,
    warp_images,
)


def test_sparse_noise_changes_at_most_max_pixels():
    images = torch.full((300, 3, 9, 9), 0.5)
    changed_counts = (add_sparse_noise(images, 4) != images).any(1).sum((1, 2))
    assert changed_counts.unique().tolist() == [0, 1, 2, 3, 4]


def test_shift_and_flip_reach_exactly_the_expected_positions():
    images = torch.zeros(300, 3, 9, 9)
    images[:, :, 4, 2] = 1
    indices = shift_images(flip_images(images), 1)[:, 0].flatten(1).argmax(1)
    assert (indices // 9).unique().tolist() == [3, 4, 5]
    assert (indices % 9).unique().tolist() == [1, 2, 3, 5, 6, 7]


def test_cutout_erases_one_square_that_the_border_may_clip():
    erased = erase_squares(torch.ones(400, 3, 9, 12), 3) == 0.5
    heights, widths = erased[:, 0].any(2).sum(1), erased[:, 0].any(1).sum(1)
    assert heights.unique().tolist() == widths.unique().tolist() == [2, 3]
    assert torch.equal(erased.sum((1, 2, 3)), 3 * heights * widths) and erased.any(0).all()


def test_warp_displaces_pixels_smoothly_without_interpolating():
    images = torch.arange(20.0 * 30).view(1, 1, 20, 30).repeat(50, 2, 1, 1)
    warped = warp_images(images, 1.0)
    row_offsets, column_offsets = warped // 30 - images // 30, warped % 30 - images % 30
    assert torch.equal(warped, warped.round()) and torch.equal(warped[:, 0], warped[:, 1])
    assert not torch.equal(warped[0], warped[1])
    assert 0.6 < row_offsets.std() < 1.2 and 0.6 < column_offsets.std() < 1.2
    assert column_offsets.diff().abs().mean() < 0.3


def test_haze_adds_noise_or_raises_the_black_level():
    images = torch.zeros(200, 1, 20, 20)
    images[..., 0] = 1
    output = add_haze(images, 0.1)
    black, white = output[..., 1:].flatten(1), output[..., 0].flatten(1)
    raised = (black == black[:, :1]).all(1)
    assert 70 < raised.sum() < 130 and output.min() == 0 and output.max() == 1
    assert 0 < black[raised].min() < 0.02 and 0.08 < black[raised].max() <= 0.1 and (white[raised] == 1).all()
    assert 0.03 < black[~raised].std(1).max() < 0.07


def test_haze_share_is_the_fraction_of_changed_images():
    (augmentation,) = build_augmentations(Recipe(haze=0.1, haze_share=0.4))
    assert 350 < (augmentation(torch.full((1000, 1, 1, 1), 0.5)) != 0.5).sum() < 450


def test_default_recipe_has_no_augmentations():
    assert build_augmentations(Recipe()) == []
