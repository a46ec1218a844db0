"""Training, storing and evaluating patches."""

from dataclasses import replace

import foolbox
import pytest
import torch
from PIL import ExifTags, Image
from torch import nn

import l0defense as l0
from l0defense.attacks import PastedPatch, Patch, PatchPGD, PatchRS, train_patch
from l0defense.attacks.patch import create_patch_mask
from l0defense.attacks.window import WindowDistance
from l0defense.evaluation import load_results
from l0defense.recovery.patch_search import compute_roughness
from l0defense.threats import PatchThreat


class Texture(nn.Module):
    """Predicts 1 if the red channel has high total variation, and otherwise 0."""

    def forward(self, x):
        variation = ((x[:, 0, 1:] - x[:, 0, :-1]).square() + 1e-4).sqrt().mean((1, 2))
        return torch.stack([0.04 + 0 * variation, variation, *(-n - variation for n in range(1, 6))], 1) * 100


def create_ramps(count=6):
    return torch.linspace(0.3, 0.7, 48).view(48, 1).expand(count, 3, 48, 48) + 0.002 * torch.rand(count, 3, 48, 48)


def create_noise_patch(size=24, **options):
    return Patch(torch.rand(3, size, size).round(), create_patch_mask(size, "round"), **options)


@pytest.mark.parametrize("shape", ["round", "square"])
def test_pasted_patch_is_translated_and_rotated_within_its_size(shape):
    images, patch = torch.zeros(40, 3, 20, 31), Patch(0.1 + 0.9 * torch.rand(3, 12, 12), create_patch_mask(12, shape))
    pasted = patch.paste(images)
    assert (PatchThreat(12).measure(images, pasted) == 12).all() and (WindowDistance()(images, pasted) == 12).all()
    assert len({tuple(x[0].nonzero().amin(0).tolist()) for x in pasted}) > 20
    assert len(pasted.sum((1, 2, 3)).unique()) > 30 and not images.any()
    upright = patch.paste(images[:1, :, :12, :12], rotation=0)
    torch.testing.assert_close(upright[0], patch.pixels * patch.mask)
    assert WindowDistance()(images, patch.paste(images, min_scale=0.3)).min() < 7


def test_a_trained_patch_forces_its_class_on_other_images():
    patch = train_patch(Texture(), create_ramps(), 1, 24, steps=30)
    assert (Texture()(create_ramps()).argmax(1) == 0).all() and (
        Texture()(patch.paste(create_ramps())).argmax(1) == 1
    ).all()


def test_penalty_smooths_the_patch_and_follows_a_detector():
    def measure_roughness(**options):
        return compute_roughness(train_patch(Texture(), create_ramps(), 1, 24, steps=60, **options).pixels[None]).mean()

    plain = measure_roughness(roughness=1)
    assert measure_roughness(roughness=1e4) < plain / 3
    assert measure_roughness(roughness=1, is_detected=lambda x: torch.ones(len(x), dtype=torch.bool)) < plain / 3


@pytest.mark.parametrize("channels", [1, 3])
def test_png_round_trip(tmp_path, channels):
    patch = Patch(torch.randint(256, (channels, 9, 9)) / 255, create_patch_mask(9, "round"), target=4, adaptive=True)
    patch.save(tmp_path / "a.png")
    loaded = Patch.load(tmp_path / "a.png")
    assert torch.equal(loaded.pixels, patch.pixels) and torch.equal(loaded.mask, patch.mask)
    assert (loaded.target, loaded.adaptive, loaded.name) == (4, True, "a.png")
    with pytest.raises(FileExistsError):
        patch.save(tmp_path / "a.png")


def test_exif_orientation_applies_to_mask_and_colours(tmp_path):
    image, exif = Image.new("RGBA", (4, 4)), Image.Exif()
    image.putpixel((0, 0), (255, 0, 0, 255))
    exif[ExifTags.Base.Orientation] = 6
    image.save(tmp_path / "turned.png", exif=exif)
    patch = Patch.load(tmp_path / "turned.png")
    assert patch.mask[0].nonzero().tolist() == patch.pixels[0].nonzero().tolist() == [[0, 3]]


def test_any_square_image_loads_as_a_patch(tmp_path):
    Image.new("RGB", (5, 5), "red").save(tmp_path / "square.png")
    Image.new("RGB", (5, 6)).save(tmp_path / "oblong.png")
    patch = Patch.load(tmp_path / "square.png")
    assert patch.mask.all() and patch.target is None and patch.pixels[:, 0, 0].tolist() == [1, 0, 0]
    with pytest.raises(ValueError, match="6x5; pad it"):
        Patch.load(tmp_path / "oblong.png")


