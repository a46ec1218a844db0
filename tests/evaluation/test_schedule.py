import pytest
import torch

from l0defense.evaluation.schedule import YieldMonitor


def simulate_stage(get_progress, earlier_progress, warm_start, count=1):
    """The monitor of a stage of 3,200 queries, and the step at which it first selects an image."""
    rows, clean = torch.arange(count), torch.full((count,), 5.0)
    monitor = YieldMonitor(clean, clean * (1 - earlier_progress), 3200, True, warm_start, 0.95)
    for step in range(100, 3200, 100):
        monitor(step, rows, clean * (1 - get_progress(step)))
        if monitor.controls.any():
            return monitor, step
    return monitor, None


@pytest.mark.parametrize(
    ("get_progress", "earlier_progress", "warm_start", "expected_step"),
    [
        pytest.param(lambda step: 0.1, 0.1, True, 200, id="far from the boundary"),
        pytest.param(lambda step: 0.8, 0.8, True, 600, id="stalled"),
        pytest.param(lambda step: 0.96, 0.96, True, None, id="at the boundary"),
        pytest.param(lambda step: step / 3100, 0, True, None, id="slow but sufficient"),
        pytest.param(lambda step: 0, 0, True, None, id="flat margin"),
        pytest.param(lambda step: 0.3, 0.6, False, 200, id="behind the earlier stages"),
        pytest.param(lambda step: 0.3, 0.2, False, None, id="ahead of the earlier stages"),
    ],
)
def test_rule_selects_only_images_with_low_yield(get_progress, earlier_progress, warm_start, expected_step):
    assert simulate_stage(get_progress, earlier_progress, warm_start)[1] == expected_step


def test_controls_continue_and_decide_the_rerun():
    monitor, _ = simulate_stage(lambda step: 0.1, 0.1, True, count=96)
    assert monitor.controls.sum() == 6 and torch.equal(monitor.stopped, ~monitor.controls)
    assert [monitor.needs_rerun(torch.arange(96) < count) for count in (16, 32)] == [False, True]


def test_standard_preset_stops_early_where_thorough_does_not(evaluate_quickly, sum_model, images, apply):
    model, x = apply(torch.no_grad()(lambda x: sum_model(x))), images[3:4].repeat(4, 1, 1, 1)
    standard, thorough = (evaluate_quickly(model, x, pixels=1, preset=name) for name in ("standard", "thorough"))
    assert standard.robust_accuracy == thorough.robust_accuracy == 1
    (search,) = (stage for stage in standard.get_result().stages if stage.name == "cluster search")
    assert search.stopped == 3 and 6000 < search.queries < 2 * 6000
    assert not any(stage.stopped for stage in thorough.get_result().stages)


def test_misleading_margins_cause_a_rerun(evaluate_quickly, apply):
    def classify(x):
        """Any change removes a tenth of the margin, and only one of 2,500 pixels removes the rest."""
        lead = 1 - 0.1 * x.amax((1, 2, 3)) - 2 * (x[:, 0, 20, 30] > 0.1)
        return torch.stack([lead, -lead], 1).detach()

    report = evaluate_quickly(apply(classify), torch.zeros(12, 1, 50, 50), pixels=1, preset="standard")
    assert report.robust_accuracy <= 1 / 12
