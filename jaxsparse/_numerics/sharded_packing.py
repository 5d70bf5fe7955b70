"""Packed arrays that are sharded like their weight.

Every device has equally many slots, but not equally many kept entries. So the entries are listed
shard by shard around a ring, and a shard's surplus lies in the slots of the shards that follow it.
To reach their entries, the slots travel back along the ring, as far as the farthest one has to.
That is right for slots in any order, and so for a state from another mesh, or with no mesh.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxsparse._core.layouts import Shape
from jaxsparse._core.sharding import mesh_of, with_automatic_axes
from jaxsparse._numerics.packing import Packing

MeshAxes = tuple[tuple[str, ...], ...]  # for each axis of a weight, the mesh axes that split it

_ROWS = 64  # meshes whose sizes divide it give one packed shape, and so share their checkpoints


def axes_of(weight: Any) -> MeshAxes:
    """How a weight is split, or () if it is not. A tracer shows its explicit axes alone."""
    is_concrete = not isinstance(weight, jax.core.Tracer)
    sharding = getattr(weight if is_concrete else jax.typeof(weight), "sharding", None)
    if weight.ndim < 2 or not isinstance(sharding, NamedSharding):  # a vector has no room for rows
        return ()
    spec = [*sharding.spec, *[None] * (weight.ndim - len(sharding.spec))]
    sizes = sharding.mesh.shape
    axes = tuple(tuple(name for name in jax.tree.leaves(own) if sizes[name] > 1) for own in spec)
    return axes if any(axes) else ()


def first_packing(weight: Any) -> Packing:
    """The packing for a new state."""
    axes, mesh = axes_of(weight), mesh_of(weight)
    return ShardedPacking.on(mesh, weight.shape, axes) if mesh and axes else Packing(weight.shape)


def packing_of(shape: Shape, indices: jax.Array, axes: MeshAxes) -> Packing:
    """The packing that stored `indices` have. It splits along `axes` if their mesh allows that."""
    if indices.ndim < 2 or len(indices) == 1:
        return Packing(shape)
    mesh = mesh_of(indices)
    if mesh and axes and set(sum(axes, ())) <= set(mesh.axis_names) - set(mesh.manual_axes):
        split = ShardedPacking.on(mesh, shape, axes)
        sizes = zip((*shape, len(indices)), (*split.parts, split.shards))
        if all(size % parts == 0 for size, parts in sizes):
            return split
    return ShardedPacking(shape, ((),) * len(shape), (1,) * len(shape))


class _Shard(Packing):
    """One shard's entries. Indices come in any order, and those out of range are passed over."""

    indexing: ClassVar[dict[str, Any]] = {"mode": "drop", "wrap_negative_indices": False}


_once_per_shape = functools.partial(jax.jit, static_argnums=0)


