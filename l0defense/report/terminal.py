"""Tables in the terminal."""

import rich.table
from rich import box
from rich.console import Console

from l0defense.report.collection import Reports, collect_results, make_printable
from l0defense.report.tables import Table, create_summary_tables, list_warnings


def _create_console() -> Console:
    return Console(markup=False, emoji=False, highlight=False, width=None if Console().is_terminal else 160)


def print_table(table: Table) -> None:
    rich_table = rich.table.Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, heading in enumerate(table.header):
        rich_table.add_column(make_printable(heading), justify="right" if index else "left", overflow="fold")
    for row in table.rows:
        rich_table.add_row(*map(make_printable, row))
    console = _create_console()
    console.print(table.title, style="bold")
    console.print(rich_table)
    console.print(f"{table.note}\n" if table.note else "", style="dim")


def print_results(reports: Reports) -> None:
    results = collect_results(reports)
    for table in create_summary_tables(results):
        print_table(table)
    for warning in list_warnings(results):
        _create_console().print(warning, style="yellow", soft_wrap=True)
