"""Results as terminal tables, CSV, Markdown, LaTeX, figures and HTML."""

from l0defense.report.export import format_tables, save_adversarials, save_report, write_page
from l0defense.report.plots import plot_results
from l0defense.report.terminal import print_results

__all__ = ["format_tables", "plot_results", "print_results", "save_adversarials", "save_report", "write_page"]
