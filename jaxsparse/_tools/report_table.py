"""The rows of `report`, and how they are shown."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxsparse._tools.table import MERGED, Cells, Content, Table, grouped

_MOST_UNFOLDED_VECTORS = 6
_TEXT = ("parameter", "shape", "rule", "format", "found")
_FIGURES = ("target", "actual", "kept", "trainable", "dead outputs", "off mask")


class Row(NamedTuple):
    """The figures of one parameter. Shares are fractions."""

    name: str
    shape: tuple[int, ...]
    rule: str
    target: float | None
    actual: float  # the share of exact zeros
    trainable: float
    format: str | None  # that of `compress`
    dead_outputs: int | None  # outputs with no non-zero weight
    violations: int  # weights that are pruned, yet not zero
    kept: int  # the weights that are not zero
    pattern: str | None  # the N:M pattern that the values have along the inputs
    grid: str | None  # the MX format on whose grid the values lie


class Report(Table):
    """The result of `report`."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = list(rows)

    def _content(self, fold: bool) -> Content:
        vectors = list(filter(_is_dense_vector, self.rows))
        fold_vectors = fold and len(vectors) > _MOST_UNFOLDED_VECTORS
        rows = [row for row in self.rows if not (fold_vectors and _is_dense_vector(row))]
        groups = grouped(rows, fold, lambda row: (_words(row), row.violations > 0))
        frozen = any(row.trainable < 1 for row in self.rows)

        def summary(name: str, rows: list[Row]) -> Cells:
            size = sum(math.prod(row.shape) for row in rows)
            return name, f"{size:,}", "", "", "", *_figures(rows, frozen)

        body: list[Cells] = [(n, *_words(rows[0]), *_figures(rows, frozen)) for n, rows in groups]
        if fold_vectors:
            body.append(summary(f"({len(vectors)} dense vectors)", vectors))
        totals = [summary("total", self.rows)]
        if masked := [row for row in self.rows if row.target is not None]:
            totals.insert(0, summary("total, masked", masked))

        notes = [MERGED] if len(groups) < len(rows) else []
        if any(row.violations for row in self.rows):
            notes.append("Off mask: pruned, yet not zero. After init, apply_masks zeroes these.")
        return Content(_TEXT + _FIGURES, len(_TEXT), body, totals, notes)


def _is_dense_vector(row: Row) -> bool:
    """Whether it is a bias or a scale that no stage acts on."""
    untouched = row.target is None and row.format is None and row.trainable == 1
    return untouched and row.dead_outputs is None and sum(size > 1 for size in row.shape) < 2


def _words(row: Row) -> tuple[str, ...]:
    found = " ".join(filter(None, [row.pattern, row.grid]))
    return str(row.shape), row.rule, row.format or "", found


def _figures(rows: list[Row], frozen: bool) -> Cells:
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
        f"{sum(row.kept for row in rows):,}",
        mean([row.trainable for row in rows]) if frozen else "",
        f"{sum(dead):,}" if dead else "",
        f"{violations:,}" if violations else "",
    )
