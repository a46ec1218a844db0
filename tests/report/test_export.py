import csv
import io
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt
from PIL import Image

import l0defense as l0
from l0defense.data import open_images
from l0defense.evaluation import load_results
from l0defense.report import format_tables, plot_results, print_results, save_adversarials, save_report
from l0defense.report.markup import escape_latex
from l0defense.utils.errors import InputError, InputTypeError

SPECIAL_NAME = r"[a]*b* _c_ 5% & #1 $\x^2$ {d} ~~e~~ <i>f</i> g\|h `i` [j](k) &amp; www.l.org"
BREAKING_BUDGETS = [0] * 5 + [2, 3, 5, 5, None, None, None]


def read_csv(reports):
    return list(csv.DictReader(io.StringIO(format_tables(reports, "csv"))))


def select_values(rows, metric):
    return [(row["bound"], row["budget"], float(row["value"])) for row in rows if row["metric"] == metric]


def test_csv_has_every_value_at_full_precision(create_result):
    result = create_result(radii=[-1] * 5 + [0, 1, 1, 2, 3, 3, 9], breaking_budgets=BREAKING_BUDGETS, has_unaware=True)
    rows = read_csv(result)
    assert select_values(rows, "certified_accuracy") == [("lower", "1", 6 / 12), ("lower", "3", 3 / 12)]
    assert select_values(rows, "robust_accuracy") == [("upper", "1", 7 / 12), ("upper", "3", 5 / 12)]
    assert select_values(rows, "median_budget") == [("upper", "", 2)]
    expected_curve = {"0": 7 / 12, "2": 6 / 12, "3": 5 / 12, "5": 3 / 12, "8": 3 / 12}
    assert {budget: value for _, budget, value in select_values(rows, "curve_accuracy")} == expected_curve
    assert select_values(rows, "unaware_attacked_loss")[1] == ("", "3", result.unaware[1].attacked.loss)
    assert [float(rows[0]["interval_low"]), float(rows[0]["interval_high"])] == result.clean.interval


def test_targeted_results_are_never_listed_as_untargeted(create_result):
    results = [create_result("plain"), create_result("aimed", breaking_budgets=BREAKING_BUDGETS, is_targeted=True)]
    metrics = {row["metric"] for row in read_csv(results) if row["model"] == "aimed"} - {"clean_accuracy"}
    assert len(metrics) == 4 and all(metric.startswith("target") for metric in metrics)
    untargeted, targeted, curve = format_tables(results).split("### ")[1:]
    assert "aimed" not in untargeted and "plain" not in targeted and "12.5%" in targeted
    assert re.search(r"aimed +\| +targeted .* 2 pixels \| +8 pixels \| +25.0%", curve)


def test_median_above_the_search_limit_is_not_a_number(create_result):
    result = create_result(breaking_budgets=[0] * 5 + [None] * 7)
    assert "over 8 pixels" in format_tables(result)
    assert [row["value"] for row in read_csv(result) if row["metric"] == "median_budget"] == [""]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("=1+1", "'=1+1"),
        ("+a", "'+a"),
        ("-a", "'-a"),
        ("@SUM(1)", "'@SUM(1)"),
        ("\t=1", "' =1"),
        ("a;=1", "a;'=1"),
        ("a\r\n=1", "a  =1"),
        ('résumé, "k=2"', 'résumé, "k=2"'),
    ],
)
def test_csv_names_start_no_formula(create_result, name, expected):
    result = create_result(name, radii=[-1] * 12, has_unaware=True)
    result.unaware[0].attack = name
    rows = read_csv(result)
    assert {row["model"] for row in rows} == {expected} and expected in {row["attack"] for row in rows}
    assert [row["value"] for row in rows if row["metric"] == "median_radius"] == ["-1"]


def test_markdown_names_render_as_text(create_result):
    result = create_result(SPECIAL_NAME + "\n# x")
    result.warnings.append(SPECIAL_NAME)
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(format_tables(result, "md"))
    inline_tokens = [child for token in tokens for child in token.children or ()]
    assert {token.type for token in inline_tokens} == {"text"}
    texts = [token.content for token in inline_tokens]
    assert texts.count(f"{SPECIAL_NAME} # x") == 2 and texts[-1].endswith(f"): {SPECIAL_NAME}")
    assert texts[texts.index("3 pixels") :][:4] == ["3 pixels", "12", "58.3%", "41.7% (19.3-68.0)"]