@pytest.mark.parametrize(
    "attack", [PatchPGD(step_size=0.05), PatchRS(queries=300), PastedPatch(create_noise_patch(), tries=3)]
)
def test_called_as_foolbox_attacks_with_other_bounds(attack):
    images, labels = 255 * create_ramps(), torch.zeros(6).long()
    model = foolbox.PyTorchModel(Texture().eval(), (0, 255), "cpu", {"std": 255})
    raw, clipped, success = attack(model, images, labels, epsilons=24)
    assert success.all() and torch.equal(raw, clipped) and PatchThreat(24).contains(images, raw, (0, 255)).all()
    assert (WindowDistance()(images, WindowDistance().clip_perturbation(images, raw, 5)) == 5).all()


def test_threat_rejects_changes_outside_one_window():
    clean = torch.zeros(3, 3, 10, 10)
    changed = clean.clone()
    changed[0, 0, 2, 2] = changed[0, 1, 5, 5] = changed[1, 0, 2, 2] = changed[1, 2, 2, 6] = 1
    assert PatchThreat(4).contains(clean, changed, (0, 1)).tolist() == [True, False, True]


def test_the_defence_stops_a_fixed_patch_but_not_one_made_against_it():
    model, images, labels = nn.Sequential(l0.PatchwiseIHT(24), Texture()), create_ramps(), [0] * 6
    report = l0.evaluate(model, images, labels, patch=create_noise_patch(target=1), preset="quick")
    (run,) = report.record["patches"]
    figures = [
        [run[c][name] for name in ("accuracy", "top5", "target_top1")] for c in ("clean", "attacked", "corrected")
    ]
    assert figures == [[1, 1, 0], [0, 1, 1], [1, 1, 0]] and report.corrected_accuracy == 1
    assert report.robust_accuracy == 0 and PatchThreat(24).contains(images, report.adversarials, (0, 1)).all()
    assert report.record["adaptive"][0]["stages"][-1]["name"] == "patch, pasted"
    last = l0.evaluate(model, images, [6] * 6, patch=create_noise_patch(), attacker="unaware").record["patches"][0][
        "clean"
    ]
    assert last["top5"] == 0 and "target_top1" not in last


def test_changed_patch_invalidates_the_journal(tmp_path):
    def attack_with(patch):
        report = l0.evaluate(
            Texture(), create_ramps(1).round(decimals=1), [0], patch=patch, attacker="unaware", journal=tmp_path
        )
        return report.adversarials

    torch.manual_seed(1)
    first = attack_with(patch := create_noise_patch())
    torch.manual_seed(1)
    assert not torch.equal(first, attack_with(replace(create_noise_patch(), pixels=1 - patch.pixels)))


@pytest.mark.parametrize(
    ("patch", "cause"),
    [
        (60, "choose <= 48"),
        (0, "patch >= 1"),
        (create_noise_patch(target=7), "forces class 7"),
        ("nowhere.png", "nowhere.png"),
    ],
)
def test_invalid_patch_names_its_cause(patch, cause):
    with pytest.raises(ValueError, match=cause):
        l0.evaluate(Texture(), create_ramps(), [0] * 6, patch=patch)


def test_from_the_command_line_to_the_report(cli, tmp_path):
    common = ["--model", "fashion-mnist-iht", "--data.source", "fashion-mnist-sample", "--samples", 20]
    command = ["patch", *common, "--size", 24, "--steps", 60, "--batch_size", 16, "--output", tmp_path / "bag.png"]
    assert "names 0 of the model's classes" in cli(*command, "--target", "toaster")[2]
    assert cli(*command, "--target", "Bag")[0] == 0
    adaptive = ["--attacker", "adaptive", "--roughness", 1, "--defence", "{name: PatchwiseIHT, size: 14}", "--steps", 2]
    assert cli(*command, "--target", 8, *adaptive, "--output", tmp_path / "smooth.png")[0] == 0
    patches = ["--patch", tmp_path / "bag.png", tmp_path / "smooth.png"]
    code, table, _ = cli("evaluate", *common, *patches, "--attacker", "unaware", "--output", tmp_path)
    bag, smooth = load_results(tmp_path / "results.json")[0]["patches"]
    assert (
        code == 0 and "Only fixed patches" in table and "bag.png, 24 pixels" in (tmp_path / "report.html").read_text()
    )
    assert (
        bag["target"] == 8
        and bag["attacked"]["target_top1"] > 0.6
        and (bag["adaptive"], smooth["adaptive"]) == (False, True)
    )
    sized = ["--patch", 14, "--attacker", "both", "--preset", "quick", "--output", tmp_path / "sized"]
    assert "14-pixel patch, patch-pgd" in cli("evaluate", *common, *sized)[1]
