from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import l0defense as l0
from l0defense.data import SAMPLE, open_images
from l0defense.models import build_classifier
from l0defense.models.checkpoint import convert_to_channels_last
from l0defense.training import Adversary, Recipe, compute_metrics, engine, fit, loading, state
from l0defense.utils.errors import InputError

DATA = open_images(SAMPLE, "test")
VALIDATION, TRAINING = DATA.split(100)


def build_cnn():
    torch.manual_seed(0)
    model = nn.Sequential(l0.Repair(35, 10, iterations=2), build_classifier("paper-cnn", (1, 28, 28), 10))
    convert_to_channels_last(model)
    return model


def build_linear_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(784, 10))


def assert_equal_weights(actual, expected):
    assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)


@pytest.fixture
def fit_until_step(monkeypatch):
    """Calls ``fit`` and interrupts it before a given step. A snapshot is saved every second step."""
    monkeypatch.setattr(engine, "SEGMENT_STEPS", 2)
    monkeypatch.setattr(state, "SNAPSHOT_INTERVAL_SECONDS", -1)
    run_step = engine.Trainer.run_step

    def run_fit(step, *args, **kwargs):
        def run_or_interrupt(trainer, *batch):
            if trainer.state.step == step:
                raise KeyboardInterrupt
            return run_step(trainer, *batch)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(engine.Trainer, "run_step", run_or_interrupt)
            fit(*args, **kwargs)

    return run_fit


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "sgd", "rmsprop"])
def test_resumed_run_equals_uninterrupted_run(tmp_path, fit_until_step, capsys, optimizer):
    recipe = Recipe(epochs=2, batch_size=25, optimizer=optimizer, shift=1, noise=5, haze=0.1)
    arguments, snapshot = (TRAINING, recipe, Adversary("sparse", steps=1)), tmp_path / "snapshot"
    expected, resumed = build_cnn(), build_cnn()
    history = fit(expected, *arguments, validation=VALIDATION)
    fit_until_step(7, build_cnn(), *arguments, validation=VALIDATION, snapshot=snapshot)
    assert fit(resumed, *arguments, validation=VALIDATION, snapshot=snapshot, progress=True) == history
    assert "Resuming from step 6 of 8" in capsys.readouterr().err
    assert_equal_weights(resumed, expected)


def test_interrupted_model_instance_can_resume(tmp_path, fit_until_step):
    expected, resumed, recipe = build_linear_model(), build_linear_model(), Recipe(epochs=3)
    fit(expected, DATA, recipe)
    fit_until_step(3, resumed, DATA, recipe, snapshot=tmp_path / "snapshot")
    fit_until_step(7, resumed, DATA, recipe, snapshot=tmp_path / "snapshot")
    fit(resumed, DATA, recipe, snapshot=tmp_path / "snapshot")
    assert_equal_weights(resumed, expected)


@pytest.mark.parametrize(
    "changed", ["initial weights", "training images", "validation images", "recipe.epochs", "adversary.attack"]
)
def test_snapshot_of_another_run_is_refused_and_kept(tmp_path, fit_until_step, changed):
    pixels, snapshot = (DATA[:] * 255).round().byte().numpy()[:, 0], tmp_path / "snapshot"

    def build_arguments(changed=None):
        splits = {}
        for name, array in (("training images", pixels[:150].copy()), ("validation images", pixels[150:].copy())):
            array[-1, 0, 0] ^= changed == name
            path = tmp_path / f"{name}.npz"
            np.savez(path, x_train=array, y_train=DATA.labels[: len(array)].numpy())
            splits[name] = open_images(path, "train")
        return {
            "model": build_linear_model(seed=int(changed == "initial weights")),
            "data": splits["training images"],
            "validation": splits["validation images"],
            "recipe": Recipe(epochs=3 if changed == "recipe.epochs" else 2),
            "adversary": Adversary("sparse" if changed == "adversary.attack" else "none"),
            "snapshot": snapshot,
        }

    fit_until_step(4, **build_arguments())
    content, arguments = snapshot.read_bytes(), build_arguments(changed)
    with pytest.raises(FileExistsError, match=f"differs in: {changed};"):
        fit(**arguments)
    assert snapshot.read_bytes() == content
    assert_equal_weights(arguments["model"], build_arguments(changed)["model"])
    assert len(fit(**build_arguments())) == 2