def test_latex_specials_are_escaped(create_result):
    assert escape_latex(r"[a]_b 5% & $\x{}$ #~^<--") == (
        r"{[}a{]}\_b 5\% \& \$\textbackslash{}x\{\}\$ \#\textasciitilde{}\textasciicircum{}\textless{}-{}-"
    )
    result = create_result("a_b")
    result.warnings.append("first\n\\input{second}")
    lines = [line.strip() for line in format_tables(result, "tex").splitlines()]
    assert r"a\_b & 3 pixels & 12 & 58.3\% & 41.7\% (19.3--68.0) \\" in lines
    assert [line[0] for line in lines if "second" in line] == ["%"]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, with booktabs")
def test_latex_compiles(create_result, tmp_path):
    results = [create_result(name, has_unaware=True) for name in (SPECIAL_NAME, "* é '\"\x1b")]
    save_report(results, tmp_path / "tables.tex")
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{tables}\end{document}"
    )
    process = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, input=b"")
    assert process.returncode == 0 and b"Overfull" not in process.stdout, process.stdout


def test_figure_names_are_not_mathtext(create_result, tmp_path):
    names = [r"$\unknown$ <b> & $x^2$", "_private"]
    save_report([create_result(name) for name in names], tmp_path / "figure.svg")
    assert set(names) <= set(ElementTree.parse(tmp_path / "figure.svg").getroot().itertext())


def test_intervals_of_several_models_do_not_overlap(create_result):
    (axes,) = plot_results([create_result() for _ in range(4)]).axes
    bars = [line for line in axes.lines if list(line.get_xdata()) == [3, 3]]
    positions = sorted(line.get_transform().transform((3, 0))[0] for line in bars)
    assert len({line.get_color() for line in bars}) == 4 and np.diff(positions).min() > 3


def test_figure_steps_match_the_per_image_results(create_result):
    (axes,) = plot_results(create_result(radii=[-1] * 8 + [1, 1, 4, 4], breaking_budgets=BREAKING_BUDGETS)).axes
    lower, upper = (
        {budget: round(12 * accuracy) for budget, accuracy in line.get_xydata()}
        for line in axes.lines
        if line.get_drawstyle() == "steps-post"
    )
    assert lower == {0: 4, 1: 4, 2: 2, 3: 2, 5: 0} and upper == {0: 7, 2: 6, 3: 5, 5: 3, 8: 3}


def test_one_very_robust_image_does_not_compress_the_curve(create_result):
    result = create_result(breaking_budgets=BREAKING_BUDGETS)
    assert plot_results(result).axes[0].get_xscale() == "linear"
    result.curve.max_budget = 784
    assert plot_results(result).axes[0].get_xscale() == "symlog"


def test_upper_bound_is_not_drawn_below_the_proved_curve(create_result):
    (axes,) = plot_results(create_result(radii=[-1] * 5 + [2, 2] + [3] * 5)).axes
    lower, upper = (line.get_path().vertices for line in axes.lines if line.get_linewidth() in (2.2, 1.4))
    assert np.interp(2.5, *upper.T) >= np.interp(2.5, *lower.T) == 7 / 12


def test_rows_name_their_preset_if_the_presets_differ(create_result):
    results = [create_result("a"), create_result("b")]
    assert "Preset" not in format_tables(results)
    results[1].settings.preset = "thorough"
    assert re.findall(r"^\| (\w) .*(quick|thorough)", format_tables(results), re.M)[1:3] == [
        ("a", "quick"),
        ("b", "thorough"),
    ]


def test_repeated_and_unprintable_names(create_result, capsys):
    results = [create_result(name) for name in ("net", "net", "net (2)", "a\x1b[2J\udcff")]
    expected = ["net", "net (2)", "net (2) (2)", "a\ufffd[2J\ufffd"]
    assert list(dict.fromkeys(row["model"] for row in read_csv(results))) == expected and results[1].name == "net"
    print_results(results)
    assert expected[-1] in capsys.readouterr().out


