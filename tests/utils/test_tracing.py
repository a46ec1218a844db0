"""The scope of ``skip_value_checks``."""

import pytest
import torch

from l0defense import Quantize
from l0defense.utils.errors import InputError
from l0defense.utils.tracing import skip_value_checks


def test_skip_value_checks_avoids_host_reads_only_inside_its_context():
    with skip_value_checks():
        assert Quantize(3)(torch.empty(2, 1, 4, 4, device="meta")).is_meta  # Reading a meta tensor raises.
    with pytest.raises(InputError, match=r"in \[0, 1\]"):
        Quantize(3)(torch.full((2, 1, 4, 4), 255.0))
