"""Compatibility of the layers with compilers, exporters and attack libraries."""

import foolbox
import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchvision.transforms import v2

import l0defense as l0
from l0defense.models.building import DEFENCES

LAYERS = {
    "compress": l0.Compress(10, transform="haar"),
    "iht": l0.IHT(10, 4, iterations=2),
    "blocks": l0.Repair(6, 2, iterations=2, block=8),
    "soft": l0.Repair(10, 20, iterations=2, soft=True),
    "patchwise": l0.PatchwiseIHT(6, iterations=1),
    "median": l0.Median(),
    "jpeg": l0.JPEG(75),
    "bit-depth": l0.BitDepth(3),
    "impulse": l0.ImpulseRepair(iterations=1),
    "quantize": l0.Quantize([0, 0.1, 0.5, 1]),
    "torch path": l0.Repair(10, 4, iterations=2, backend="torch"),
    "cosamp": l0.CoSaMP(10),
    "pursuit": l0.BasisPursuit(10, 0.5),
    "joint": l0.JointBasisPursuit(10, 1.5),
    "dantzig": l0.DantzigSelector(10, 0.45, 0.4),
    "cad": l0.CAD(10, pixels=4, false_alarms=0.1).fit(
        torch.rand(30, 3, 12, 16, generator=torch.Generator().manual_seed(0))
    ),
}
parametrize_layers = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


def sample_batch(batch_size=3):
    return torch.rand(batch_size, 3, 12, 16)


def test_every_registered_layer_has_a_case():
    builtin_classes = [cls for cls in DEFENCES.values() if cls.__module__.startswith("l0defense.")]
    assert {type(layer) for layer in LAYERS.values()} == {cls for cls in builtin_classes if issubclass(cls, l0.Defence)}


@parametrize_layers
def test_layer_compiles_as_one_graph(layer):
    torch.compiler.reset()
    compiled, x, weights = torch.compile(layer, fullgraph=True, backend="aot_eager"), sample_batch(), sample_batch(5)
    assert_close(compiled(x), layer(x))
    x = sample_batch(5).requires_grad_()  # Another batch size compiles a graph with a dynamic batch.
    outputs = compiled(x), layer(x)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(output, x, weights)[0] for output in outputs))


def test_layer_compiles_with_inductor():
    torch.compiler.reset()
    layer, x = LAYERS["iht"], sample_batch()
    assert_close(torch.compile(layer, fullgraph=True)(x), layer(x))


@parametrize_layers
def test_exports_and_runs_in_onnxruntime_with_a_dynamic_batch(layer, tmp_path):
    if isinstance(layer, l0.ImpulseRepair):
        with pytest.raises(ValueError, match="cannot be exported"):
            torch.export.export(layer, (sample_batch(),))
        return
    program = torch.export.export(layer.eval(), (sample_batch(),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    x = sample_batch(5)
    if isinstance(layer, l0.IHT | l0.Repair):
        x[0, 0, 0, 0], x[1, 1, 1, 1] = torch.nan, torch.inf
    assert_close(program.module()(x), layer(x))
    torch.onnx.export(program, f=tmp_path / "layer.onnx", input_names=["x"])
    (actual,) = onnxruntime.InferenceSession(tmp_path / "layer.onnx").run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(actual), layer(x))


def test_export_with_explicit_kernel_backend_raises():
    with pytest.raises(ValueError, match="cannot be exported"):
        torch.export.export(l0.IHT(10, 4, backend="numba"), (sample_batch(),))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore")
@parametrize_layers
def test_jit_trace_is_independent_of_example_values_and_batch_size(layer):
    traced, x = torch.jit.trace(layer, torch.full((2, 3, 12, 16), 0.5), check_trace=False), sample_batch(5)
    assert_close(traced(x), layer(x))


@parametrize_layers
def test_layer_runs_as_torchvision_transform(layer):
    pixels = np.random.default_rng(0).integers(0, 256, (12, 16, 3), dtype=np.uint8)
    preprocessing = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    actual = v2.Compose([*preprocessing, layer, v2.Normalize([0] * 3, [1] * 3)])(pixels)
    assert_close(actual, layer(v2.Compose(preprocessing)(pixels).as_subclass(torch.Tensor)))


@parametrize_layers
def test_layer_runs_in_foolbox_and_art(layer):
    from art.estimators.classification import PyTorchClassifier

    model, x = nn.Sequential(layer, nn.Flatten(), nn.Linear(576, 4)).eval(), sample_batch()
    labels = model(x).argmax(1)
    assert foolbox.attacks.LinfPGD(steps=10, rel_stepsize=0.2)(
        foolbox.PyTorchModel(model, (0, 1), "cpu"), x, labels, epsilons=0.3
    )[2].all()
    wrapped = PyTorchClassifier(model, nn.CrossEntropyLoss(), (3, 12, 16), 4, device_type="cpu")
    gradient = wrapped.loss_gradient(x.numpy(), np.eye(4, dtype=np.float32)[labels])
    assert_close(
        torch.from_numpy(gradient),
        torch.autograd.grad(nn.functional.cross_entropy(model(x.requires_grad_()), labels), x)[0],
    )
