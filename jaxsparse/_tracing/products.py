"""A matrix product or a convolution with a weight, seen as (tokens, inputs) @ (inputs, outputs)."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core.layouts import Axes, Layout, untransposed
from jaxsparse._tracing.interpreter import Operation
from jaxsparse._tracing.weight import Factor, Weight, dense


def layout_from(weight: Weight, roles: Mapping[int, str]) -> Layout | None:
    """The stored layout, from the role of each present axis. None if a stored axis has two."""
    found: list[set[str]] = [set() for _ in weight.shape]
    for factor in weight.picked:
        found[factor.axis].add("s")
    for axis, factors in enumerate(weight.axes):
        for factor in factors:
            found[factor.axis].add(roles[axis])
    if any(len(letters) > 1 for letters in found):
        return None
    for letters in reversed(found):  # a reshape has dropped these axes of length one
        if not letters:
            taken = set().union(*found)
            letters.add("o" if "o" not in taken else "w" if taken & set("ie") else "i")
    return Layout("".join(letters.pop() for letters in found), weight.shape)


@dataclasses.dataclass(frozen=True)
class Product:
    """An operation that multiplies by a weight.

    Arrays come in `groups`, each of which meets one matrix: the experts of a batched product, or
    the feature groups of a convolution. Inputs and outputs are in the order of `to_matrices`.
    Only an `intact` weight's product can be computed from the stored parameter.
    """

    operation: Operation
    side: int  # which of the two operands is the weight
    layout: Layout

    @property
    def weight(self) -> Weight:
        """The weight."""
        return self.operation.inputs[self.side]

    @property
    def is_convolution(self) -> bool:
        """Whether it is a convolution."""
        return self.operation.name == "conv_general_dilated"

    @property
    def feature_groups(self) -> int:
        """Into how many groups a convolution splits the outputs of its one matrix."""
        return self.operation.eqn.params.get("feature_group_count", 1)

    @property
    def batch_axes(self) -> Axes:
        """The weight's axes along which it has a matrix for each group."""
        return self._batch(self.side)

    def layers(self) -> Any:
        """Each group's index among the layers of `layout.to_matrices`, as an integer vector."""
        batch = self._factors(self.batch_axes)
        places: Any = np.indices([f.size for f in batch]).reshape(len(batch), -1) if batch else []
        indices = dict(zip(self.weight.picked + batch, [*self.weight.indices, *places]))
        layers = np.zeros(math.prod(f.size for f in batch), np.int32)
        for factor in sorted(indices):
            layers = layers * factor.size + indices[factor]
        return layers

    def rows(self) -> jax.Array:
        """The other operand, as (groups, tokens, inputs)."""
        x = jnp.asarray(dense(self.operation.inputs[1 - self.side]))
        if self.is_convolution:
            x, features = self._patches(x), self._spec()[1:]
        else:
            other, features = 1 - self.side, self._contracted(self.side)
            batch, contracted = self._batch(other), self._contracted(other)
            groups = math.prod(x.shape[axis] for axis in batch)
            tokens = math.prod(x.shape[axis] for axis in self._free(other))
            x = x.transpose(batch + self._free(other) + contracted)
            x = x.reshape(groups, tokens, self.layout.size("iw"))
        factors = self._factors(features)
        split = x.reshape(*x.shape[:2], *(factor.size for factor in factors))
        return split.transpose(_sorting(factors)).reshape(x.shape)

    def result(self, y: jax.Array) -> jax.Array:
        """The operation's output, from the product as (groups, tokens, outputs)."""
        output = self.operation.eqn.outvars[0].aval
        if self.is_convolution:
            y = jnp.moveaxis(y, 0, 1).reshape(1, y.shape[1], self.layout.size("o"))
            batch, features, *spatial = self._numbers.out_spec
            factors, order = self._factors(self._spec()[:1]), (batch, *spatial, features)
        else:
            factors, order = self._factors(self._free(self.side)), self._dot_order()
        y = untransposed(y, (*y.shape[:2], *(f.size for f in factors)), _sorting(factors))
        return untransposed(y, output.shape, order).astype(output.dtype)

    @property
    def _numbers(self) -> Any:
        return self.operation.eqn.params["dimension_numbers"]

    def _factors(self, axes: Sequence[int]) -> tuple[Factor, ...]:
        return tuple(factor for axis in axes for factor in self.weight.axes[axis])

    def _spec(self) -> Axes:
        return tuple(self._numbers.rhs_spec)  # outputs, inputs, then the window

    def _contracted(self, side: int) -> Axes:
        return tuple(self._numbers[0][side])

    def _batch(self, side: int) -> Axes:
        return () if self.is_convolution else tuple(self._numbers[1][side])

    def _free(self, side: int) -> Axes:
        rank = self.operation.eqn.invars[side].aval.ndim
        return tuple(k for k in range(rank) if k not in self._batch(side) + self._contracted(side))

    def _dot_order(self) -> Axes:
        """The output's axes as (batch, tokens, the weight's outputs)."""
        batch, left, right = len(self._batch(0)), len(self._free(0)), len(self._free(1))
        free = [range(batch, batch + left), range(batch + left, batch + left + right)]
        return (*range(batch), *free[1 - self.side], *free[self.side])

    def _patches(self, x: jax.Array) -> jax.Array:
        options = self.operation.eqn.params
        window = [self.weight.value.shape[axis] for axis in self._spec()[2:]]
        plain = all(set(options[key]) <= {1} for key in ("window_strides", "lhs_dilation"))
        if math.prod(window) == 1 and plain and not np.any(options["padding"]):
            batch, features, *spatial = self._numbers.lhs_spec
        else:
            batch, features, *spatial = self._numbers.out_spec
            x = jax.lax.conv_general_dilated_patches(
                x,
                window,
                options["window_strides"],
                options["padding"],
                options["lhs_dilation"],
                options["rhs_dilation"],
                dimension_numbers=self._numbers,
                precision=jax.lax.Precision.HIGHEST,
            )
        x = x.transpose(batch, *spatial, features)
        return jnp.moveaxis(x.reshape(-1, self.feature_groups, self.layout.size("iw")), 1, 0)


def _sorting(factors: Sequence[Factor]) -> Axes:
    """The transposition of (groups, tokens, *factors) that puts the factors in stored order."""
    return (0, 1, *(2 + k for k in sorted(range(len(factors)), key=factors.__getitem__)))


def products_in(operation: Operation) -> list[Product]:
    """The operation as a product with each operand that is a weight, the right one first."""
    if operation.name not in ("dot_general", "conv_general_dilated"):
        return []
    options, products = operation.eqn.params, []
    numbers = options["dimension_numbers"]
    for side in (1, 0) if operation.name == "dot_general" else (1,):
        weight = operation.inputs[side]
        if not isinstance(weight, Weight) or options.get("batch_group_count", 1) != 1:
            continue
        if operation.name == "dot_general":
            roles = dict.fromkeys(range(len(weight.axes)), "o")
            roles |= dict.fromkeys(numbers[0][side], "i") | dict.fromkeys(numbers[1][side], "s")
        else:
            roles = dict(zip(numbers.rhs_spec, "oi" + "w" * len(weight.axes)))
        layout = layout_from(weight, roles)
        if layout is not None and {"i", "o"} <= set(layout.letters):
            products.append(Product(operation, side, layout))
    return products
