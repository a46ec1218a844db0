import json
import os

import pytest
import safetensors.torch
import torch
from torch import nn

import l0defense as l0
from l0defense.layers.thermometer import Thermometer
from l0defense.models import CLASSIFIERS, Normalize, build_classifier
from l0defense.utils.errors import InputError


class UserClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3 * 16 * 16, 2)
        self.offset = nn.Buffer(torch.tensor([0.3]), persistent=False)

    def forward(self, x):
        return self.linear(x.view(len(x), -1) - self.offset)


def rewrite_header(path, remove=(), **changes):
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["l0defense"]) | changes
    text = json.dumps({key: value for key, value in header.items() if key not in remove})
    safetensors.torch.save_file(safetensors.torch.load(path.read_bytes()), path, {"l0defense": text})


def create_node(type_name, **arguments):
    return {"type": type_name, "arguments": arguments}


def create_sequential_node(child, count):
    return {"type": "Sequential", "children": [[str(index), child] for index in range(count)]}


def double_input(module, inputs):
    return 2 * inputs[0]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def saved_path(path):
    l0.save(nn.Sequential(l0.IHT(5, 2), nn.Flatten(), nn.Linear(16, 2)), path)
    return path


@pytest.mark.parametrize("name", [*CLASSIFIERS, "torchvision:shufflenet_v2_x0_5", "timm:test_resnet"])
def test_round_trip_preserves_structure_metadata_and_logits(name, path):
    classifier = build_classifier(name, (3, 16, 16), 4, pretrained=False)
    model = nn.Sequential(l0.Repair(9, 3, block=8, transform="haar"), Normalize([0.5] * 3, [0.2] * 3), classifier)
    model.metadata, images = {"classes": list("abcd")}, torch.rand(4, 3, 16, 16)
    model(images)  # Updates the batch-norm statistics.
    rng_state = torch.get_rng_state()
    l0.save(model, path)
    loaded = l0.load(path)
    assert torch.equal(rng_state, torch.get_rng_state())
    assert not loaded.training and loaded.metadata == model.metadata and repr(loaded) == repr(model)
    torch.testing.assert_close(loaded[1:](loaded[0](images)), model.eval()(images))


@pytest.mark.parametrize("defend", [lambda net: nn.Sequential(l0.IHT(5, 2), net), lambda net: l0.PartitionVote(net, 2)])
def test_unregistered_classifier_is_stored_as_weights_only(defend, path):
    model, images = defend(UserClassifier()), torch.rand(2, 3, 16, 16)
    l0.save(model, path)
    with pytest.raises(InputError, match="classifier="):
        l0.load(path)
    loaded = l0.load(path, classifier=UserClassifier())
    assert repr(loaded) == repr(model) and torch.equal(loaded(images), model(images))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_load_rejects_a_classifier_that_it_would_ignore(path):
    l0.save(nn.Sequential(l0.Median(), nn.Sequential(nn.Flatten(), nn.Linear(16, 2))), path)
    assert l0.load(path, classifier=nn.Sequential(nn.Flatten(), nn.Linear(16, 2)))[1][1].out_features == 2
    for classifier in (UserClassifier(), nn.Linear(1, 1)):
        with pytest.raises(InputError, match="holds another classifier"):
            l0.load(path, classifier=classifier)


@pytest.mark.parametrize(
    "dtypes", [[torch.float16], [torch.bfloat16], [torch.float64], [torch.bfloat16, torch.float32]]
)
def test_cast_model_gives_the_same_logits(dtypes, path):
    model = nn.Sequential(Normalize([0.1], [0.7]), Thermometer([0, 0.1, 0.7, 1]), UserClassifier())
    for dtype in dtypes:
        model.to(dtype)
    model[2].offset = model[2].offset if dtype != torch.float32 else UserClassifier().offset
    model.insert(2, nn.Flatten())
    images = torch.rand(2, 1, 16, 16, dtype=dtype)
    l0.save(model, path)
    torch.testing.assert_close(l0.load(path, classifier=UserClassifier())(images), model(images), rtol=0, atol=0)


def test_half_precision_file_without_a_buffer_list_loads(path):
    model, images = nn.Sequential(Normalize([0.1], [0.7]), nn.Flatten(), nn.Linear(4, 2)), torch.rand(2, 1, 2, 2).half()
    model[2].half()
    l0.save(model, path)
    rewrite_header(path, remove=["buffers"])
    assert torch.equal(l0.load(path)(images), model.half()(images))


