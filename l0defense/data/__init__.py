"""Labelled images from torchvision's data sets, class directories and ``.npz`` files."""

from l0defense.data.images import Images
from l0defense.data.labels import encode_labels
from l0defense.data.preprocessing import Preprocessing
from l0defense.data.sources import DATASETS, SAMPLE, Data, open_images
from l0defense.data.splits import exclude_training_images

__all__ = [
    "DATASETS",
    "SAMPLE",
    "Data",
    "Images",
    "Preprocessing",
    "encode_labels",
    "exclude_training_images",
    "open_images",
]
