"""Shares each kernel's work between threads. Results are written to the first arguments.

How the work is cut depends on the shapes, the mask and the number of threads alone, so a result
repeats bit for bit.
"""

import numpy as np

from jaxsparse._products.cpu import indexing, kernels
from jaxsparse._products.cpu.kernels import Array
from jaxsparse._products.cpu.threads import run, spans, threads_for
from jaxsparse._products.cpu.vectors import LANES
from jaxsparse._products.lists import Lists, panels

Span = tuple[int, int]
_TRANSPOSING = 0.15  # about the share of a tile's time that each of its threads has to repeat


def _squares(matrix: Array) -> list[Span]:
    return spans(panels(matrix.shape[0]) * panels(matrix.shape[1]), threads_for(matrix.size))


def _width(tokens: int) -> int:
    """Tokens in a tile. Wide tiles are quicker, but only AVX-512 has registers for the widest."""
    for narrow in 1, 4, LANES, 2 * LANES:
        if tokens <= narrow:
            return narrow
    return 128 if LANES == 16 and (tokens % 256 == 0 or tokens > 1024) else 4 * LANES


def _rectangles(out: Array, width: int, cycles: float) -> tuple[list[Span], list[Span]]:
    """Ranges of tokens and of lines, with a thread for each pair."""
    threads, tiles = threads_for(cycles), -(-len(out) // width)

    def time(groups: int) -> float:
        return -(-tiles // groups) * (1 / (threads // groups) + _TRANSPOSING)

    groups = min(range(1, threads + 1), key=time)
    return spans(len(out), groups, width), spans(out.shape[1], threads // groups, LANES)


def _cycles(lists: Lists, x: Array, y: Array, width: int) -> float:
    entries = int(lists.starts[-1, -1]) - int(lists.starts[0, 0])
    return entries * -(-len(x) // width) * (2 + width // 16) + x.size + y.size


def index(out: tuple[Lists, Lists, Array], weight: Array, mask: Array) -> None:
    """Lists the kept weights by row and by column, if they fit and all others are zero."""
    rows, columns, usable = out
    mask = mask.view(np.uint8)
    offsets = np.zeros(panels(mask.shape[0]) * panels(mask.shape[1]) + 1, np.int64)
    indexing.count(mask, offsets)
    shared = weight, mask, offsets, tuple(rows), tuple(columns)
    jobs = [(*shared, span) for span in _squares(weight)]
    usable[...] = offsets[-1] <= len(rows.values) and all(run(indexing.fill, jobs))
    if not usable:
        # Under `vmap` both branches of a `cond` run, so even unusable lists must be safe to read.
        rows.starts[...] = columns.starts[...] = 0


def forward(y: Array, x: Array, by_output: Lists) -> None:
    """`x` times the matrix."""
    width = _width(len(x))
    tokens, lines = _rectangles(y, width, _cycles(by_output, x, y, width))
    jobs = [(x, *by_output, y, some, own) for some in tokens for own in lines]
    run(kernels.forward(width), jobs)


def backward(
    out: tuple[Array, Array], x: Array, dy: Array, rows: Lists, columns: Lists, transposed: bool
) -> None:
    """The gradients of `x` and of the weight. If `transposed`, the weight's rows are outputs."""
    dx, dweight = out
    by_input = columns if transposed else rows
    width = max(LANES, _width(len(x)))
    tokens, lines = _rectangles(dx, width, 2 * _cycles(by_input, x, dy, width))
    parts = np.zeros((len(tokens), by_input.starts[-1, -1]), np.float32)
    jobs = [
        (x, dy, *by_input, dx, part, some, own)
        for some, part in zip(tokens, parts)
        for own in lines
    ]
    run(kernels.backward(width), jobs)
    shared = parts, transposed, tuple(rows), tuple(columns), dweight
    run(indexing.spread, [(*shared, span) for span in _squares(dweight)])