def test_save_rejects_a_hook_on_the_top_level_module(path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
    model.register_forward_pre_hook(double_input)
    with pytest.raises(InputError, match="hook of the top-level Sequential"):
        l0.save(model, path)
    assert not path.exists()


def test_load_requires_the_hooks_of_a_submodule(path):
    saved, fresh = (nn.Sequential(nn.Flatten(), nn.Linear(4, 2)) for _ in range(2))
    saved.register_forward_pre_hook(double_input)
    l0.save(nn.Sequential(nn.Identity(), saved), path)
    for classifier in ((), fresh):
        with pytest.raises(InputError, match="hooks"):
            l0.load(path, classifier=classifier)
    fresh.register_forward_pre_hook(double_input)
    images = torch.rand(2, 4)
    assert torch.equal(l0.load(path, classifier=fresh)(images), saved(images))


def test_save_rejects_a_modified_hub_classifier(path):
    model = build_classifier("timm:test_resnet", pretrained=False)
    model.net.act1 = nn.Tanh()
    with pytest.raises(InputError, match=r"'net\.act1' is .*Tanh"):
        l0.save(model, path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"kind": "other"}, "not an l0defense model"),
        ({"remove": ["model"]}, "cannot load"),
        ({"model": []}, "cannot load"),
        ({"model": {"type": "Sequential", "children": [1]}}, "cannot load"),
        ({"model": create_node("Linear")}, "needs the option 'in_features'"),
        ({"model": create_node("GroupNorm", num_groups=0, num_channels=4)}, "cannot load"),
        ({"model": create_node("Linear", in_features=16, out_features=2)}, "Missing key"),
        ({"buffers": ["2.weight"]}, "Missing key"),
        ({"model": create_node("os.system")}, "'os.system' is unknown"),
        ({"model": create_node("HubClassifier", hub="timm", name="local-dir:a")}, "no model"),
        ({"model": create_node("HubClassifier", pretrained=True)}, "'pretrained' is unknown"),
        ({"model": create_node("Linear", in_features=25000, out_features=25000)}, "need at least 2,500,000,000 bytes"),
        ({"model": create_node("BatchNorm1d", num_features=10**9, affine=False)}, "need at least"),
        ({"model": create_node("Thermometer", levels=4096, side=256)}, "need at least"),
        ({"model": create_node("Quantize", levels=10**9)}, "levels <= 4096"),
        ({"model": create_node("AdaptiveAvgPool2d", output_size=[1, 10**6])}, "output_size <= 1024"),
        ({"model": create_node("IHT", k=1, t=1, iterations=10**9)}, "iterations <= 100000"),
        ({"model": create_sequential_node(create_node("ReLU"), 10_000)}, "more than 10000 modules"),
        ({"model": create_sequential_node(create_node("Linear", in_features=2000, out_features=2000), 99)}, "need at"),
    ],
)
def test_malformed_or_oversized_header_raises_one_line(saved_path, changes, cause):
    rewrite_header(saved_path, **changes)
    with pytest.raises(InputError, match=cause) as error:
        l0.load(saved_path)
    assert "\n" not in str(error.value)


def test_truncated_foreign_and_missing_files_raise(saved_path):
    saved_path.write_bytes(saved_path.read_bytes()[:-5])
    with pytest.raises(InputError, match="truncated"):
        l0.load(saved_path)
    torch.save(UserClassifier().state_dict(), saved_path)
    with pytest.raises(InputError, match="not a safetensors file"):
        l0.load(saved_path)
    safetensors.torch.save_file({}, saved_path, {"l0defense": "[" * 500_000})
    with pytest.raises(InputError, match="not a safetensors file"):
        l0.load(saved_path)
    with pytest.raises(FileNotFoundError, match="mnist-iht"):
        l0.load("mnist")


def test_existing_file_is_unchanged_by_a_second_save_and_a_full_disk(saved_path, monkeypatch):
    content = saved_path.read_bytes()
    with pytest.raises(FileExistsError):
        l0.save(l0.Median(), saved_path)

    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space left"):
        l0.save(l0.Median(), saved_path, overwrite=True)
    assert saved_path.read_bytes() == content and list(saved_path.parent.iterdir()) == [saved_path]
