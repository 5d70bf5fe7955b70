"""The state of `compact`, and how its packed updates reach the weights."""

import functools
from typing import Any, NamedTuple

import jax
import optax

from jaxsparse._core.reductions import any_of
from jaxsparse._core.sharding import mesh_of
from jaxsparse._core.trees import Arrays, PyTree, arrays
from jaxsparse._numerics import mask_bits
from jaxsparse._numerics.packing import PackedUpdate, Packing
from jaxsparse._numerics.sharded_packing import MeshAxes, packing_of
from jaxsparse._stages.sparsity_state import MaskedState, masks_are_new
from jaxsparse._stages.stored import Settings, read_settings


@functools.cache
def sharding_node(axes: tuple[tuple[str, MeshAxes], ...]) -> optax.MaskedNode:
    """The empty node under `shapes`, whose type says how each named weight is split.

    A trace does not show automatic axes, so `init` notes them. Checkpoint libraries do not record
    the type, and so a restored state takes that of its target, on whichever mesh that is.
    """

    class Sharded(optax.MaskedNode):
        weight_axes = axes

        def __reduce__(self) -> tuple[Any, ...]:
            return sharding_node, (axes,)

    return Sharded() if axes else optax.MaskedNode()


class _Fields(NamedTuple):
    shapes: Settings
    sparsity: Any  # its `codes` are packed
    indices: PyTree
    inner_state: optax.OptState


class CompactState(_Fields, MaskedState):  # type: ignore[misc]
    """Its mask bits and moments have one entry for each kept weight."""

    __slots__ = ()

    @property
    def settled(self) -> Any:  # type: ignore[override]
        return self.sparsity.settled

    @property
    def checksum(self) -> Any:  # type: ignore[override]
        return self.sparsity.checksum

    def replace(self, **values: Any) -> Any:
        return self._replace(sparsity=self.sparsity.replace(**values))

    def dense_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape of each masked parameter."""
        shapes = read_settings(self.shapes) if self.taken() else {}
        return {name: jax.ShapeDtypeStruct(tuple(shape), bool) for name, shape in shapes.items()}

    def packings(self) -> dict[str, Packing]:
        """How each masked parameter is packed."""
        indices, shapes = arrays(self.indices), self.dense_shapes()
        node = next(iter(self.shapes.values())) if shapes else None
        axes = dict(getattr(node, "weight_axes", ()))
        return {n: packing_of(shapes[n].shape, own, axes.get(n, ())) for n, own in indices.items()}

    def bits(self) -> Arrays:
        return self._unpack(self.taken())

    def damage(self) -> Arrays:
        """Flags for packed arrays that were padded with zeros: slots in use that keep nothing."""
        indices, shapes, found = arrays(self.indices), self.dense_shapes(), {}
        for name, bits in self.taken().items():
            is_empty = (indices[name] < shapes[name].size) & ~mask_bits.kept(bits)
            found[f"the packed arrays of {name!r} were cut and padded"] = any_of(is_empty)
        return found

    def unpacked(self, updates: dict[str, Any]) -> Arrays:
        return self._unpack(self._packed(updates))

    def apply_alone(self, weights: Arrays, updates: dict[str, Any]) -> Arrays:
        """Touches only the kept weights, except on the first step and on update steps."""
        indices, packings, packed = arrays(self.indices), self.packings(), self._packed(updates)
        if mesh_of(weights) is not None:  # a flat scatter would reshard a weight
            packed = {name: step for name, step in packed.items() if packings[name].shards > 1}
        if not packed:
            return {}
        moved = {n: packings[n].add_at(weights[n], indices[n], step) for n, step in packed.items()}

        def prune(moved: Arrays) -> Arrays:
            masks = self.constraints(weights)
            return {name: masks[name].project(weight, None) for name, weight in moved.items()}

        return jax.lax.cond(masks_are_new([self]), prune, lambda same: same, moved)

    def _packed(self, updates: dict[str, Any]) -> Arrays:
        own = {name: updates.get(name) for name in self.taken()}
        return {name: step.values for name, step in own.items() if isinstance(step, PackedUpdate)}

    def _unpack(self, values: Arrays) -> Arrays:
        indices, packings = arrays(self.indices), self.packings()
        return {name: packings[name].unpack(indices[name], own) for name, own in values.items()}
