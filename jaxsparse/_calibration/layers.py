"""The part of a weight that one product uses, as the matrices that the solvers work on."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core.layouts import Layout


class Layers(NamedTuple):
    """One layer of a weight, or several that one product uses side by side, as experts are.

    The solvers see (groups, inputs, outputs). A group has inputs of its own: it is one layer, or
    one feature group of a convolution.
    """

    name: str
    layout: Layout  # of the whole weight
    indices: tuple[int, ...]  # among the layers of `layout.to_matrices`
    feature_groups: int = 1

    @classmethod
    def all_of(cls, name: str, layout: Layout) -> list["Layers"]:
        """Each layer of a weight."""
        return [cls(name, layout, (index,)) for index in range(layout.size("s"))]

    def read(self, weight: jax.Array | np.ndarray) -> jax.Array:
        """These layers of `weight`, in groups. The rest of a stack is not copied."""
        layers = [weight[self._place(index)] for index in self.indices]
        matrices = jnp.concatenate([self._single.to_matrices(layer) for layer in layers])
        return grouped(matrices, self.feature_groups)

    def write(self, weight: np.ndarray, groups: jax.Array) -> None:
        """The inverse of `read`, in place."""
        matrices = np.asarray(ungrouped(groups, self.feature_groups))
        for index, matrix in zip(self.indices, matrices):
            weight[self._place(index)] = self._single.from_matrices(matrix)

    @property
    def matrix_layout(self) -> Layout:
        """The layout of one (inputs, outputs) matrix, with the axes that make up its inputs."""
        axes = self.layout.axes("iew")
        letters = "".join(self.layout.letters[axis] for axis in axes)
        shape = tuple(self.layout.shape[axis] for axis in axes)
        return Layout(letters + "o", (*shape, self.layout.size("o")))

    @property
    def _single(self) -> Layout:
        shape = tuple(self.layout.shape[axis] for axis in self.layout.axes("iewo"))
        return Layout(self.layout.letters.replace("s", ""), shape)

    def _place(self, index: int) -> tuple[Any, ...]:
        stack = self.layout.axes("s")
        if not stack:
            return (...,)
        indices = np.unravel_index(index, [self.layout.shape[axis] for axis in stack])
        places = dict(zip(stack, map(int, indices)))
        return tuple(places.get(axis, slice(None)) for axis in range(len(self.layout.shape)))


def grouped(matrices: jax.Array, feature_groups: int) -> jax.Array:
    """From (layers, inputs, outputs) to (groups, inputs, outputs of a group)."""
    layers, inputs, _ = matrices.shape
    split = matrices.reshape(layers, inputs, feature_groups, -1)
    return split.swapaxes(1, 2).reshape(layers * feature_groups, inputs, -1)


def ungrouped(groups: jax.Array, feature_groups: int) -> jax.Array:
    """The inverse of `grouped`."""
    split = groups.reshape(-1, feature_groups, *groups.shape[1:])
    return split.swapaxes(1, 2).reshape(len(split), groups.shape[1], -1)
