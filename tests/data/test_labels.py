import numpy as np
import pytest
import torch

from l0defense.data import encode_labels
from l0defense.utils.errors import InputError


@pytest.mark.parametrize(
    ("labels", "classes", "expected_labels", "expected_classes"),
    [
        ([2, 0, 1], None, [2, 0, 1], None),
        (torch.tensor([[2.0], [0.0]], dtype=torch.bfloat16), None, [2, 0], None),
        (np.eye(3)[[2, 0, 1]], None, [2, 0, 1], None),
        (np.array([True, False]), None, [1, 0], None),
        (np.array(["dog", "cat", "dog"], dtype=object), None, [1, 0, 1], ["cat", "dog"]),
        (["10", "9", "2"], None, [2, 1, 0], ["2", "9", "10"]),
        (["07", "3"], list("0123456789"), [7, 3], list("0123456789")),
        ([b"dog", b"caf\xc3\xa9"], [b"dog", "cafe\u0301"], [0, 1], ["dog", "caf\xe9"]),
    ],
)
def test_labels_are_encoded_as_indices(labels, classes, expected_labels, expected_classes):
    encoded, names = encode_labels(labels, classes)
    assert (encoded.tolist(), encoded.dtype, names) == (expected_labels, torch.int64, expected_classes)


@pytest.mark.parametrize(
    ("labels", "classes", "cause"),
    [
        ([[1, 1], [0, 1]], None, "not one-hot"),
        ([0.5], None, "fractional"),
        ([float("nan")], None, "whole numbers"),
        ([None, 1], None, "labels are object"),
        (["cat"], ["dog"], "class 'cat'"),
    ],
)
def test_invalid_labels_raise_with_the_cause(labels, classes, cause):
    with pytest.raises(InputError, match=cause):
        encode_labels(labels, classes)
