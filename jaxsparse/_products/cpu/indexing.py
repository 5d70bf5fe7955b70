"""Numba kernels that turn a dense weight into `lists`, and a listed gradient into a dense one.

They work on squares of `PANEL` rows and columns. A square's entries lie together, at the same
offset in the lists by row and in the lists by column.
"""

import numpy as np

from jaxsparse._products.cpu import vectors as v
from jaxsparse._products.cpu.kernels import Array, compiled
from jaxsparse._products.lists import PANEL

Three = tuple[Array, Array, Array]  # the fields of `Lists`


@compiled
def _bounds(matrix: Array, square: int) -> tuple[int, int, int, int]:
    """A square's first row, first column, height and width."""
    down, across = divmod(square, -(-matrix.shape[1] // PANEL))
    top, left = down * PANEL, across * PANEL
    return top, left, min(PANEL, matrix.shape[0] - top), min(PANEL, matrix.shape[1] - left)


@compiled
def _own_starts(starts: Array, line: int, across: int, lines: int) -> Array:
    """The part of `starts` for the square that begins at `line` and `across`."""
    slot = line + line // PANEL
    return starts[across // PANEL, slot : slot + lines + 1]


@compiled
def _find(weight: Array, mask: Array, row: int, left: int, width: int, found: Array) -> int:
    """Writes the places of the kept weights in part of a row, and returns how many there are.

    It returns -1 if a pruned weight is not zero.
    """
    count, strays, whole = 0, 0, width // 64 * 64
    for first in range(0, whole, 64):
        at = row * mask.shape[1] + left + first
        bits = v.nonzero_bits(mask, at)
        strays |= v.nonzero_bits(weight, at) & ~bits
        slot, count = count, count + v.count_bits(bits)
        # Four at a time, even past the last: a loop of varying length is mispredicted.
        while True:
            for i in range(4):
                found[np.uint64(slot + i)] = first + v.lowest_bit(bits)
                bits &= bits - 1
            slot += 4
            if not bits:
                break
    for place in range(whole, width):
        found[count] = place
        count += mask[row, left + place] != 0
        strays |= (mask[row, left + place] == 0) & (weight[row, left + place] != 0)
    return -1 if strays else count


@compiled
def count(mask: Array, offsets: Array) -> None:
    """Writes where each square's entries end, after a first zero."""
    total = 0
    for square in range(len(offsets) - 1):
        top, left, height, width = _bounds(mask, square)
        for row in range(top, top + height):
            for first in range(left, left + width - 63, 64):
                total += v.count_bits(v.nonzero_bits(mask, row * mask.shape[1] + first))
            for column in range(left + width // 64 * 64, left + width):
                total += mask[row, column] != 0
        offsets[square + 1] = total


@compiled
def _transpose(
    starts: Array, rows: Three, counts: Array, new_starts: Array, columns: Three
) -> None:
    """Lists one square by column, from its lists by row and the length of each column."""
    (_, places, values), (_, new_places, new_values) = rows, columns
    new_starts[0] = starts[0]
    new_starts[1:] = starts[0] + np.cumsum(counts)
    targets = new_starts.astype(np.uint32)
    for row in range(len(starts) - 1):
        for e in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            place, target = places[e], targets[places[e]]
            new_places[target], new_values[target] = row, values[e]
            targets[place] = target + 1


@compiled
def fill(
    weight: Array,
    mask: Array,
    offsets: Array,
    rows: Three,
    columns: Three,
    squares: tuple[int, int],
) -> bool:
    """Lists the kept weights of some squares. Returns whether all their other weights are zero."""
    _, places, values = rows
    found, one = np.empty(PANEL + 4, np.uint32), np.uint64(1)
    for square in range(*squares):
        top, left, height, width = _bounds(weight, square)
        starts, e = _own_starts(rows[0], top, left, height), np.uint64(offsets[square])
        counts = np.zeros(width, np.uint32)
        for row in range(height):
            starts[row], line = e, weight[top + row, left:]
            kept = _find(weight, mask, top + row, left, width, found)
            if kept < 0:
                return False
            for i in range(np.uint64(kept)):
                places[e], values[e] = found[i], line[found[i]]
                counts[found[i]] += 1
                e += one
        starts[height] = e
        column_starts = _own_starts(columns[0], left, top, width)
        _transpose(starts, rows, counts, column_starts, columns)
    return True


@compiled
def spread(
    parts: Array, by_column: bool, rows: Three, columns: Three, out: Array, squares: tuple[int, int]
) -> None:
    """Writes zeros, and the sum of `parts` at the listed entries, to some squares of `out`."""
    places, total = rows[1], parts[0]
    for square in range(*squares):
        top, left, height, width = _bounds(out, square)
        starts = _own_starts(rows[0], top, left, height)
        cursors = _own_starts(columns[0], left, top, width).astype(np.uint32)
        for part in parts[1:]:
            for e in range(np.uint64(starts[0]), np.uint64(starts[height])):
                total[e] += part[e]
        for row in range(height):
            line = out[top + row, left : left + width]
            line[:] = 0
            for e in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
                if by_column:
                    line[places[e]] = total[cursors[places[e]]]
                    cursors[places[e]] += 1
                else:
                    line[places[e]] = total[e]
