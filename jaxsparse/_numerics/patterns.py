"""Patterns: which entries are pruned as one unit, and which units are ranked together."""

import math
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsparse._core.layouts import Axes, Layout, Shape, transposed, untransposed
from jaxsparse._core.options import OptionError


class Pattern(NamedTuple):
    """A parsed `pattern` option."""

    text: str = "unstructured"
    n_of_m: tuple[int, int] | None = None
    block: tuple[int, int] = (1, 1)

    @property
    def level(self) -> float | None:
        """The sparsity that N:M implies."""
        return None if self.n_of_m is None else 1 - self.n_of_m[0] / self.n_of_m[1]

    @property
    def ranks_within_outputs(self) -> bool:
        """Whether the weights of a layer are ranked in many small groups."""
        return self.n_of_m is not None or self == FAN_IN


UNSTRUCTURED, FAN_IN, CHANNEL = Pattern(), Pattern("fan_in"), Pattern("channel")


def parse_pattern(spec: Any) -> Pattern:
    """The pattern that the option `pattern` describes."""
    text = str(spec).lower().replace(" ", "")
    if text in ("unstructured", "fan_in", "channel"):
        return Pattern(text)
    if match := re.fullmatch(r"([1-9]\d*)([:x])([1-9]\d*)", text):
        first, second = int(match[1]), int(match[3])
        if match[2] == "x":
            return Pattern(text, block=(first, second))
        if first <= second:
            return Pattern(text, n_of_m=(first, second))
    raise OptionError(
        "pattern",
        f"got {spec!r}. Write 'unstructured', 'fan_in', 'channel', 'N:M' with N <= M (such as "
        "'2:4', in quotes), or 'RxC' for blocks (such as '4x4').",
    )


class Grid(NamedTuple):
    """A weight, transposed to `order` and reshaped so that each axis has one role.

    A unit spans the `pooled` axes. A ranked group spans the `ranked` axes of the units.
    """

    shape: Shape
    split: Shape
    pooled: Axes
    ranked: Axes
    stacked: int
    order: Axes = ()

    @property
    def unit_size(self) -> int:
        """Entries in a unit."""
        return math.prod(self.split[axis] for axis in self.pooled)

    @property
    def size(self) -> int:
        """Units in a ranked group."""
        return math.prod(self.split[axis] for axis in self.ranked)

    @property
    def groups(self) -> Shape:
        """The shape of an array that has one value for each ranked group."""
        inside = self.pooled + self.ranked
        if len(inside) == len(self.split):
            return ()
        return tuple(1 if axis in inside else n for axis, n in enumerate(self.split))

    @property
    def units(self) -> int:
        """Units in the weight."""
        return self.size * math.prod(self.groups)

    @property
    def layer_axes(self) -> Axes:
        """The axes that one layer of a stack spans."""
        return tuple(range(self.stacked, len(self.split)))

    @property
    def layer_units(self) -> int:
        """Units in one layer of a stack."""
        return self.units // max(math.prod(self.split[: self.stacked]), 1)

    def pool(self, values: jax.Array) -> jax.Array:
        """For each unit, its mean score, or whether any of its entries is True."""
        values = transposed(values, self.order).reshape(self.split)
        if not self.pooled:
            return values
        if values.dtype == bool:
            return values.any(self.pooled, keepdims=True)
        return values.mean(self.pooled, jnp.promote_types(values.dtype, "float32"), keepdims=True)

    def spread(self, units: jax.Array) -> jax.Array:
        """Each unit's value at each of its entries."""
        return untransposed(jnp.broadcast_to(units, self.split), self.shape, self.order)


def grid_of(
    name: str, shape: Shape, layout: Layout, pattern: Pattern, balance: tuple[int, int]
) -> Grid:
    """The grid of one weight. `balance` is the number of (input, output) groups."""
    view, stacked, order = layout.view, layout.stacked, layout.order
    if pattern == UNSTRUCTURED and balance == (1, 1):  # no reshape, so any sharding is kept
        order = order if stacked else ()
        moved = tuple(shape[axis] for axis in order) or shape
        return Grid(shape, moved, (), tuple(range(stacked, len(shape))), stacked, order)

    # Each axis is split into (groups, units in a group, entries in a unit).
    factors = [[n, 1, 1] if axis < stacked else [1, n, 1] for axis, n in enumerate(view)]

    def move(axis: int, role: int, parts: int, key: str, value: Any) -> None:
        if factors[axis][1] % parts:
            side = "input" if axis == layout.inputs else "output"
            raise OptionError(
                key,
                f"{value!r} does not divide the {side} axis of {name!r}, of shape {shape}: "
                f"{factors[axis][1]} is no multiple of {parts}. Choose a size that does, name "
                "the axes with layout=, or leave this parameter out with param_filter.",
            )
        factors[axis][1] //= parts
        factors[axis][role] *= parts

    move(layout.inputs, 2, pattern.block[0], "pattern", pattern.text)
    move(layout.outputs, 2, pattern.block[1], "pattern", pattern.text)
    for axis in range(stacked, len(view)):
        if pattern == CHANNEL and axis != layout.outputs:
            move(axis, 2, view[axis], "pattern", pattern.text)
        elif pattern.n_of_m and axis != layout.inputs:
            move(axis, 0, view[axis], "pattern", pattern.text)
    if pattern == FAN_IN and layout.outputs != layout.inputs:
        move(layout.outputs, 0, view[layout.outputs], "pattern", pattern.text)
    if pattern.n_of_m:
        move(layout.inputs, 2, pattern.n_of_m[1], "pattern", pattern.text)
        factors[layout.inputs] = [factors[layout.inputs][1], pattern.n_of_m[1], 1]
    move(layout.inputs, 0, balance[0], "balance_in_groups", balance[0])
    move(layout.outputs, 0, balance[1], "balance_out_groups", balance[1])

    split, roles = [], []
    for axis, sizes in enumerate(factors):
        for role, n in enumerate(sizes):
            if n != 1 or (axis < stacked and role == 0):
                split.append(n)
                roles.append(role)
    pooled, ranked = (tuple(i for i, r in enumerate(roles) if r == role) for role in (2, 1))
    return Grid(shape, tuple(split), pooled, ranked, stacked, order)
