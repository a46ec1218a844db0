"""The models that one ``evaluate`` or ``certify`` command compares, each with its images."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from l0defense.attacks import Patch
from l0defense.cli.data_loading import load_samples
from l0defense.cli.model_loading import LoadedModel, replace_defence
from l0defense.data import Data, Images
from l0defense.evaluation import Report
from l0defense.models.defended import DefendedModel
from l0defense.protocols import DiscreteInput
from l0defense.utils.validation import to_list

BaselineName = Literal["none", "median", "jpeg", "bit-depth"]
BASELINE_DEFENCES: dict[BaselineName, dict[str, Any]] = {
    "none": {"name": "none"},
    "median": {"name": "Median"},
    "jpeg": {"name": "JPEG", "quality": 75},
    "bit-depth": {"name": "BitDepth", "bits": 3},
}
DEFAULT_BASELINES: list[BaselineName] = ["none", "median"]


class Variant(NamedTuple):
    name: str
    model: nn.Module
    images: Images
    data: dict[str, Any]
    """The source and split, for the results file."""

    def run(self, function: Callable[..., Report], device: torch.device, **options: Any) -> Report:
        """Call ``evaluate`` or ``certify`` on this model and its images."""
        model, images = self.model.to(device), self.images
        report = function(model, images, images.labels, name=self.name, classes=images.classes, **options)
        report.result.data = self.data
        return report


def get_baseline_defences(baselines: bool | BaselineName | list[BaselineName]) -> list[dict[str, Any]]:
    """The settings of each distinct named baseline. True selects the default ones."""
    names = DEFAULT_BASELINES if baselines is True else to_list(baselines or None)
    return [BASELINE_DEFENCES[name] for name in dict.fromkeys(names)]


def _describe_variant(model: nn.Module, metadata: dict[str, Any]) -> str:
    """Names the defence, and whatever else still defends the classifier after its own defence was replaced."""
    defended, retained = DefendedModel(model), []
    if metadata.get("training", {}).get("adversary", {}).get("attack", "none") != "none":
        retained.append("adversarial training")
    if defended.find(DiscreteInput) is not None:
        retained.append("thermometer code")
    layers = defended.describe_defences()
    if not retained:
        return layers or "no defence"
    return " + ".join([layers, *retained]) if layers else f"{' + '.join(retained)} only"


def create_variants(
    loaded: LoadedModel,
    defences: Sequence[dict[str, Any] | None],
    data: Data,
    split: str,
    samples: int,
    patches: Sequence[Patch] = (),
) -> list[Variant]:
    """The model's classifier behind each of ``defences``. None stands for the model as it is."""
    name, model, metadata = loaded
    images = load_samples(data, model, metadata, split, samples, patches)
    source = {"source": data.source or metadata.get("data"), "split": split}
    variants = []
    for settings in defences:
        variant = model if settings is None else replace_defence(settings, model)
        variant[0](images[:1])  # A defence that does not fit the images fails before any attack runs.
        label = name if settings is None else f"{name}, {_describe_variant(variant, metadata)}"
        variants.append(Variant(label, variant, images, source))
    return variants
