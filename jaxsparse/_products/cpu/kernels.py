"""Numba kernels that multiply by a matrix in the form of `lists`.

A tile of tokens is transposed, so that one weight multiplies one vector of tokens. One panel of
a tile stays in the core's own cache while all its weights pass.
"""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from jaxsparse._products.cpu import vectors as v
from jaxsparse._products.cpu.vectors import LANES
from jaxsparse._products.lists import PANEL

_PENDING = 8 * LANES  # dot products that wait for their lanes to be summed

compiled = numba.njit(nogil=True, cache=True, error_model="numpy")
inlined: Any = numba.njit(inline="always")
Array = np.ndarray


@compiled
def _scratch(size: int) -> Array:
    """Memory that starts on a cache line."""
    spare = np.empty(size + 16, np.float32)
    return spare[-(spare.ctypes.data // 4) % 16 :]


@compiled
def _pack(x: Array, token: int, width: int, start: int, stop: int, tile: Array, at: int) -> None:
    """Transposes `x[token : token + width, start:stop]` into `tile[at:]`, padded with zeros."""
    tokens, stride = min(width, len(x) - token), x.shape[1]
    rows, columns = tokens // LANES * LANES, (stop - start) // LANES * LANES
    if tokens < width:
        tile[at : at + (stop - start) * width] = 0
    for row in range(0, rows, LANES):
        for k in range(0, columns, LANES):
            source = (token + row) * stride + start + k
            v.transpose_square(x, source, stride, tile, at + k * width + row, width)
    for row in range(rows if columns == stop - start else 0, tokens):
        for k in range(columns if row < rows else 0, stop - start):
            tile[at + k * width + row] = x[token + row, start + k]


@compiled
def _unpack(y: Array, token: int, width: int, start: int, stop: int, tile: Array) -> None:
    """The inverse of `_pack`."""
    tokens, stride = min(width, len(y) - token), y.shape[1]
    rows, columns = tokens // LANES * LANES, (stop - start) // LANES * LANES
    for row in range(0, rows, LANES):
        for k in range(0, columns, LANES):
            target = (token + row) * stride + start + k
            v.transpose_square(tile, k * width + row, width, y, target, stride)
    for row in range(rows if columns == stop - start else 0, tokens):
        for k in range(columns if row < rows else 0, stop - start):
            y[token + row, start + k] = tile[k * width + row]


@inlined
def _add_entry(total: Any, tile: Array, places: Array, values: Array, e: int, width: int) -> Any:
    at = np.uint64(e)  # Numba tests a signed index for wrapping around
    return v.multiply_add(values[at], v.load(tile, places[at] * width, total), total)


@functools.cache
def forward(width: int) -> Callable[..., None]:
    """The kernel that takes `width` tokens at a time."""

    @compiled
    def kernel(
        x: Array,
        starts: Array,
        places: Array,
        values: Array,
        y: Array,
        tokens: tuple[int, int],
        lines: tuple[int, int],
    ) -> None:
        """Fills one rectangle of `y`, from lists by output."""
        tile, sums = _scratch(PANEL * width), _scratch((lines[1] - lines[0]) * width)
        zero = v.zeros(width)
        for token in range(tokens[0], tokens[1], width):
            for panel in range(len(starts)):
                _pack(x, token, width, panel * PANEL, min(x.shape[1], (panel + 1) * PANEL), tile, 0)
                for line in range(lines[0], lines[1]):
                    at, slot = (line - lines[0]) * width, line + line // PANEL
                    e, end = np.int64(starts[panel, slot]), starts[panel, slot + 1]
                    total = v.load(sums, at, zero) if panel else zero
                    if width <= 2 * LANES:
                        # Each multiply-add waits for the last, so narrow tiles need four sums.
                        second = third = fourth = zero
                        while e + 3 < end:
                            total = _add_entry(total, tile, places, values, e, width)
                            second = _add_entry(second, tile, places, values, e + 1, width)
                            third = _add_entry(third, tile, places, values, e + 2, width)
                            fourth = _add_entry(fourth, tile, places, values, e + 3, width)
                            e += 4
                        total = v.add(v.add(total, second), v.add(third, fourth))
                    for rest in range(e, end):
                        total = _add_entry(total, tile, places, values, rest, width)
                    v.store(sums, at, total)
            _unpack(y, token, width, lines[0], lines[1], sums)

    return kernel


@compiled
def _add_sums(pending: Array, count: int, out: Array, at: int) -> None:
    """Adds the sum of each of the first `count` rows of `pending` to `out[at:]`."""
    whole = count // LANES * LANES
    for i in range(0, whole, LANES):
        sums = v.row_sums(pending, i * LANES)
        v.store(out, at + i, v.add(sums, v.load(out, at + i, sums)))
    for i in range(whole * LANES, count * LANES):
        out[at + i // LANES] += pending[i]


@functools.cache
def backward(width: int) -> Callable[..., None]:
    """The kernel that takes `width` tokens at a time, where `width` is a multiple of `LANES`."""

    @compiled
    def kernel(
        x: Array,
        dy: Array,
        starts: Array,
        places: Array,
        values: Array,
        dx: Array,
        dvalues: Array,
        tokens: tuple[int, int],
        lines: tuple[int, int],
    ) -> None:
        """Fills one rectangle of `dx` and adds to `dvalues`, from lists by input.

        One read of `dy` serves both gradients.
        """
        size = (lines[1] - lines[0]) * width
        tile, inputs, sums = _scratch(PANEL * width), _scratch(size), _scratch(size)
        pending, zero = _scratch((_PENDING + PANEL) * LANES), v.zeros(width)
        for token in range(tokens[0], tokens[1], width):
            _pack(x, token, width, lines[0], lines[1], inputs, 0)
            for panel in range(len(starts)):
                stop = min(dy.shape[1], (panel + 1) * PANEL)
                _pack(dy, token, width, panel * PANEL, stop, tile, 0)
                count = 0
                for line in range(lines[0], lines[1]):
                    at, slot = (line - lines[0]) * width, line + line // PANEL
                    own, total = v.load(inputs, at, zero), v.load(sums, at, zero) if panel else zero
                    end = starts[panel, slot + 1]
                    for e in range(np.uint64(starts[panel, slot]), np.uint64(end)):
                        other = v.load(tile, places[e] * width, zero)
                        total = v.multiply_add(values[e], other, total)
                        v.store(pending, count * LANES, v.partial_dot(own, other))
                        count += 1
                    v.store(sums, at, total)
                    last = line + 1 == lines[1] or (line + 1) % PANEL == 0
                    if last or count >= _PENDING:
                        done = count if last else count // LANES * LANES
                        _add_sums(pending, done, dvalues, end - count)
                        count -= done
                        for i in range(count):
                            lanes = v.load(pending, (done + i) * LANES, v.zeros(LANES))
                            v.store(pending, i * LANES, lanes)
            _unpack(dx, token, width, lines[0], lines[1], sums)

    return kernel
