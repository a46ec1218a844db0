import pytest
import torch
from torch import nn

from l0defense.evaluation import cascade


def test_interrupted_run_resumes_to_the_same_result(evaluate_quickly, sum_model, tmp_path, monkeypatch):
    calls, run_stage = [], cascade.Cascade.attack_unbroken
    expected = evaluate_quickly(sum_model, batch_size=3)

    def interrupt_eighth_call(*arguments):
        calls.append(None)
        if len(calls) == 8:
            raise KeyboardInterrupt
        return run_stage(*arguments)

    monkeypatch.setattr(cascade.Cascade, "attack_unbroken", interrupt_eighth_call)
    with pytest.raises(KeyboardInterrupt):
        evaluate_quickly(sum_model, batch_size=3, journal=tmp_path)
    resumed = evaluate_quickly(sum_model, batch_size=3, journal=tmp_path)
    assert len(calls) == 13 and torch.equal(resumed.adversarials, expected.adversarials)
    sum_model[1].bias.data *= 2
    assert evaluate_quickly(sum_model, batch_size=3, journal=tmp_path).robust_accuracy == 1


class Clip(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def forward(self, x):
        return x.clamp(max=self.limit)


@pytest.mark.parametrize("as_attribute", [True, False])
def test_changed_defence_setting_invalidates_the_journal(evaluate_quickly, sum_model, apply, tmp_path, as_attribute):
    def evaluate_with(limit):
        defence = Clip(limit) if as_attribute else apply(lambda x: x.clamp(max=limit))
        return evaluate_quickly(nn.Sequential(defence, sum_model), journal=tmp_path).robust_accuracy

    assert [evaluate_with(0.2), evaluate_with(1.0)] == [0.8, 0.4]
