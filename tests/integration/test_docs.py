"""The examples in the README and under docs/."""

import pkgutil
import re
import shlex
from pathlib import Path

import pytest

from l0defense.cli import COMMANDS
from l0defense.cli.parser import parse_options
from l0defense.data import DATASETS, SAMPLE
from l0defense.models import list_shipped_models
from l0defense.utils.validation import to_list

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page, "python")])
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(find_code_blocks(page, "python")), {})


def list_commands(page):
    lines = [line for block in find_code_blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    matches = [re.search(r"(?:^|-m )l0defense (.*)", line) for line in lines]
    return [shlex.split(match[1], comments=True) for match in matches if match]


@pytest.mark.parametrize("page", [page for page in PAGES if list_commands(page)])
def test_commands_parse_and_every_input_exists(page):
    """An input is built in, written by an earlier command on the page, or a placeholder that the page explains."""
    available = {*list_shipped_models(), *DATASETS, SAMPLE, None}
    prose = re.sub(r"```.*?```", "", PAGES[page].read_text("utf-8"), flags=re.S)
    for command, *arguments in list_commands(page):
        options = parse_options(pkgutil.resolve_name(COMMANDS[command][0]), command, arguments)
        inputs = [item for name in ("model", "weights", "results", "inputs") for item in to_list(options.get(name))]
        inputs += [options["data"].source] if "data" in options else []
        assert [item for item in inputs if item not in available and f"`{item}" not in prose] == []
        available |= {f"{path}{name}" for path in to_list(options.get("output")) for name in ("", "/results.json")}


@pytest.mark.parametrize("page", PAGES)
def test_documentation_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text("utf-8")):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w\- ]", "", text).lower().replace(" ", "-") for text in headings], target
