"""``l0defense choose``."""

import json
from typing import Any, Literal

import torch
from torch import nn

from l0defense import layers
from l0defense.cli.data_loading import load_samples
from l0defense.cli.model_loading import load_model, replace_defence
from l0defense.data import Data, Images
from l0defense.data.splits import partition_by_hash
from l0defense.evaluation.sparsity import choose_sparsity
from l0defense.models import build_classifier
from l0defense.models.checkpoint import convert_to_channels_last
from l0defense.report.plots import plot_sparsity_choice, render_figure
from l0defense.report.tables import Table, format_percent
from l0defense.report.terminal import print_table
from l0defense.training import Recipe, fit
from l0defense.utils.devices import resolve_device
from l0defense.utils.errors import InputError
from l0defense.utils.files import check_output_writable, write_atomically
from l0defense.utils.rng import seed_rng
from l0defense.utils.validation import to_list, validate_integer

PROXY_IMAGES, PROXY_STEPS = 20_000, 600
PROXY_VALIDATION_FRACTION = 0.2
_COMMON_OPTIONS = {"start": "auto", "transform": "dct", "block": None}
# The layers of the built-in -repair and -iht configs.
DEFAULT_OPTIONS: dict[str, dict[str, Any]] = {
    "Repair": {"iterations": 3, "soft": True, **_COMMON_OPTIONS},
    "IHT": {"iterations": 10, "soft": False, **_COMMON_OPTIONS},
}


def _train_proxy_classifier(data: Data, samples: int, device: torch.device) -> tuple[nn.Module, Images]:
    """A briefly trained small classifier, and images that it was not trained on."""
    images = data.open("train")
    training_images, held_out, _ = partition_by_hash(images, PROXY_VALIDATION_FRACTION)
    if not len(held_out):
        raise InputError(f"{len(images)} images are too few to hold any out; give more, or pass --model")
    training_images = training_images.split(PROXY_IMAGES)[0]
    held_out = held_out.split(validate_integer("samples", samples, 1))[0]
    with seed_rng(device, "proxy"):
        net = build_classifier("small-cnn", images.image_shape, int(images.labels.max()) + 1)
    convert_to_channels_last(net)
    fit(
        net.to(device),
        training_images,
        Recipe(epochs=min(20, -(-PROXY_STEPS * Recipe.batch_size // len(training_images)))),
        progress=True,
    )
    return net, held_out


def choose(
    data: Data,
    model: str | None = None,
    classifier: str | None = None,
    weights: str | None = None,
    pixels: int = 12,
    layer: Literal["Repair", "IHT"] = "Repair",
    k: int | list[int] | None = None,
    t: int | list[int] | None = None,
    iterations: int | None = None,
    soft: bool | None = None,
    start: str | None = None,
    transform: str | None = None,
    block: int | None = None,
    samples: int = 1000,
    output: str = "runs/choice.png",
    device: str = "auto",
    overwrite: bool = False,
) -> None:
    """Suggest k and t, from the energy kept and the clean accuracy on training-side images.

    Without a model or a classifier, a small classifier is trained briefly as a proxy. Options of the layer that are not
    given are those of the model's own layer if it has that type, and otherwise those of the -repair or -iht configs.

    Args:
        data: The images.
        model: A checkpoint whose classifier is used.
        classifier: torchvision:NAME, timm:NAME, hf:NAME, or your factory as FILE.py:FUNCTION.
        weights: A state_dict for the classifier.
        pixels: The attack budget to plan for, over the whole image.
        layer: The defence.
        k: The values of k to try.
        t: The values of t to try.
        iterations: The defence's iteration count.
        soft: Use the soft update.
        start: The defence's start.
        transform: The defence's basis.
        block: The defence's block size.
        samples: The number of images to measure on.
        output: The plot to write.
        device: auto, cpu, cuda, or another torch device.
        overwrite: Replace an existing plot.
    """
    check_output_writable(output, overwrite)
    layer_type, torch_device = getattr(layers, layer), resolve_device(device)
    arguments = {"iterations": iterations, "soft": soft, "start": start, "transform": transform, "block": block}
    overrides = {name: value for name, value in arguments.items() if value is not None}
    options = DEFAULT_OPTIONS[layer] | overrides
    layer_type(1, 1, **options)  # Invalid options fail before any training.
    if model is None and classifier is None:
        net, images = _train_proxy_classifier(data, samples, torch_device)
    else:
        _, defended, metadata = load_model(model, classifier, weights)
        if type(defended[0]) is layer_type:
            options = {name: getattr(defended[0], name) for name in options} | overrides
        images = load_samples(data, defended, metadata, "validation", samples)
        net = replace_defence({"name": "none"}, defended).to(torch_device)
    choice = choose_sparsity(net, images, pixels, to_list(k), to_list(t), layer_type, **options)
    rows = [
        [str(cell.k), str(cell.t), *map(format_percent, (cell.energy, cell.accuracy, cell.error))]
        for cell in choice.cells
    ]
    header = ["k", "t", "Energy kept", "Clean accuracy", f"Error with {pixels} random pixels"]
    note = f"Without the layer: {format_percent(choice.bare_accuracy)}."
    print_table(Table(f"{layer} on {len(images)} images", header, rows, note))
    write_atomically(output, render_figure(plot_sparsity_choice(choice), "png"))
    print(f"Suggestion: {layer_type(choice.suggestion.k, choice.suggestion.t, **options)}")
    settings = {"name": layer, "k": choice.suggestion.k, "t": choice.suggestion.t, **options}
    print(f"Train behind it with --defence '{json.dumps(settings)}'")
    print(f"Then measure it with l0defense evaluate. Wrote {output}")
