"""``choose`` tunes the layer that ``train`` builds from its suggestion."""

import re

import pytest
import torch

from l0defense import Repair, save
from l0defense.cli.commands.choose import DEFAULT_OPTIONS
from l0defense.cli.parser import parse_options
from l0defense.data import SAMPLE
from l0defense.models import build_defence
from l0defense.training.run import train


def build_configured_layer(config, *arguments):
    return build_defence(parse_options(train, "train", ["--config", config, *arguments])["defence"])


@pytest.mark.parametrize("config", ["mnist-repair", "fashion-mnist-repair", "mnist-iht", "fashion-mnist-iht"])
def test_default_options_equal_those_of_the_configs(config):
    layer = build_configured_layer(config)
    expected = DEFAULT_OPTIONS[type(layer).__name__]
    assert {name: getattr(layer, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "Repair(k=20, t=6, iterations=2, transform='dst', block=(14, 14))"),
        (["--soft", "--transform", "dct"], "Repair(k=20, t=6, iterations=2, soft=True, block=(14, 14))"),
        (["--layer", "IHT"], "IHT(k=20, t=6)"),
    ],
)
def test_printed_option_builds_the_tuned_layer(cli, tmp_path, arguments, expected):
    layer, path = Repair(5, 1, iterations=2, transform="dst", block=14), tmp_path / "model.safetensors"
    save(torch.nn.Sequential(layer, torch.nn.Flatten(), torch.nn.Linear(784, 10)), path)
    options = ["--data.source", SAMPLE, "--samples", 4, "--k", 20, "--t", 6, "--output", tmp_path / "choice.png"]
    code, output, _ = cli("choose", "--model", path, *options, *arguments)
    assert code == 0 and f"Suggestion: {expected}" in output
    defence = re.search(r"--defence '(.*)'", output)[1]
    assert repr(build_configured_layer("fashion-mnist-repair", "--defence", defence)) == expected
