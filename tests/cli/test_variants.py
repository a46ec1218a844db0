"""The selection of baselines."""

import pytest

from l0defense.cli.commands.evaluate import evaluate
from l0defense.cli.parser import parse_options
from l0defense.cli.variants import get_baseline_defences
from l0defense.models import build_defence


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], []),
        (["--baselines", "false"], []),
        (["--baselines"], ["Identity()", "Median()"]),
        (["--baselines", "none"], ["Identity()"]),
        (["--baselines", "jpeg"], ["JPEG(quality=75)"]),
        (["--baselines", "bit-depth", "median", "bit-depth"], ["BitDepth(bits=3)", "Median()"]),
    ],
)
def test_baselines_option_selects_layers(arguments, expected):
    baselines = parse_options(evaluate, "evaluate", [*arguments, "--pixels", "3"])["baselines"]
    assert [repr(build_defence(settings)) for settings in get_baseline_defences(baselines)] == expected


def test_unknown_baseline_exits_with_the_valid_names(cli):
    code, _, log = cli("evaluate", "--model", "mnist-iht", "--baselines", "gif")
    assert code == 2 and "bit-depth" in log
