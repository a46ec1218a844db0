"""Device selection, with the CUDA runtime mocked."""

import pytest
import torch

from l0defense.utils.devices import resolve_device


@pytest.mark.parametrize(("local_rank", "expected_index"), [(None, 3), ("0", 0), ("1", 1)])
def test_cuda_is_local_rank_or_current_device(monkeypatch, local_rank, expected_index):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch, "empty", lambda *args, **kwargs: None)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    if local_rank is not None:
        monkeypatch.setenv("LOCAL_RANK", local_rank)
    assert resolve_device("cuda") == torch.device("cuda", expected_index)
    assert resolve_device("cuda:2") == torch.device("cuda", 2)
