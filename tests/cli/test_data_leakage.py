"""No command scores an image on which the model or a patch was trained."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import l0defense as l0
from l0defense.attacks import Patch
from l0defense.cli.commands.patch import patch
from l0defense.cli.data_loading import load_samples
from l0defense.data import Data
from l0defense.training import Recipe, run
from l0defense.utils.errors import InputError
from l0defense.utils.files import lock_output


def write_images(root, identifiers):
    """The first pixel of each image is its identifier."""
    for identifier in identifiers:
        path = root / f"class{identifier % 2}" / f"{identifier}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (16, 16), identifier).save(path)
    return Data(str(root))


def get_identifiers(images):
    return (images[:][:, 0, 0, 0] * 255).round().int().tolist()


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Returns the model, and the identifiers that ``fit`` received for training and for validation."""
    received, fit = [], run.fit

    def record_and_fit(model, images, *arguments, validation, **options):
        received[:] = set(get_identifiers(images)), set(get_identifiers(validation))
        return fit(model, images, *arguments, validation=validation, **options)

    def train_model(data, **options):
        path = str(tmp_path / "model.safetensors")
        options = {"recipe": Recipe(epochs=1), "validation": 0.2, "overwrite": True, "progress": False} | options
        run.train(path, data, {"name": "none"}, device="cpu", **options)
        return l0.load(path), *received

    monkeypatch.setattr(run, "fit", record_and_fit)
    return train_model


def load_identifiers(data, model, split="test", patches=()):
    return set(get_identifiers(load_samples(data, model, model.metadata, split, 1000, patches)))


def test_splits_stay_disjoint_after_files_are_added_copied_and_renamed(tmp_path, train, caplog):
    data = write_images(tmp_path / "photos", range(40))
    model, training, validation = train(data)
    test = load_identifiers(data, model)
    assert (len(training), len(validation), len(test)) == (28, 8, 4) and training | validation | test == set(range(40))
    assert "Excluded 36 of 40" in caplog.text

    for index, path in enumerate(sorted((tmp_path / "photos").rglob("*.png"))):
        shutil.copy(path, path.with_name(f"copy-{index}.png"))
        path.rename(path.with_name(f"renamed-{99 - index}.png"))
    assert train(data)[1:] == (training, validation)
    write_images(tmp_path / "photos", range(40, 43))
    assert load_identifiers(data, model) == test | {40, 41, 42}
    assert load_identifiers(data, model, "validation") == validation


def test_evaluate_scores_only_held_out_images(cli, tmp_path, train):
    data = write_images(tmp_path / "photos", range(40))
    _, training, validation = train(data)
    options = ["--data.source", data.source, "--pixels", 0, "--preset", "quick", "--output", tmp_path / "out"]
    assert cli("evaluate", "--model", tmp_path / "model.safetensors", *options)[0] == 0
    files = json.loads((tmp_path / "out" / "results.json").read_text())["evaluations"][0]["files"]
    assert set(files) == {f"class{index % 2}/{index}.png" for index in set(range(40)) - training - validation}


def test_separate_source_is_used_whole(tmp_path, train):
    model, *_ = train(write_images(tmp_path / "photos", range(20)))
    assert load_identifiers(write_images(tmp_path / "other", range(20, 50)), model) == set(range(20, 50))


def test_training_copy_in_a_test_split_is_excluded(tmp_path, train):
    write_images(tmp_path / "photos" / "train", range(20))
    write_images(tmp_path / "photos" / "test", range(18, 25))
    model, training, validation = train(Data(str(tmp_path / "photos")))
    assert training | validation == set(range(20))
    assert load_identifiers(Data(str(tmp_path / "photos")), model) == set(range(20, 25))


def test_reordered_npz_of_another_dtype_keeps_its_splits(tmp_path, train):
    path, pixels = tmp_path / "a.npz", np.arange(40, dtype=np.uint8)[:, None, None].repeat(16, 1).repeat(16, 2)
    np.savez(path, x=pixels, y=np.arange(40) % 2)
    model, training, validation = train(Data(str(path)))
    np.savez(path, x=pixels[::-1] / 255, y=np.arange(40)[::-1] % 2)
    assert load_identifiers(Data(str(path)), model) == set(range(40)) - training - validation
    assert load_identifiers(Data(str(path)), model, "validation") == validation


def test_source_with_only_training_images_raises(tmp_path, train):
    data = write_images(tmp_path / "photos", range(20))
    model, *_ = train(data, test=0)
    with pytest.raises(InputError, match="was used in training"):
        load_identifiers(data, model)


def test_checkpoint_without_hashes_rejects_a_source_that_may_contain_its_training_images(tmp_path, train):
    data = write_images(tmp_path / "photos", range(20))
    model, *_ = train(data, test=0)
    del model.metadata["training"]["image_hashes"], model.metadata["training"]["validation_hashes"]
    for split in ("test", "validation"):
        with pytest.raises(InputError, match="does not record"):
            load_identifiers(data, model, split)
    assert len(load_identifiers(write_images(tmp_path / "few", range(20, 25)), model)) == 5
    assert len(load_identifiers(write_images(tmp_path / "new_test", range(20, 60)), model)) == 40


@pytest.mark.parametrize("same_source", [True, False])
def test_patch_training_images_are_excluded(tmp_path, train, monkeypatch, same_source):
    data = write_images(tmp_path / "photos", range(40))
    model, training, validation = train(data)
    data = data if same_source else write_images(tmp_path / "other", range(40, 60))
    received = set()

    def record_images(model, images, *arguments, **options):
        received.update(get_identifiers(images))
        return Patch(torch.zeros(1, 2, 2), torch.ones(1, 2, 2, dtype=torch.bool))

    monkeypatch.setattr("l0defense.cli.commands.patch.train_patch", record_images)
    patch(0, data, str(tmp_path / "model.safetensors"), output=str(tmp_path / "patch.png"))
    write_images(tmp_path / ("photos" if same_source else "other"), [99])
    scored = load_identifiers(data, model, patches=[Patch.load(tmp_path / "patch.png")])
    if same_source:
        assert received == training and scored == {*range(40), 99} - training - validation
    else:
        assert len(received) == 10 and scored == {*range(40, 60), 99} - received


def test_locked_output_raises(tmp_path, train):
    data = write_images(tmp_path / "photos", range(4))
    with lock_output(tmp_path / "model.safetensors"), pytest.raises(FileExistsError, match="another run"):
        train(data)
    with lock_output(tmp_path / "patch.png"), pytest.raises(FileExistsError, match="another run"):
        patch(0, data, "mnist-iht", output=str(tmp_path / "patch.png"))
