import os
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

from l0defense.cli import main
from l0defense.data import SAMPLE, open_images
from l0defense.models import CLASSIFIERS
from l0defense.training.objectives import OBJECTIVES
from l0defense.utils import registry

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed_rng():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _restore_registries():
    """Removes what a test registers. The built-in entries exist already, because this module imports them."""
    with ExitStack() as stack:
        for entries in (registry.MODULES, registry.DEFENCES, CLASSIFIERS, OBJECTIVES):
            stack.enter_context(mock.patch.dict(entries))
        yield


@pytest.fixture(scope="session")
def fashion():
    data = open_images(SAMPLE, "test")
    return data[:], data.labels


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """Three classes of 16x16 colour images, distinguished by their brightest channel."""
    root, random = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for split, count in (("train", 16), ("test", 4)):
        for channel, name in enumerate(("ant", "bee", "cat")):
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = random.integers(40, 80, (16, 16, 3), dtype=np.uint8)
                pixels[..., channel] += 120
                Image.fromarray(pixels).save(root / split / name / f"{number}.png")
    return root


@pytest.fixture
def cli(capsys):
    """Run a command; returns its exit code, standard output and standard error."""

    def run_command(*arguments):
        code = main([str(argument) for argument in arguments])
        return (code, *capsys.readouterr())

    return run_command