@dataclasses.dataclass(frozen=True)
class ShardedPacking(Packing):
    """Slots in several rows. A spare one has the weight's size as its index, and reads zero."""

    axes: MeshAxes
    parts: Shape  # into how many each axis of the weight is split

    @classmethod
    def on(cls, mesh: AbstractMesh, shape: Shape, axes: MeshAxes) -> "ShardedPacking":
        """For a weight that is split along `axes` of `mesh`."""
        return cls(shape, axes, tuple(math.prod(mesh.shape[name] for name in own) for own in axes))

    @property
    def shards(self) -> int:
        return math.prod(self.parts)

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec(sum(self.axes, ())) if self.shards > 1 else PartitionSpec()

    def slots(self, count: int) -> Shape:
        return self._in_rows(count, math.lcm(self.shards, _ROWS))

    def holds(self, count: int, slots: Shape) -> bool:
        return slots == self._in_rows(count, slots[0])

    def _in_rows(self, count: int, rows: int) -> Shape:
        return (rows,) + (1,) * (len(self.shape) - 2) + (max(-(-count // rows), 1),)

    def indices_of(self, mask: jax.Array, slots: Shape) -> jax.Array:
        size, total = mask.size, math.prod(slots)
        kept = self._split(mask)
        ranks = jnp.cumsum(kept, 1, dtype=jnp.int32)
        counts = kept.sum(1, dtype=jnp.int32)
        starts = jnp.cumsum(counts) - counts
        # The least rotation after which no shard's entries begin ahead of its own slots.
        turn = jnp.max(jnp.arange(0, total, total // self.shards, jnp.int32) - starts)
        targets = jnp.where(kept, (ranks - 1 + (starts - total + turn)[:, None]) % total, total)
        flat = self._split(jnp.arange(size, dtype=jnp.int32).reshape(self.shape))
        # Devices can each add their part and sum the results. To set, they would gather it all.
        found = jnp.zeros(total, jnp.int32).at[targets].add(flat - size, mode="drop")
        return self._placed((found + size).reshape(slots))

    @_once_per_shape
    def gather(self, dense: jax.Array, indices: jax.Array) -> jax.Array:
        shards = self._split(dense)

        def read(_: None, places: jax.Array, values: jax.Array) -> tuple[None, jax.Array]:
            is_here = (places >= 0) & (places < shards.shape[1])
            return None, jnp.where(is_here, jax.vmap(self._shard.gather)(shards, places), values)

        _, values, reach = self._travel(read, None, indices, jnp.zeros(indices.shape, dense.dtype))
        values = jax.lax.fori_loop(0, reach, lambda _, away: self._roll(away, 1), values)
        return values.reshape(indices.shape)

    @_once_per_shape
    def add_at(self, dense: jax.Array, indices: jax.Array, values: jax.Array) -> jax.Array:
        return self._write(self._shard.add_at, dense, indices, values)

    @_once_per_shape
    def unpack(self, indices: jax.Array, values: jax.Array) -> jax.Array:
        def write(indices: jax.Array, values: jax.Array) -> jax.Array:
            zeros = jnp.zeros(self.shape, values.dtype)
            return self._write(self._shard.set_at, zeros, indices, values)

        like = sharded_as(PartitionSpec(*(own or None for own in self.axes)), self.shape, indices)
        return with_automatic_axes(write, indices, values, like=like)

    def reorder(self, values: jax.Array, sources: jax.Array) -> jax.Array:
        # By the ring too. With a plain gather, each device holds scratch for all the moments.
        rows = ShardedPacking((values.size,), (sum(self.axes, ()),), (self.shards,))
        return rows.gather(values, sources)

    def _write(
        self, write: Callable[..., Any], dense: jax.Array, indices: jax.Array, values: jax.Array
    ) -> jax.Array:
        def visit(shards: jax.Array, places: jax.Array, values: jax.Array) -> tuple[Any, Any]:
            return self._placed(jax.vmap(write)(shards, places, values)), values

        shards, _, _ = self._travel(visit, self._split(dense), indices, values)
        cut, order = self._cut
        back = [order.index(axis) for axis in range(len(order))]
        return shards.reshape([cut[axis] for axis in order]).transpose(back).reshape(self.shape)

    def _travel(
        self, visit: Callable[..., Any], carry: Any, indices: jax.Array, values: jax.Array
    ) -> tuple[Any, jax.Array, jax.Array]:
        """Calls `carry, values = visit(carry, places, values)` at each stop along the ring.

        `places` count within the shard where a slot now is, and are out of range if its entry is
        elsewhere. Returns `carry`, the `values` at the last stop, and how far they have come.
        """
        size, ring = math.prod(self.shape), jnp.arange(self.shards, dtype=jnp.int32)[:, None]
        indices, values = (self._placed(x.reshape(self.shards, -1)) for x in (indices, values))
        (cut, order), (length,) = self._cut, self._shard.shape
        coordinates = jnp.unravel_index(indices, cut)
        positions = jnp.ravel_multi_index(
            [coordinates[axis] for axis in order], [cut[axis] for axis in order], mode="clip"
        )
        positions = jnp.where(indices < size, positions, size)
        reach = jnp.max((ring - positions // length) % self.shards, where=indices < size, initial=0)

        def stop(positions: jax.Array, carry: Any, values: jax.Array) -> tuple[Any, ...]:
            return positions, *visit(carry, positions - ring * length, values)

        def go_on(_: jax.Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
            positions, carry, values = state
            return stop(self._roll(positions, -1), carry, self._roll(values, -1))

        _, carry, values = jax.lax.fori_loop(0, reach, go_on, stop(positions, carry, values))
        return carry, values, reach

    @property
    def _shard(self) -> _Shard:
        return _Shard((math.prod(self.shape) // self.shards,))

    @property
    def _cut(self) -> tuple[list[int], list[int]]:
        """The shape with each axis as (parts, size of a part), and its order with parts first."""
        cut = [n for size, parts in zip(self.shape, self.parts) for n in (parts, size // parts)]
        return cut, [*range(0, len(cut), 2), *range(1, len(cut), 2)]

    def _split(self, dense: jax.Array) -> jax.Array:
        """A row for each shard. On the weight's own mesh, this moves nothing."""
        cut, order = self._cut
        return self._placed(dense.reshape(cut).transpose(order).reshape(self.shards, -1))

    def _roll(self, rows: jax.Array, shift: int) -> jax.Array:
        return self._placed(jnp.roll(rows, shift, 0))


def sharded_as(spec: PartitionSpec, shape: Shape, beside: jax.Array) -> Any:
    """A `like` for `with_automatic_axes`, on the mesh of `beside`."""
    mesh = mesh_of(beside)
    return jax.ShapeDtypeStruct(shape, bool, sharding=NamedSharding(mesh, spec)) if mesh else 0
