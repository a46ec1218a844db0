"""Option parsing and exit codes."""

import argparse
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

import pytest

from l0defense.cli import parser
from l0defense.utils.errors import InputError, MissingExtraError


@dataclass
class Schedule:
    epochs: int = 5
    rate: float = 0.1


def run_command(output: str, schedule: Schedule, defence: dict[str, Any] | None = None, overwrite: bool = False):
    """A command for the parser to inspect."""


@pytest.fixture
def parse(tmp_path):
    def parse_with_config(text, *arguments):
        (tmp_path / "config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return parser.parse_options(run_command, "run", [*arguments, "--config", str(tmp_path / "config.yaml")])

    return parse_with_config


def test_options_override_and_complete_a_config(parse):
    text = "schedule: {epochs: 2, rate: 1e-3}\r\ndefence: {name: IHT, k: 4}\r\n".encode("utf-8-sig")
    options = parse(text, "--schedule.epochs", "3", "--defence.k", "1", "2", "--overwrite", "--output", "é")
    expected_defence = {"name": "IHT", "k": [1, 2]}
    assert options == {"output": "é", "schedule": Schedule(3, 0.001), "defence": expected_defence, "overwrite": True}


def test_empty_config_keeps_the_defaults(parse):
    assert parse("# No options.\n", "--output", "a")["schedule"] == Schedule()


@pytest.mark.parametrize(
    ("text", "arguments", "cause"),
    [
        ("schedule: {epochs: 1}\noutput: a\nschedule: {rate: 1}\n", [], "'schedule' on lines 1 and 3"),
        ("schedule:\n  epochs: 1\n  epochs: 2\n", [], "'schedule.epochs' on lines 2 and 3"),
        ("schedule.epochs: 1\nschedule: {epochs: 2}\n", [], "'schedule.epochs' on lines 1 and 2"),
        ("output: a\n", ["--defence", "{k: 1, k: 2}"], "--defence repeats the key 'k'"),
        ("output: a\n---\noutput: b\n", [], "not valid YAML"),
        ("defence: &a {k: *a}\n", [], "not valid YAML"),
        ("- output\n", [], "not a YAML mapping"),
        ("output: a\nimport: a.py\n", [], "would run code"),
        ("output: a\n".encode("utf-16"), [], "not UTF-8"),
        ("schedule: {epocs: 1}\n", [], "epocs"),
        ("schedule: {epochs: 1}\n", [], "output"),
    ],
)
def test_invalid_config_raises(parse, text, arguments, cause):
    with pytest.raises((InputError, argparse.ArgumentError), match=cause):
        parse(text, *arguments)


@pytest.mark.parametrize(
    ("error_type", "expected_code"),
    [(InputError, 2), (MissingExtraError, 2), (OSError, 2), (ValueError, 70), (TypeError, 70), (ImportError, 70)],
)
def test_only_input_errors_lose_their_traceback(cli, monkeypatch, error_type, expected_code):
    def raise_error(*arguments):
        raise error_type("two\nlines")

    monkeypatch.setattr(parser, "parse_options", raise_error)
    code, _, stderr = cli("train")
    assert code == expected_code
    assert stderr == "l0defense train: two lines\n" if code == 2 else stderr.startswith("Traceback")


def test_package_and_cli_import_without_torch():
    code = "import sys; from l0defense import cli; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
