"""Data sets, loaders, arrays, per-channel bounds and model outputs in ``evaluate`` and ``certify``."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils import data
from torchvision import datasets, transforms

import l0defense as l0
from l0defense.data import datasets as dataset_reading
from l0defense.evaluation.inputs import EvaluationInputs
from l0defense.utils.errors import InputError

PIXELS = np.random.default_rng(0).integers(0, 256, (7, 6, 8, 3), dtype=np.uint8)
IMAGES, LABELS = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255, torch.tensor([0, 1, 2, 2, 1, 0, 1])
DATASET = data.TensorDataset(IMAGES, LABELS)
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.1, 0.5]


class Stream(data.IterableDataset):
    def __iter__(self):
        return zip(IMAGES, LABELS, strict=True)


class InvertingLoader(data.DataLoader):
    def __iter__(self):
        return ((-images, labels) for images, labels in super().__iter__())


def collate_to_dict(items):
    return {"pixel_values": torch.stack([x for _, x in items]), "labels": torch.tensor([y for y, _ in items])}


def create_model(class_count=3):
    return nn.Sequential(nn.Conv2d(3, class_count, (6, 8)), nn.Flatten())


def create_inputs(source, labels=None, model=None, classes=None, bounds=(0, 1), layout="auto"):
    return EvaluationInputs(model or create_model(), source, labels, classes, bounds, None, layout)


SOURCES = {
    "dataset": lambda: DATASET,
    "shuffle and drop_last": lambda: data.DataLoader(DATASET, 3, shuffle=True, drop_last=True),
    "distributed sampler": lambda: data.DataLoader(DATASET, sampler=data.DistributedSampler(DATASET, 2, 1)),
    "batch sampler": lambda: data.DataLoader(DATASET, batch_sampler=[[6, 0, 1], [5, 4, 3, 2]]),
    "iterable in workers": lambda: data.DataLoader(Stream(), 3, num_workers=2, drop_last=True),
    "generator of batches": lambda: zip(IMAGES.split(3), LABELS.split(3), strict=True),
    "collate_fn": lambda: data.DataLoader([(y, x) for x, y in DATASET], 2, collate_fn=collate_to_dict),
    "item collate_fn": lambda: data.DataLoader([(y, x) for x, y in DATASET], None, collate_fn=lambda item: item[::-1]),
    "loader subclass": lambda: InvertingLoader(data.TensorDataset(-IMAGES, LABELS), 3),
    "dict items": lambda: data.DataLoader([{"image": x, "label": y, "path": "a"} for x, y in DATASET], 2),
    "processor items": lambda: [{"pixel_values": x[None], "labels": int(y)} for x, y in DATASET],
    "PIL items": lambda: data.DataLoader([(Image.fromarray(x), y) for x, y in zip(PIXELS, LABELS, strict=True)]),
    "uint8 channels-last": lambda: (PIXELS, LABELS.numpy()),
    "uint16 big-endian": lambda: ((PIXELS * np.uint16(257)).astype(">u2"), LABELS.tolist()),
    "float64 reversed view": lambda: (IMAGES.flip(1).double().numpy()[:, ::-1], np.eye(3)[LABELS]),
}


@pytest.mark.parametrize("create_source", SOURCES.values(), ids=SOURCES)
def test_every_source_gives_the_same_batches(create_source):
    model = create_model()
    inputs = create_inputs(create_source(), model=model)
    assert torch.equal(inputs.load_images(slice(None)), IMAGES) and torch.equal(inputs.labels, LABELS)
    assert inputs.model is model


def test_subset_sampler_selects_its_images():
    inputs = create_inputs(data.DataLoader(DATASET, sampler=data.SubsetRandomSampler([5, 1, 3])))
    assert torch.equal(inputs.load_images(slice(None)), IMAGES[[1, 3, 5]])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([data.DataLoader(DATASET, sampler=data.WeightedRandomSampler([1] * 7, 9))], "repeats images"),
        ([data.DataLoader(DATASET, shuffle=True), LABELS], "order of a DataLoader"),
        ([data.DataLoader(DATASET, sampler=itertools.cycle(range(7)))], "repeats images"),
        ([DATASET, LABELS], "its own labels"),
        ([data.TensorDataset(IMAGES)], "no labels"),
        ([IMAGES], "no labels"),
        ([iter(())], "no images"),
        (["photos"], "type str"),
        ([[("a.png", 0)]], "an image has type str"),
        ([[{"scan": IMAGES[0], "label": 0}]], r"keys \['scan', 'label'\]"),
        ([[(Image.new("RGB", (8, 6)), 0), (Image.new("RGB", (9, 6)), 0)]], "3x6x8 torch.uint8 and 3x6x9"),
        ([data.TensorDataset(l0.Normalize(MEAN, STD)(IMAGES), LABELS)], r"Normalize\(mean, std\).bounds"),
        ([PIXELS.astype(np.int64), LABELS], "0 to 255, outside bounds"),
        ([PIXELS // 128, LABELS], "reach only 1"),
    ],
)
def test_ambiguous_source_names_its_cause(arguments, cause):
    with pytest.raises(InputError, match=cause):
        create_inputs(*arguments)


def test_endless_iterable_raises(monkeypatch):
    monkeypatch.setattr(dataset_reading, "MAX_STREAM_IMAGES", 20)
    with pytest.raises(InputError, match="not ended after 21 images"):
        create_inputs(itertools.repeat(DATASET[0]))


def test_uint8_is_mapped_onto_the_bounds():
    assert torch.equal(create_inputs(PIXELS, LABELS, bounds=(0, 255)).load_images(slice(None)), (IMAGES * 255).round())
    torch.testing.assert_close(create_inputs(PIXELS, LABELS, bounds=(-1, 1)).load_images(slice(None)), 2 * IMAGES - 1)


def test_channels_last_array_needs_a_layout_if_the_model_takes_both():
    model = nn.Sequential(nn.Flatten(), nn.Linear(144, 3))
    with pytest.raises(InputError, match="accepts both that and 3x6x8"):
        create_inputs(PIXELS, LABELS, model)
    inputs = create_inputs(PIXELS, LABELS, model, layout="channels-last")
    assert torch.equal(inputs.model(IMAGES), model(torch.from_numpy(PIXELS) / 255))


def test_image_directory_classes_are_matched_by_name(image_directory):
    dataset = datasets.ImageFolder(image_directory / "test", transforms.Resize((6, 8)))
    assert create_inputs(dataset).classes == ["ant", "bee", "cat"]
    model = create_model(4)
    with pytest.raises(InputError, match=r"3 classes \(ant, bee, cat\) and the model has 4"):
        create_inputs(dataset, model=model)
    assert create_inputs(dataset, model=model, classes=["ant", "ape", "bee", "cat"]).labels[::4].tolist() == [0, 2, 3]
    model.metadata = {"classes": ["cat", "dog", "bee", "ant"]}
    assert create_inputs(data.Subset(dataset, [0, 4, 8]), model=model).labels.tolist() == [3, 2, 0]
    dataset.classes = ["n01440764", "n01484850", "n01494475"]
    assert create_inputs(dataset, model=create_model(1000)).labels[::4].tolist() == [0, 2, 4]


def test_random_transforms_give_the_same_images_in_every_call(image_directory):
    dataset = datasets.ImageFolder(image_directory / "test", transforms.RandomCrop((6, 8)))
    first = create_inputs(dataset).load_images(slice(None))
    torch.manual_seed(1)
    assert torch.equal(create_inputs(dataset).load_images(slice(None)), first)


@pytest.mark.parametrize("threat", [{"pixels": 3}, {"linf": 0.1}])
def test_attacks_stay_within_per_channel_bounds(threat):
    classifier, normalize = create_model(), l0.Normalize(MEAN, STD)
    normalised = normalize(IMAGES)
    labels = classifier(normalised).argmax(1)
    report = l0.evaluate(classifier, normalised, labels, preset="quick", bounds=normalize.bounds, **threat)
    assert report.clean_accuracy == 1 and (classifier(report.adversarials).argmax(1) != labels).all()
    pixels = report.adversarials * normalize.scale + normalize.shift
    assert pixels.min() >= -1e-6 and pixels.max() <= 1 + 1e-6
    assert (pixels - IMAGES).abs().max() <= threat.get("linf", 1) + 1e-5
    assert (report.adversarials != normalised).any(1).sum((1, 2)).max() <= threat.get("pixels", 48)


def test_unit_range_maps_to_each_channels_bounds():
    classifier, normalize = create_model(), l0.Normalize(MEAN, STD)
    inputs = create_inputs(normalize(IMAGES), LABELS, classifier, bounds=normalize.bounds)
    torch.testing.assert_close(inputs.load_images(slice(None)), IMAGES)
    torch.testing.assert_close(inputs.model(IMAGES.round()), classifier(normalize(IMAGES.round())))


@pytest.mark.parametrize(
    ("bounds", "cause"),
    [
        (([0, 0], [1, 1]), "2 channels"),
        ((0, [1, 0.5, 1]), "outside bounds"),
        ((1, 0), "low < high"),
        (1, "two numbers"),
    ],
)
def test_invalid_bounds_name_their_cause(bounds, cause):
    with pytest.raises(InputError, match=cause):
        create_inputs(IMAGES, LABELS, bounds=bounds)


def test_certificate_is_kept_for_converted_inputs():
    normalize = l0.Normalize(MEAN, STD)
    model, normalised = l0.PartitionVote(create_model(), 3), normalize(IMAGES)
    labels, expected = model.certify(normalised)
    for function, options in [(l0.certify, {}), (l0.evaluate, {"preset": "quick"})]:
        report = function(model, PIXELS, labels, pixels=0, bounds=normalize.bounds, **options)
        assert torch.equal(report.radii, expected) and expected.any()


OUTPUT_FORMS = {
    "attribute": lambda logits: SimpleNamespace(logits=logits),
    "dict": lambda logits: {"features": None, "logits": logits},
    "one logit": lambda logits: logits.diff(),
    "squeezed logit": lambda logits: {"logits": logits.diff().squeeze()},
}


@pytest.mark.parametrize("convert", OUTPUT_FORMS.values(), ids=OUTPUT_FORMS)
def test_every_output_form_gives_the_same_result(evaluate_quickly, sum_model, images, apply, convert):
    model = apply(lambda x, classifier: convert(classifier(x)), sum_model)
    report = evaluate_quickly(model, pixels=4)
    assert (report.clean_accuracy, report.robust_accuracy) == (0.8, 0)
    for wrap in (lambda x: l0.PartitionVote(x, 2), lambda x: l0.DoubleMasking(x, 1, masks_per_axis=2)):
        actual, expected = (l0.certify(wrap(item), images, [0] * 5).radii for item in (model, sum_model))
        assert torch.equal(actual, expected)
        assert wrap(model).forward_training(images).shape == wrap(model).forward_undefended(images).shape == (5, 2)


@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (lambda logits: logits.diff().sigmoid().squeeze(1), "sigmoid probability"),
        (lambda logits: logits.argmax(1), "torch.int64"),
        (lambda logits: (logits, logits), "a tuple"),
        (lambda logits: {"scores": logits}, r"keys \['scores'\]"),
    ],
)
def test_ambiguous_output_names_its_cause(evaluate_quickly, sum_model, images, apply, convert, cause):
    model = apply(lambda x, classifier: convert(classifier(x)), sum_model)
    with pytest.raises(InputError, match=cause):
        evaluate_quickly(model)
    with pytest.raises(InputError, match=cause):
        l0.certify(l0.PartitionVote(model, 2), images, [0] * 5)
