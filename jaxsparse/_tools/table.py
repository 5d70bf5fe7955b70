"""A table with totals, as text and as HTML."""

import abc
import html
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from jaxsparse._core.trees import printable

MOST_UNFOLDED = 100
MERGED = "Repeated layers are merged. The method text(fold=False) lists them all."

Cells = Sequence[str]


class Content(NamedTuple):
    """What a table shows."""

    header: Cells
    text_columns: int  # how many lead, and are set flush left
    body: Sequence[Cells]
    totals: Sequence[Cells]
    notes: Sequence[str]

    def tidied(self) -> "Content":
        """Without empty columns, and with control characters spelled out."""
        rows = [*self.body, *self.totals]
        used = [i for i in range(len(self.header)) if any(row[i] for row in rows)]

        def tidy(row: Cells) -> Cells:
            return [printable(row[i]) for i in used]

        return Content(
            tidy(self.header),
            sum(i < self.text_columns for i in used),
            list(map(tidy, self.body)),
            list(map(tidy, self.totals)),
            self.notes,
        )


class Table(abc.ABC):
    """Prints as text, and shows as HTML in a notebook."""

    @abc.abstractmethod
    def _content(self, fold: bool) -> Content: ...

    def text(self, fold: bool = True) -> str:
        """The table as plain text. Without `fold`, each parameter has its own line."""
        header, text_columns, body, totals, notes = self._content(fold).tidied()
        widths = [max(map(len, column)) for column in zip(header, *body, *totals)]

        def line(cells: Cells) -> str:
            left = map(str.ljust, cells[:text_columns], widths)
            right = map(str.rjust, cells[text_columns:], widths[text_columns:])
            return "  ".join([*left, *right]).rstrip()

        rule = "-" * len(line(header))
        return "\n".join([line(header), rule, *map(line, body), rule, *map(line, totals), *notes])

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        header, text_columns, body, totals, notes = self._content(True).tidied()

        def section(tag: str, rows: Sequence[Cells], cell_tag: str, style: str) -> str:
            lines = []
            for row in rows:
                lines.append("<tr>")
                for i, cell in enumerate(row):
                    side = "left" if i < text_columns else "right"
                    lines.append(f'<{cell_tag} style="text-align:{side};padding:.15em .6em">')
                    lines.append(f"{html.escape(cell)}</{cell_tag}>")
                lines.append("</tr>")
            return f'<{tag} style="{style}">{"".join(lines)}</{tag}>'

        # It sets no colour but a half-transparent grey, so it suits light and dark themes.
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">'
            '<table style="border-collapse:collapse;white-space:nowrap;table-layout:auto;'
            'font-variant-numeric:tabular-nums">'
            + section("thead", [header], "th", "border-bottom:1px solid #8888")
            + section("tbody", body, "td", "")
            + section("tfoot", totals, "th", "border-top:1px solid #8888")
            + "</table></div>"
            + "".join(f"<p>{html.escape(note)}</p>" for note in notes)
        )


def grouped(
    rows: Sequence[Any], fold: bool, kind: Callable[[Any], Hashable]
) -> list[tuple[str, list[Any]]]:
    """Named groups of rows. In a long table, rows of one `kind` that differ in a number merge."""
    if not fold or len(rows) <= MOST_UNFOLDED:
        return [(row.name or "(root)", [row]) for row in rows]
    groups: dict[Hashable, list[Any]] = {}
    for row in rows:
        groups.setdefault((re.sub(r"\d+", "*", row.name), kind(row)), []).append(row)
    return [(_shared_name([row.name for row in group]), group) for group in groups.values()]


def _shared_name(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    pieces = zip(*(re.split(r"(\d+)", name) for name in names))
    return "".join(p[0] if len(set(p)) == 1 else "*" for p in pieces) + f" (x{len(names)})"