def test_early_stopping_keeps_the_best_epoch_also_after_resuming(tmp_path, fit_until_step):
    # Wrong validation labels make the score fall as training proceeds.
    validation = replace(VALIDATION, labels=(VALIDATION.labels + 1) % 10)
    recipe, model, resumed = Recipe(epochs=30, early_stopping=3), build_linear_model(), build_linear_model()
    history = fit(model, TRAINING, recipe, validation=validation)
    best = history[-4]
    assert len(history) < 30 and best["validation_score"] == max(record["validation_score"] for record in history)
    assert compute_metrics(model, validation, 64) == (best["validation_accuracy"], best["validation_loss"])

    options = {"validation": validation, "snapshot": tmp_path / "snapshot"}
    fit_until_step(2 * len(history) - 1, build_linear_model(), TRAINING, recipe, **options)
    for _ in range(2):  # The second call resumes a run that has already stopped.
        resumed = build_linear_model()
        assert fit(resumed, TRAINING, recipe, **options) == history
        assert_equal_weights(resumed, model)


def test_early_stopping_requires_validation_images():
    with pytest.raises(InputError, match="early_stopping=2 needs validation images"):
        fit(build_linear_model(), DATA, Recipe(early_stopping=2))


def test_data_that_fits_is_decoded_once_and_gives_the_same_weights(monkeypatch):
    decoded_counts, get_batch = [], type(DATA).__getitem__

    def count_and_get_batch(images, indices):
        decoded_counts.append(len(batch := get_batch(images, indices)))
        return batch

    monkeypatch.setattr(type(DATA), "__getitem__", count_and_get_batch)
    cached, streamed, recipe = build_linear_model(), build_linear_model(), Recipe(epochs=3, shift=1)
    fit(cached, DATA, recipe)
    assert sum(decoded_counts) // len(DATA) == 1
    decoded_counts.clear()
    monkeypatch.setattr(loading, "HOST_CACHE_BYTES", 0)
    fit(streamed, DATA, recipe)
    assert sum(decoded_counts) // len(DATA) == 3
    assert_equal_weights(cached, streamed)


def test_mixed_precision_computes_in_bfloat16_and_trains_float32_weights():
    model, dtypes = build_linear_model(), set()
    model.register_forward_hook(lambda module, _, logits: dtypes.add(logits.dtype) if module.training else None)
    recipe = Recipe(epochs=10, learning_rate=0.02, mixed_precision=True)
    fit(model, DATA, recipe, Adversary("sparse", pixels=2, steps=1))
    assert dtypes == {torch.bfloat16} and model[2].weight.dtype == torch.float32
    assert compute_metrics(model, DATA)[0] > 0.8


def test_divergence_raises_and_is_not_saved(tmp_path):
    with pytest.raises(InputError, match="not finite at step"):
        fit(build_linear_model(), DATA, Recipe(optimizer="sgd", learning_rate=1e30), snapshot=tmp_path / "snapshot")
    assert not (tmp_path / "snapshot").exists()


class HostReadRecorder(TorchFunctionMode):
    """Records the calls that would make the host wait for an accelerator."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("item", "tolist", "nonzero", "cpu", "__bool__", "__int__", "__float__"):
            self.calls.append(function.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("attack", ["none", "sparse", "pgd"])
def test_step_does_not_read_tensors_on_the_host(monkeypatch, attack):
    recorder, run_step = HostReadRecorder(), engine.Trainer.run_step

    def run_recorded_step(*args):
        with recorder:
            return run_step(*args)

    monkeypatch.setattr(engine.Trainer, "run_step", run_recorded_step)
    model = nn.Sequential(l0.Quantize(3), build_classifier("coarse-cnn", (1, 28, 28), 10, levels=[0, 0.5, 1]))
    recipe = Recipe(epochs=1, optimizer="muon", flip=True, shift=1, warp=0.5, haze=0.1, noise=5, dither=0.1)
    fit(model, TRAINING, recipe, Adversary(attack, steps=2))
    assert recorder.calls == []
