"""A weight on its way through a program, with a record of where its stored axes are now."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxsparse._core.layouts import Shape

# Operations that leave each entry, and its gradient, as it is.
_UNCHANGED = {"copy", "device_put", "sharding_constraint", "reshard", "name"}
_UNCHANGED |= {"mesh_cast", "pvary", "pbroadcast"}
# Operations after which the axes mean the same, but the values or gradients do not.
_SAME_AXES = ("stop_gradient", "rev", "neg", "split", "pad", "reduce_precision")
_SCALING = ("mul", "div")


class Factor(NamedTuple):
    """A stored axis, or a part of one after a reshape. Factors sort in row-major order."""

    axis: int
    before: int  # the product of the sizes of this axis's earlier parts
    size: int


Factors = tuple[Factor, ...]


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["value", "indices"],
    meta_fields=["name", "shape", "axes", "casts", "intact", "picked"],
)
@dataclasses.dataclass(frozen=True)
class Weight:
    """A parameter, or one layer of a stack, as the program has it at some point."""

    value: Any
    name: str
    shape: Shape  # of the stored parameter
    axes: tuple[Factors, ...]  # what each axis of `value` is made of
    casts: tuple[Any, ...] = ()  # the dtypes that it has been through, in order
    intact: bool = True  # whether `value` is the stored entries, moved and cast alone
    picked: Factors = ()  # the axes along which one layer was taken from a stack
    indices: tuple[Any, ...] = ()  # where along them

    @classmethod
    def stored(cls, name: str, value: Any) -> "Weight":
        """A parameter as the function receives it."""
        axes = tuple((Factor(axis, 1, size),) for axis, size in enumerate(value.shape))
        return cls(value, name, value.shape, axes)

    def at(self, axis: int, index: Any, value: Any) -> "Weight":
        """The layer at `index` along `axis`, whose entries are `value`."""
        factors = self.axes[axis]
        indices: list[Any] = []
        for factor in factors[:0:-1]:
            index, rest = divmod(index, factor.size)
            indices.insert(0, rest)
        return dataclasses.replace(
            self,
            value=value,
            axes=self.axes[:axis] + self.axes[axis + 1 :],
            picked=self.picked + factors,
            indices=self.indices + (index, *indices)[: len(factors)],
        )

    def reshaped(self, value: Any) -> "Weight | None":
        """This weight in the shape of `value`, unless that cuts across its axes."""
        left = [factor for factors in self.axes for factor in factors if factor.size != 1]
        axes = []
        for size in value.shape:
            factors = []
            while size > 1 and left:
                axis, before, whole = left.pop(0)
                part = min(size, whole)
                if size % part or whole % part:
                    return None
                if part < whole:
                    left.insert(0, Factor(axis, before * part, whole // part))
                factors.append(Factor(axis, before, part))
                size //= part
            axes.append(tuple(factors))
        return None if left else dataclasses.replace(self, value=value, axes=tuple(axes))

    def changed(self, value: Any) -> "Weight":
        """Other entries, whose axes mean what this weight's do."""
        axes = list(self.axes)
        for axis, size in enumerate(value.shape):
            if axes[axis] and size != math.prod(factor.size for factor in axes[axis]):
                axes[axis] = (axes[axis][0]._replace(size=size),)
        return dataclasses.replace(self, value=value, axes=tuple(axes), intact=False)


def dense(value: Any) -> Any:
    """The array itself, whether or not it is a `Weight`."""
    return value.value if isinstance(value, Weight) else value


def follow(eqn: core.JaxprEqn, inputs: Sequence[Any], output: Any) -> Any:
    """An operation's `output`, as a `Weight` if it is still one of its `inputs`."""
    name, weight = eqn.primitive.name, inputs[0] if inputs else None
    if name in _SCALING:
        scaled = [x for x in inputs if isinstance(x, Weight) and x.value.shape == output.shape]
        is_matrix = sum(size > 1 for size in output.shape) > 1
        return scaled[0].changed(output) if scaled and is_matrix else output
    if not isinstance(weight, Weight) or not output.size:
        return output
    if name in _UNCHANGED and len(inputs) == 1:
        return dataclasses.replace(weight, value=output)
    if name == "convert_element_type" and jnp.issubdtype(output.dtype, jnp.floating):
        return dataclasses.replace(weight, value=output, casts=(*weight.casts, output.dtype))
    if name == "transpose":
        axes = tuple(weight.axes[axis] for axis in eqn.params["permutation"])
        return dataclasses.replace(weight, value=output, axes=axes)
    if name in ("reshape", "squeeze", "broadcast_in_dim") and output.size == weight.value.size:
        in_order = name != "reshape" or eqn.params["dimensions"] is None
        return (in_order and weight.reshaped(output)) or output
    if name == "slice":
        return _sliced(weight, eqn.params["start_indices"], output)
    if name == "dynamic_slice":
        return _sliced(weight, inputs[1:], output)
    if name == "gather" and weight.value.ndim > 2:
        return _gathered(weight, eqn.params["dimension_numbers"], output)
    return weight.changed(output) if name in _SAME_AXES else output


def _sliced(weight: Weight, starts: Sequence[Any], output: Any) -> Weight:
    """A slice of length one picks a layer, as long as a matrix is left."""
    before, after = weight.value.shape, output.shape
    cut = [axis for axis in range(len(after)) if after[axis] != before[axis]]
    if any(after[axis] > 1 for axis in cut) or len(after) - len(cut) < 2:
        return weight.changed(output)
    for axis in cut:
        last = before[axis] - 1  # a dynamic slice clamps its start
        start = starts[axis] if isinstance(starts[axis], int) else jnp.clip(starts[axis], 0, last)
        layer = weight.at(axis, start, output)
        weight = dataclasses.replace(layer, axes=(*layer.axes[:axis], (), *layer.axes[axis:]))
    return weight


def _gathered(weight: Weight, numbers: jax.lax.GatherDimensionNumbers, output: Any) -> Any:
    """Whole layers, gathered from a stack as a mixture of experts does."""
    if len(numbers.collapsed_slice_dims) != 1 or numbers.operand_batching_dims:
        return output
    layer = weight.at(numbers.collapsed_slice_dims[0], 0, output)
    places = dict(zip(numbers.offset_dims, layer.axes))
    axes = tuple(places.get(axis, ()) for axis in range(output.ndim))
    return dataclasses.replace(layer, axes=axes).changed(output)
