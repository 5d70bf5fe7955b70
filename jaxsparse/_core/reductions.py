"""Reductions over whole weights, each as one kernel.

The CPU compiler writes the term of a plain reduction to memory, and on JAX 0.7 compiles several
kernels anew for every weight. Reductions that go together become one kernel for each shape, which
computes the terms as it reads. Across devices they would become an all-gather, so there they stay
plain.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from jaxsparse._core.layouts import Axes
from jaxsparse._core.xla import on_one_device

Merge = Callable[[Any, Any], Any]


@functools.partial(jax.jit, static_argnames=("merges", "neutral", "over", "by_rows"))
def reduce_together(
    terms: Sequence[jax.Array],
    merges: tuple[Merge, ...],
    neutral: tuple[int, ...],
    over: Axes,
    by_rows: bool,
) -> list[jax.Array]:
    """Each of several terms of one shape, reduced `over` some axes with its own operation.

    A CPU spreads a reduction `by_rows` over its threads, at the price of a second kernel.
    """
    starts = [term.dtype.type(value) for term, value in zip(terms, neutral)]

    def merge(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> list[jax.Array]:
        return [op(x, y) for op, x, y in zip(merges, a, b)]

    def at_once() -> list[jax.Array]:
        parts, axes = list(terms), over
        if by_rows and parts[0].ndim == len(axes) == 1:
            rows = math.gcd(len(parts[0]), 64)  # padding would allow any number, but is far slower
            parts, axes = [part.reshape(rows, -1) for part in parts], (0, 1)
        if by_rows and len(axes) > 1:
            parts, axes = lax.reduce(parts, starts, merge, axes[1:]), axes[:1]
        return lax.reduce(parts, starts, merge, axes)

    def in_turn() -> list[jax.Array]:
        return [lax.reduce(x, start, op, over) for x, start, op in zip(terms, starts, merges)]

    return lax.cond(on_one_device(), at_once, in_turn)


def total(integers: jax.Array, over: Axes | None = None) -> jax.Array:
    """Their sum, in their own type."""
    return _reduce_alone(integers, lax.add, over)


def any_of(flags: jax.Array, over: Axes | None = None) -> jax.Array:
    """Whether any is set."""
    return _reduce_alone(flags, lax.bitwise_or, over)


@functools.partial(jax.jit, static_argnames=("op", "over"))
def _reduce_alone(term: jax.Array, op: Merge, over: Axes | None) -> jax.Array:
    zero, axes = term.dtype.type(0), tuple(range(term.ndim)) if over is None else over

    def crosswise(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> list[jax.Array]:
        """Two equal reductions that read each other, so that the compiler can drop neither."""
        return [op(a[0], b[1]), op(a[1], b[0])]

    return lax.cond(
        on_one_device(),
        lambda: lax.reduce([term, term], [zero, zero], crosswise, axes)[0],
        lambda: lax.reduce(term, zero, op, axes),
    )
