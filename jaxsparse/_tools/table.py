"""A report's rows, as text and as HTML."""

import html
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

_MOST_UNFOLDED = 100
_HEADER = (
    *("parameter", "shape", "rule", "format"),
    *("target", "actual", "trainable", "dead outputs", "off mask"),
)
_TEXT_COLUMNS = 4


class Row(NamedTuple):
    """The figures of one parameter. Shares are fractions."""

    name: str
    shape: tuple[int, ...]
    rule: str
    target: float | None
    actual: float  # the share of exact zeros
    trainable: float
    format: str | None
    dead_outputs: int | None  # outputs with no non-zero weight
    violations: int  # weights that are pruned, yet not zero


class Report:
    """The result of `report`."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = list(rows)

    def text(self, fold: bool = True) -> str:
        """The table as plain text. Past 100 parameters, `fold` merges repeated layers."""
        table = [_HEADER, *self._cells(fold)]
        widths = [max(map(len, column)) for column in zip(*table)]
        lines = [
            "  ".join(
                cell.ljust(width) if i < _TEXT_COLUMNS else cell.rjust(width)
                for i, (cell, width) in enumerate(zip(cells, widths))
            ).rstrip()
            for cells in table
        ]
        rule, body = "-" * len(lines[0]), len(lines) - len(self._totals())
        return "\n".join([lines[0], rule, *lines[1:body], rule, *lines[body:], *self._notes(fold)])

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            sides = ["left"] * _TEXT_COLUMNS + ["right"] * len(cells)
            parts = (
                f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
                for cell, side in zip(cells, sides)
            )
            return f"<tr>{''.join(parts)}</tr>"

        cells, totals = self._cells(True), len(self._totals())
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="max-height:40em;overflow:auto">'
            f"<table><thead>{row(_HEADER, 'th')}</thead>"
            f"<tbody>{''.join(row(c, 'td') for c in cells[:-totals])}</tbody>"
            f"<tfoot>{''.join(row(c, 'th') for c in cells[-totals:])}</tfoot></table></div>"
            + "".join(f"<p>{html.escape(note)}</p>" for note in self._notes(True))
        )

    def _groups(self, fold: bool) -> list[tuple[str, list[Row]]]:
        if not fold or len(self.rows) <= _MOST_UNFOLDED:
            return [(row.name or "(root)", [row]) for row in self.rows]
        groups: dict[tuple[object, ...], list[Row]] = {}
        for row in self.rows:
            alike = re.sub(r"\d+", "*", row.name), row.shape, row.rule, row.format
            groups.setdefault((*alike, row.violations > 0), []).append(row)
        return [(_shared_name(rows), rows) for rows in groups.values()]

    def _totals(self) -> list[tuple[str, list[Row]]]:
        masked = [row for row in self.rows if row.target is not None]
        return [("total, masked", masked)] * bool(masked) + [("total", self.rows)]

    def _cells(self, fold: bool) -> list[tuple[str, ...]]:
        cells = [
            (
                _printable(name),
                str(rows[0].shape),
                rows[0].rule,
                rows[0].format or "",
                *_figures(rows),
            )
            for name, rows in self._groups(fold)
        ]
        for name, rows in self._totals():
            cells.append(
                (name, f"{sum(math.prod(r.shape) for r in rows):,}", "", "", *_figures(rows))
            )
        return cells

    def _notes(self, fold: bool) -> list[str]:
        notes = []
        if len(self._groups(fold)) < len(self.rows):
            notes.append("Repeated layers are merged. report(...).text(fold=False) lists them all.")
        if any(row.violations for row in self.rows):
            notes.append("Off mask: pruned, yet not zero. After init, apply_masks zeroes these.")
        return notes


def _shared_name(rows: list[Row]) -> str:
    if len(rows) == 1:
        return rows[0].name
    pieces = zip(*(re.split(r"(\d+)", row.name) for row in rows))
    return "".join(p[0] if len(set(p)) == 1 else "*" for p in pieces) + f" (x{len(rows)})"


def _figures(rows: list[Row]) -> tuple[str, ...]:
    sizes = [math.prod(row.shape) for row in rows]

    def mean(shares: list[float | None]) -> str:
        if all(share is None for share in shares):
            return ""
        return f"{sum((s or 0) * n for s, n in zip(shares, sizes)) / max(sum(sizes), 1):.1%}"

    dead = [row.dead_outputs for row in rows if row.dead_outputs is not None]
    violations = sum(row.violations for row in rows)
    return (
        mean([row.target for row in rows]),
        mean([row.actual for row in rows]),
        mean([row.trainable for row in rows]),
        f"{sum(dead):,}" if dead else "",
        f"{violations:,}" if violations else "",
    )


def _printable(text: str) -> str:
    """`text`, with control characters spelled out so that a terminal does not obey them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
