import json
from pathlib import Path

import pytest
from scipy.stats import binomtest

from l0defense.evaluation import load_results, save_results
from l0defense.evaluation.results import Score
from l0defense.evaluation.serialization import convert_to_record, parse_records
from l0defense.utils.errors import InputError

STORED = Path(__file__).parents[1] / "stored"


def test_results_round_trip_and_are_not_overwritten(evaluate_quickly, sum_model, tmp_path):
    record, path = evaluate_quickly(sum_model, attacker="both").record, tmp_path / "results.json"
    save_results([record], path)
    assert load_results(path) == [record]
    with pytest.raises(FileExistsError):
        save_results([], path)
    path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        load_results(path)


@pytest.mark.parametrize("path", sorted(STORED.glob("results-v*.json")), ids=lambda path: path.name)
def test_stored_results_open_whole(cli, tmp_path, path):
    expected = [{"patches": []} | record for record in json.loads(path.read_text())["evaluations"]]
    assert load_results(path) == expected == [convert_to_record(result) for result in parse_records(expected)]
    code, table, _ = cli("report", path, "--output", tmp_path / "page.html")
    assert code == 0 and f"{expected[0]['adaptive'][0]['accuracy']:.1%}" in table
    assert all(f"{run['corrected']['top5']:.1%}" in table for run in expected[0]["patches"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda document: document.pop("evaluations"), "Expected `array`"),
        (lambda document: document["evaluations"].append({}), "missing required field"),
        (lambda document: document["evaluations"][0]["clean"].update(accuracy="high"), "clean.accuracy"),
        (lambda document: document["evaluations"][0]["labels"].pop(), "per-image list"),
        (lambda document: document["evaluations"][0]["adaptive"][0]["threat"].update(norm="l7"), "l7"),
        (lambda document: document["evaluations"][0]["examples"][0].update(index=10**6), "example's index"),
    ],
)
def test_malformed_results_get_one_line(cli, tmp_path, change, cause):
    document = json.loads((STORED / "results-v2.json").read_text())
    change(document)
    (tmp_path / "results.json").write_text(json.dumps(document))
    code, _, message = cli("report", tmp_path / "results.json", "--output", tmp_path / "page.html")
    assert code == 2 and cause in message and message.count("\n") == 1


def test_deeply_nested_json_is_refused(tmp_path):
    (tmp_path / "results.json").write_text("[" * 500_000)
    with pytest.raises(InputError, match="not JSON"):
        load_results(tmp_path / "results.json")


@pytest.mark.parametrize("correct_count", [0, 7, 20])
def test_interval_matches_scipy(correct_count):
    expected = binomtest(correct_count, 20).proportion_ci(method="wilson")
    score = Score.from_flags([index < correct_count for index in range(20)])
    assert score.interval == pytest.approx(list(expected), abs=1e-6)


def test_stored_format_3_has_a_curve_targets_and_a_certificate():
    targeted, scheduled, certified = parse_records(load_results(STORED / "results-v3.json"))
    assert [targeted.curve.get_score(budget).accuracy for budget in (4, 12)] == [r.accuracy for r in targeted.adaptive]
    assert len(targeted.targets) == len(certified.certified.radii) == 4
    assert any(stage.stopped for stage in scheduled.adaptive[0].stages)
