"""``export_onnx``, and the range check in graphs from ``torch.onnx.export``."""

import json

import onnxruntime
import pytest
import torch
from torch import nn

import l0defense as l0
from l0defense.utils.errors import InputError


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x.flatten(1))


def test_interval_certificate_is_the_second_output(fashion, tmp_path):
    model, images = l0.load("fashion-mnist-certified"), fashion[0][:40]
    assert l0.export_onnx(model, tmp_path / "model.onnx").match_count == 16
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    logits, radius = session.run(["logits", "radius"], {"images": (images * 255).round().byte().numpy()})
    assert logits.tolist() == model(images).tolist() and radius.tolist() == model.certify(images).radii.tolist()
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.metadata["classes"]
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    assert __file__.rpartition("tests")[0].encode() not in (tmp_path / "model.onnx").read_bytes()
    with pytest.raises(Exception, match=r"expected: .*uint8"):
        session.run(None, {"images": images.numpy()})
    with pytest.raises(FileExistsError):
        l0.export_onnx(model, tmp_path / "model.onnx")


def test_single_logit_is_exported_as_two_classes_and_the_model_is_unchanged(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(4, 1)).double()
    l0.export_onnx(model, tmp_path / "model.onnx", image_shape=(1, 2, 2), classes=["no", "yes"])
    (output,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_outputs()
    assert (output.name, output.shape) == ("logits", ["batch", 2])
    assert model.training and model[2].weight.dtype == torch.float64 and model[2].weight.requires_grad


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (l0.DoubleMasking(nn.Flatten(), 2), {}, "DoubleMasking has data-dependent control flow"),
        (nn.Sequential(l0.ImpulseRepair(1), nn.Flatten()), {}, "ImpulseRepair"),
        (Apply(lambda x: x if x.max() > 0.5 else -x), {}, "no Python branch"),
        (Apply(lambda x: x + torch.rand_like(x)), {}, "randomised"),
        (Apply(lambda x: x - x.mean(0)), {}, "disagree on 16 of 16"),
        (nn.Flatten(), {"image_shape": None}, "does not record its input size"),
        (nn.Flatten(), {"classes": ["a", "b"]}, "2 class names and the model has 144 outputs"),
        (nn.Conv2d(3, 2, 12), {}, "does not take images of 1x12x12"),
    ],
)
def test_model_that_cannot_be_exported_names_the_cause(model, options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        l0.export_onnx(model, tmp_path / "model.onnx", **{"image_shape": (1, 12, 12), **options})
    assert not list(tmp_path.iterdir())


def load_trained_model(path):
    model = nn.Sequential(l0.Median(), nn.Flatten(), nn.Linear(16, 2))
    model.metadata = {"image_shape": [1, 4, 4]}
    l0.save(model, path)
    return l0.load(path)


@pytest.mark.parametrize("create_model", [load_trained_model, lambda _: nn.Sequential(l0.Quantize(3), nn.ReLU())])
def test_graph_from_torch_onnx_export_rejects_out_of_range_input(create_model, tmp_path):
    model, images = create_model(tmp_path / "model").eval(), torch.rand(3, 1, 4, 4)
    options = {"input_names": ["x"], "dynamic_shapes": ({0: "batch"},)}
    torch.onnx.export(model, (images[:2],), tmp_path / "model.onnx", **options)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    torch.testing.assert_close(torch.from_numpy(session.run(None, {"x": images.numpy()})[0]), model(images))
    for invalid in (images * 255, images - 0.5, images.where(images < images.max(), torch.nan)):
        with pytest.raises(Exception, match="out of data bounds"):
            session.run(None, {"x": invalid.numpy()})


def test_range_guard_changes_nothing_in_python(tmp_path):
    model, images = load_trained_model(tmp_path / "model"), 255 * torch.rand(3, 1, 4, 4)
    l0.save(model, tmp_path / "copy")
    assert torch.equal(l0.load(tmp_path / "copy")(images), model[1:](model[0](images)))


def test_uint8_error_advises_scaling():
    with pytest.raises(InputError, match="x / 255"):
        l0.load("mnist-iht")(torch.zeros(1, 1, 28, 28, dtype=torch.uint8))
