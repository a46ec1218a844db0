"""Tables as Markdown and LaTeX. Every string is escaped, so a name never becomes markup."""

import re

from l0defense.report.collection import make_printable
from l0defense.report.tables import ScoreCell, Table

# Inline syntax, table pipes, mathematics, and the starts of GitHub's autolinks, mentions and emoji.
_MARKDOWN_SPECIALS = re.compile(r"[\\`*_\[\]<>&|~^$#@]|:(?=//|[\w+-]+:)|(?<=www)\.")
_LATEX_REPLACEMENTS = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # At the start of a row they are arguments of \\.
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
        "\ufffd": "?",
    }
)
LATEX_PREAMBLE = "% Needs \\usepackage{booktabs} and \\usepackage{graphicx}."


def escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIALS.sub(r"\\\g<0>", make_printable(text))


def escape_latex(text: str) -> str:
    """Also separates the pairs ``--``, ``,,`` and ``''``, which fonts join into one glyph."""
    return re.sub(r"([-,'])(?=\1)", r"\1{}", make_printable(text).translate(_LATEX_REPLACEMENTS))


def format_markdown(table: Table) -> str:
    header, *rows = (list(map(escape_markdown, row)) for row in (table.header, *table.rows))
    widths = [max(4, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = [":".ljust(widths[0], "-"), *(":".rjust(width, "-") for width in widths[1:])]
    lines = [
        f"| {' | '.join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])} |"
        for row in (header, rule, *rows)
    ]
    blocks = [f"### {escape_markdown(table.title)}", "\n".join(lines), escape_markdown(table.note)]
    return "\n\n".join(filter(None, blocks))


def _format_latex_cell(cell: str) -> str:
    return escape_latex(cell).replace("-", "--") if isinstance(cell, ScoreCell) else escape_latex(cell)


def format_latex(table: Table) -> str:
    """A ``table`` float. It is scaled down only if it is wider than the line."""
    header, *rows = (rf"      {' & '.join(map(_format_latex_cell, row))} \\" for row in (table.header, *table.rows))
    caption = escape_latex(f"{table.title}. {table.note}".strip())
    return "\n".join(
        [
            r"\begin{table}",
            r"  \centering",
            rf"  \caption{{{caption}}}",
            r"  \smallskip",
            r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"    \begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
            r"      \toprule",
            header,
            r"      \midrule",
            *rows,
            r"      \bottomrule",
            r"    \end{tabular}}",
            r"\end{table}",
        ]
    )