def test_invalid_arguments_name_the_cause(create_result, tmp_path):
    with pytest.raises(InputError, match="no results"):
        format_tables([])
    with pytest.raises(InputError, match=r"'latex' is unknown.*'tex'"):
        format_tables(create_result(), "latex")
    with pytest.raises(InputTypeError, match="load_results"):
        format_tables("results.json")
    save_report(create_result(), tmp_path / "a.CSV")
    with pytest.raises(FileExistsError):
        save_report(create_result(), tmp_path / "a.CSV")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_adversarials_are_saved_exactly(create_sum_model, tmp_path, dtype):
    model, images = create_sum_model(36, 4).to(dtype), torch.rand(2, 1, 6, 6, dtype=dtype) / 6
    report = l0.evaluate(model, images, ["low", "low"], pixels=3, preset="quick", classes=["low", "high"])
    save_adversarials(report, tmp_path / "a.npz")
    with np.load(tmp_path / "a.npz") as arrays:
        saved = torch.from_numpy(arrays["images"])
        assert arrays["labels"].tolist() == [0, 0] and arrays["classes"].tolist() == ["low", "high"]
    assert torch.equal(saved.double(), report.adversarials.double())
    assert model(saved.to(dtype)).argmax(1).tolist() == [1, 1]


def test_adversarials_are_saved_for_each_threat(create_sum_model, tmp_path):
    model, images = create_sum_model(36, 2.5), torch.zeros(1, 1, 6, 6)
    report = l0.evaluate(model, images, [0], pixels=[1, 3], target=1, preset="quick")
    save_adversarials(report, tmp_path / "a.npz")
    with np.load(tmp_path / "a.npz") as arrays:
        assert arrays["set_names"].tolist() == ["adaptive, 1 pixel", "adaptive, 3 pixels"] and arrays["targets"] == [1]
        assert [arrays[f"predictions_{index}"].item() for index in range(2)] == [0, 1]
        assert np.count_nonzero(arrays["images_0"]) <= 1 and np.count_nonzero(arrays["images_1"]) == 3
    assert torch.equal(open_images(str(tmp_path / "a.npz"), "test")[:], report.adversarials)


def test_report_command_writes_each_output(cli, stored_path, tmp_path):
    paths = [tmp_path / name for name in ("a.tex", "a.png", "a.pdf")]
    code, _, message = cli("report", stored_path, "--output", *paths, tmp_path / "a.xlsx")
    assert code == 2 and "a.xlsx names no format" in message and not list(tmp_path.iterdir())
    stored_path = stored_path.with_name("results-v2.json")
    assert cli("report", stored_path, "--output", *paths)[0] == 0
    assert paths[0].read_text() == format_tables(load_results(stored_path), "tex")
    assert Image.open(paths[1]).width > 1000
    assert paths[2].read_bytes().startswith(b"%PDF") and b"/Type3" not in paths[2].read_bytes()
    assert cli("report", stored_path, "--output", *paths)[0] == 2


def test_commands_export_and_leave_no_outdated_file(cli, tmp_path):
    exports = tmp_path / "exports"
    options = ["--model", "fashion-mnist-certified", "--samples", 2, "--pixels", 1, "--output", tmp_path]
    options += ["--data.source", "fashion-mnist-sample"]
    assert cli("certify", *options, "--export", "npz")[0] == 2
    assert cli("evaluate", *options, "--preset", "quick", "--export", "npz", "md")[0] == 0
    assert sorted(path.name for path in exports.iterdir()) == ["adversarials-1.npz", "tables.md"]
    with np.load(exports / "adversarials-1.npz") as arrays:
        assert arrays["labels"].tolist() == load_results(tmp_path / "results.json")[0]["labels"]

    (exports / "notes.md").write_text("mine")
    assert cli("certify", *options, "--export", "csv", "--overwrite")[0] == 0
    assert sorted(path.name for path in exports.iterdir()) == ["notes.md", "results.csv"]
    assert "certified_accuracy,lower,pixel,1" in (exports / "results.csv").read_text()
