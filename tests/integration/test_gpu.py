"""Training and evaluation on a GPU keep the promises that they make on a CPU."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import l0defense as l0
from l0defense.data import SAMPLE, open_images
from l0defense.models import build_classifier
from l0defense.models.checkpoint import list_shipped_models
from l0defense.training import Adversary, Recipe, fit
from l0defense.utils.indexing import scatter_pixels

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("name", list_shipped_models())
def test_a_shipped_model_predicts_as_on_the_cpu(name):
    model = l0.load(name)
    x = open_images(SAMPLE, "test")[:].expand(-1, *model.metadata["image_shape"][:1], -1, -1)
    x = nn.functional.interpolate(x, model.metadata["image_shape"][1:])
    expected = model(x).argmax(1)
    assert (model.cuda()(x.cuda()).argmax(1).cpu() == expected).float().mean() >= 0.99


@pytest.mark.parametrize(
    ("defence", "net", "attack"),
    [
        (l0.Quantize(4), "coarse-cnn", "sparse"),
        (l0.Repair(35, 60, iterations=3, soft=True), "small-cnn", "sparse"),
        (l0.IHT(35, 10), "resnet32", "none"),
        (nn.Identity(), "paper-cnn", "pgd"),
    ],
)
def test_a_seed_fixes_the_trained_weights(defence, net, attack):
    def train_weights():
        torch.manual_seed(0)
        model = nn.Sequential(defence, build_classifier(net, (1, 28, 28), 10, levels=getattr(defence, "levels", None)))
        recipe = Recipe(epochs=3, optimizer="muon", shift=1, noise=60, warp=0.5, haze=0.1)
        fit(model.cuda(), open_images(SAMPLE, "test"), recipe, Adversary(attack, steps=2))
        return model.state_dict()

    assert_close(train_weights(), train_weights(), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["fashion-mnist-robust", "fashion-mnist-repair"])
def test_a_seed_fixes_the_attacks_and_their_results_fool_the_model_on_the_cpu(fashion, name):
    (images, labels), model = fashion, l0.load(name).cuda()
    first, second = (l0.evaluate(model, images, labels, pixels=25, preset="quick") for _ in range(2))
    assert torch.equal(first.adversarials, second.adversarials)
    assert not any(stage["errors"] for stage in first.record["adaptive"][0]["stages"])
    on_cpu = (model.cpu()(first.adversarials).argmax(1) == labels).float().mean().item()
    assert on_cpu == pytest.approx(first.robust_accuracy, abs=0.011) and on_cpu < first.clean_accuracy - 0.1


def test_scatter_to_a_repeated_index_keeps_the_last_colour():
    images, indices, colours = torch.rand(50, 3, 4, 4), torch.randint(16, (50, 300)), torch.rand(50, 3, 300)
    assert torch.equal(
        scatter_pixels(images.cuda(), indices.cuda(), colours.cuda()).cpu(), scatter_pixels(images, indices, colours)
    )
