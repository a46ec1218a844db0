"""One self-contained HTML page."""

import base64
from collections.abc import Sequence

import jinja2

from l0defense.evaluation.results import EvaluationResult
from l0defense.report.curves import list_panels
from l0defense.report.gallery import create_gallery
from l0defense.report.plots import describe_panel, get_model_colour, plot_panels, render_figure
from l0defense.report.stages import create_stage_tables
from l0defense.report.tables import ScoreCell, create_summary_tables, format_percent, list_brackets
from l0defense.report.verdict import list_verdict_sentences


def render_page(results: Sequence[EvaluationResult]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters["percent"] = format_percent
    templates.tests["score"] = lambda cell: isinstance(cell, ScoreCell)
    for function in (create_gallery, create_stage_tables, get_model_colour, list_brackets, list_verdict_sentences):
        templates.globals[function.__name__] = function
    # One image for each panel, so that they stack on a narrow screen. The page names the models itself.
    charts = [
        (describe_panel(panel), render_figure(plot_panels(results, [panel], name_models=False), "svg"))
        for panel in list_panels(results)
    ]
    page = templates.get_template("page.html").render(
        results=results,
        tables=create_summary_tables(results),
        charts=[(description, base64.b64encode(svg).decode()) for description, svg in charts],
    )
    return page.encode(errors="replace").decode()  # File names can contain surrogates.
