"""Hard thresholding."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from l0defense.recovery.selection import mask_largest


@given(st.integers(1, 60), st.integers(0, 60), st.integers(1, 200))
def test_numpy_selection_matches_traceable_selection(length, count, levels):
    scores, count = (torch.rand(2, 3, 2, length) * levels).round(), min(count, length)
    assert torch.equal(
        torch.vmap(lambda x: mask_largest(x, count))(scores), torch.stack([mask_largest(x, count) for x in scores])
    )
