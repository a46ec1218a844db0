from pathlib import Path

import pytest
from torch import nn

from l0defense.evaluation import load_results
from l0defense.evaluation.results import CertifiedResult, CertifiedScore, CurveResult
from l0defense.evaluation.serialization import parse_records


@pytest.fixture
def stored_path():
    return Path(__file__).parents[1] / "stored" / "results-v1.json"


@pytest.fixture
def create_result(stored_path):
    """Creates a result on 12 images. 7 are correct, all of those at 1 pixel too, and 5 at 3 pixels."""

    def create(name="net", radii=None, breaking_budgets=None, is_targeted=False, has_unaware=False):
        (result,) = parse_records(load_results(stored_path))
        result.name, result.unaware = name, result.unaware if has_unaware else []
        if radii:
            scores = [
                CertifiedScore.from_flags([radius >= run.threat.budget for radius in radii], threat=run.threat)
                for run in result.adaptive
            ]
            result.certified = CertifiedResult(norm="pixel", radii=radii, budgets=scores)
        if breaking_budgets:
            stages = result.adaptive[-1].stages
            result.curve = CurveResult(norm="pixel", max_budget=8, breaking_budgets=breaking_budgets, stages=stages)
            for run in result.adaptive:
                run.stages = []
        if is_targeted:
            result.targets = [(label + 1) % 10 for label in result.labels]
            for run in result.adaptive:
                run.target_success_rate = 0.125
        return result

    return create


@pytest.fixture
def create_sum_model():
    """Creates a model that predicts class 1 once the sum of an image's values exceeds ``threshold``."""

    def create(value_count, threshold):
        layer = nn.Linear(value_count, 2)
        layer.weight.data[0], layer.weight.data[1] = -1, 1
        layer.bias.data[0], layer.bias.data[1] = threshold, -threshold
        return nn.Sequential(nn.Flatten(), layer)

    return create
