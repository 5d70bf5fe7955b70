"""What each axis of a weight is for, as one letter for each axis."""

import math
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]
Axes = tuple[int, ...]

LETTERS = {
    "i": "input",
    "o": "output",
    "s": "stack of layers",
    "w": "convolution window",
    "e": "looked-up rows",
}


class Layout(NamedTuple):
    """The roles of a weight's axes. Several input or output axes count as one, in row-major order.

    Patterns and MX blocks work on a `view` of the weight, which has the stack in front, one input
    axis and one output axis. A vector's output axis is also its input axis.
    """

    letters: str
    shape: Shape
    doubts: tuple[str, ...] = ()  # what names and biases left open; see `layout_guess`

    def axes(self, roles: str) -> Axes:
        """The weight's axes that have one of the `roles`."""
        return tuple(axis for axis, letter in enumerate(self.letters) if letter in roles)

    def size(self, roles: str) -> int:
        """The number of entries along the axes that have one of the `roles`."""
        return math.prod(self.shape[axis] for axis in self.axes(roles))

    def _merged_axes(self) -> list[Axes]:
        """For each axis of the view, the weight's axes that it merges."""
        alone = [(axis,) for axis in self.axes("w")]
        sides = [axes for axes in (self.axes("ie"), self.axes("o")) if axes]
        return [(axis,) for axis in self.axes("s")] + sorted(alone + sides)

    @property
    def order(self) -> Axes:
        """The transposition that comes before the reshape to `view`. Empty if there is none."""
        order = sum(self._merged_axes(), ())
        return () if list(order) == sorted(order) else order

    @property
    def view(self) -> Shape:
        """The shape of the view."""
        return tuple(math.prod(self.shape[axis] for axis in axes) for axes in self._merged_axes())

    @property
    def stacked(self) -> int:
        """How many leading axes of the view stack independent layers."""
        return self.letters.count("s")

    @property
    def inputs(self) -> int:
        """The view's input axis."""
        return self._merged_axes().index(self.axes("ie") or self.axes("o"))

    @property
    def outputs(self) -> int:
        """The view's output axis."""
        return self._merged_axes().index(self.axes("o") or self.axes("ie"))

    def to_matrices(self, array: Any) -> Any:
        """`array` as (layers, inputs, outputs). A window counts among the inputs."""
        ordered = array.reshape(self.shape).transpose(self._matrix_order())
        return ordered.reshape(self.size("s"), self.size("iew"), self.size("o"))

    def from_matrices(self, matrices: Any) -> Any:
        """The inverse of `to_matrices`."""
        return untransposed(matrices, self.shape, self._matrix_order())

    def _matrix_order(self) -> Axes:
        return self.axes("s") + self.axes("iew") + self.axes("o")


def transposed(array: Any, order: Axes) -> Any:
    """`array` with its axes in `order`, which may be empty for no change."""
    return array.transpose(order) if order else array


def untransposed(array: Any, shape: Shape, order: Axes) -> Any:
    """The array of `shape` that has the entries of `array` once it is transposed to `order`."""
    if not order:
        return array.reshape(shape)
    return array.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())
