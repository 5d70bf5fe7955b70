"""Arrays that hold the kept entries of a weight alone."""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxsparse._core.layouts import Shape
from jaxsparse._core.sharding import mesh_of


class PackedUpdate(NamedTuple):
    """An update from `compact`. Its indices stay in the state, where no later stage scales them."""

    values: jax.Array

    def __radd__(self, other: Any) -> NoReturn:
        raise TypeError(
            "compact gives packed updates, which optax.apply_updates cannot apply. Call "
            "jaxsparse.apply_updates in its place, or wrap the chain in jaxsparse.enforce."
        )


@dataclasses.dataclass(frozen=True)
class Packing:
    """A slot for each kept entry of a weight of this shape, in the order of their flat indices."""

    shape: Shape
    indexing: ClassVar[dict[str, Any]] = {
        "indices_are_sorted": True,
        "unique_indices": True,
        "mode": "promise_in_bounds",
        "wrap_negative_indices": False,
    }

    @property
    def shards(self) -> int:
        """Among how many devices the slots are shared out."""
        return 1

    @property
    def spec(self) -> PartitionSpec:
        """How the packed arrays are sharded."""
        return PartitionSpec()

    def slots(self, count: int) -> Shape:
        """The packed shape. It has the weight's rank: a weight-decay mask often goes by `ndim`."""
        return (1,) * (len(self.shape) - 1) + (count,)

    def holds(self, count: int, slots: Shape) -> bool:
        """Whether packed arrays of this shape were made for `count` entries."""
        return slots == self.slots(count)

    def indices_of(self, mask: jax.Array, slots: Shape) -> jax.Array:
        """The flat indices of the True entries."""
        # XLA's cumsum along a sharded axis takes time that grows with the square of its length.
        flat, count = self._placed(mask.ravel()), math.prod(slots)
        targets = jnp.where(flat, jnp.cumsum(flat, dtype=jnp.int32) - 1, count)
        indices = jnp.zeros(count, jnp.int32).at[targets]
        return indices.set(jnp.arange(flat.size, dtype=jnp.int32), mode="drop").reshape(slots)

    def gather(self, dense: jax.Array, indices: jax.Array) -> jax.Array:
        """The entries of `dense` at `indices`."""
        return dense.ravel().at[indices.ravel()].get(**self.indexing).reshape(indices.shape)

    def set_at(self, dense: jax.Array, indices: jax.Array, values: jax.Array) -> jax.Array:
        """`dense`, with `values` at `indices`."""
        entries = dense.ravel().at[indices.ravel()]
        return entries.set(values.ravel(), **self.indexing).reshape(self.shape)

    def add_at(self, dense: jax.Array, indices: jax.Array, values: jax.Array) -> jax.Array:
        """`dense` plus `values` at `indices`, rounded once, as `optax.apply_updates` would."""
        if values.dtype != dense.dtype:
            total = self.gather(dense, indices) + values
            return self.set_at(dense, indices, total.astype(dense.dtype))
        entries = dense.ravel().at[indices.ravel()]
        return entries.add(values.ravel(), **self.indexing).reshape(self.shape)

    def unpack(self, indices: jax.Array, values: jax.Array) -> jax.Array:
        """Zeros, with `values` at `indices`."""
        return self.set_at(jnp.zeros(math.prod(self.shape), values.dtype), indices, values)

    def reorder(self, values: jax.Array, sources: jax.Array) -> jax.Array:
        """Packed `values`, each taken from the slot that `sources` names."""
        return values.ravel()[sources]

    def _placed(self, rows: jax.Array) -> jax.Array:
        """`rows`, sharded as the packed arrays are."""
        mesh = mesh_of(rows)
        if mesh is None or mesh.are_all_axes_manual:
            return rows
        return jax.lax.with_sharding_constraint(rows, NamedSharding(mesh, self.spec))
