"""``ImpulseRepair`` on photos, text and drawings."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from torchvision.transforms.functional import to_pil_image, to_tensor

from l0defense import ImpulseRepair, Median
from l0defense.utils.errors import InputError

repair = ImpulseRepair()


def create_photo(side=128):
    """An 8-bit image with shading, soft edges and oriented texture, and no saturated value."""
    rows, columns = torch.meshgrid(torch.arange(side), torch.arange(side), indexing="ij")
    rings = torch.hypot(rows - 40.0, columns - 50.0)
    luma = 0.45 + 0.1 * torch.sin(rings / 6).mul(4).tanh() + 0.05 * torch.sin(0.9 * rows + 0.4 * columns)
    chroma = torch.stack([rows, columns, -rows]) / side / 8
    return ((luma + chroma + 0.003 * torch.randn(side, side)) * 255).round() / 255


def add_noise(clean, noise_type, density):
    draw = torch.rand_like(clean if noise_type.endswith("per channel") else clean[0])
    impulses = torch.rand_like(clean) if noise_type == "random colours" else (draw < density / 2).float()
    return torch.where(draw < density, impulses, clean)


def draw_text(lines, size, font_size=12, antialiased=False):
    image = Image.new("L", size, 255)
    draw = ImageDraw.Draw(image)
    draw.fontmode = "L" if antialiased else "1"
    for index, line in enumerate(lines):
        draw.text((2, index * (font_size + 1)), line, fill=0, font=ImageFont.load_default(font_size))
    return to_tensor(image)


def draw_diagram():
    image, generator = Image.new("RGB", (160, 160), "white"), np.random.default_rng(0)
    draw = ImageDraw.Draw(image)
    for _ in range(12):
        draw.line(generator.integers(0, 100, 4).tolist(), fill=tuple(generator.integers(0, 256, 3).tolist()))
    draw.rectangle((110, 10, 150, 40), fill="navy")
    draw.point([(column, 120) for column in range(5, 150, 4)] + [(20, 145), (100, 150)], fill="black")
    return to_tensor(image)


def draw_dot_grid(spacing):
    image = torch.ones(3, 200, 200)
    image[:, 3::spacing, 3::spacing] = 0.4
    return image


@pytest.mark.parametrize("density", [0.002, 0.01, 0.1, 0.25])
@pytest.mark.parametrize("noise_type", ["salt-and-pepper", "salt-and-pepper per channel", "random colours"])
def test_noise_is_removed_with_half_the_error_of_a_median_at_the_true_positions(noise_type, density):
    clean = create_photo()
    noisy = add_noise(clean, noise_type, density)
    restored = repair(noisy)
    baseline = torch.where(noisy != clean, Median()(noisy), clean)
    assert (restored - clean).square().sum() < (baseline - clean).square().sum() / 2
    assert ((restored != noisy).any(0) & (noisy == clean).all(0)).float().mean() < density / 10


def test_unaffected_channels_keep_their_values():
    clean = create_photo()
    noisy = add_noise(clean, "salt-and-pepper per channel", 0.02)
    assert torch.equal(repair(noisy) != noisy, noisy != clean)


def test_density_is_estimated_for_each_image_of_a_batch():
    clean = create_photo()
    batch = torch.stack([clean, add_noise(clean, "salt-and-pepper", 0.01), add_noise(clean, "random colours", 0.1)])
    changed_fractions = (repair(batch) != batch).any(1).float().mean((1, 2))
    assert changed_fractions.tolist() == pytest.approx([0, 0.01, 0.1], rel=0.2)


@pytest.mark.parametrize("antialiased", [False, True])
@pytest.mark.parametrize("font_size", [7, 9, 12, 16])
def test_clean_text_is_unchanged(font_size, antialiased):
    numbers = [" ".join(f"{value:.1f}" for value in row) for row in (torch.rand(20, 16) * 20).tolist()]
    for lines, size in [
        (["", "Dose: 1.5 mg, 2.25 ml; total 10.75"], (320, 40)),
        (["1.5 2.25 7.1"], (50, font_size + 2)),
        (numbers, (160, 128)),
        (["Index . . . . . . . . . . . . 5", "", ".", "..", ""] * 2, (160, 128)),
    ]:
        image = draw_text(lines, size, font_size, antialiased)
        assert torch.equal(repair(image), image) and torch.equal(repair(1 - image), 1 - image)


@pytest.mark.parametrize(
    "create_image",
    [
        create_photo,
        draw_diagram,
        lambda: draw_dot_grid(4),
        lambda: draw_dot_grid(10),
        lambda: draw_dot_grid(16),
        lambda: to_tensor(to_pil_image(create_photo() / 3).convert("1")),
        lambda: to_tensor(Image.linear_gradient("L").convert("1")),
    ],
    ids=["photo", "diagram", "grid-4", "grid-10", "grid-16", "dithered-photo", "dithered-gradient"],
)
def test_clean_image_is_unchanged(create_image):
    image = create_image()
    assert torch.equal(repair(image), image)


def test_noise_is_removed_from_a_page_and_its_text_is_preserved():
    clean = draw_text(["", "Dose: 1.5 mg, 2.25 ml; total 10.75"], (240, 120)).repeat(3, 1, 1)
    noisy = add_noise(clean, "random colours", 0.01)
    errors, is_intact = (repair(noisy) - clean).abs().amax(0), (noisy == clean).all(0)
    assert errors[is_intact].max() < 0.1 and errors[40:].max() < 0.1


def test_non_finite_values_are_replaced_without_affecting_others():
    clean = create_photo()
    corrupted = clean.clone()
    corrupted[:, 5, 5], corrupted[0, 0, 0], corrupted[1, 60:63, 60:63] = torch.nan, torch.inf, -torch.inf
    restored = repair(corrupted)
    assert torch.equal(restored != clean, ~corrupted.isfinite()) and (restored - clean).abs().max() < 0.05


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 1, 30), (2, 30, 2), (4, 7, 9)])
def test_small_image_is_supported(shape):
    x = torch.full(shape, 0.5)
    x[:, 0, 0] = torch.nan
    torch.testing.assert_close(repair(x), torch.full(shape, 0.5))


def test_gradient_is_the_identity():
    x, weights = add_noise(create_photo(), "salt-and-pepper", 0.05).requires_grad_(), torch.rand(3, 128, 128)
    assert torch.equal(torch.autograd.grad(repair(x), x, weights)[0], weights)


def test_values_outside_the_unit_range_raise():
    with pytest.raises(InputError, match=r"ImpulseRepair takes finite images in \[0, 1\]"):
        repair(create_photo() * 255)
