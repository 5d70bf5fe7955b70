"""Running a product on a mesh, where each device takes its share of the tokens."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jaxsparse._core.sharding import mesh_of


def _open_axes(*arrays: Any) -> dict[str, int]:
    """The sizes of the mesh axes that no enclosing `shard_map` has taken."""
    mesh = mesh_of(arrays)
    if mesh is None:
        return {}
    return {name: size for name, size in mesh.shape.items() if name not in mesh.manual_axes}


def devices(*arrays: Any) -> int:
    """Over how many devices `by_tokens` would share a product of `arrays`."""
    return math.prod(_open_axes(*arrays).values())


def obstacle(x: jax.Array, weight: jax.Array, tokens: int) -> str | None:
    """Why a product's tokens should not be shared out, if they should not."""
    mesh, sizes = mesh_of((x, weight)), _open_axes(x, weight)
    if any(jax.typeof(weight).sharding.spec):
        return "the weight is sharded"
    if mesh and sum(sizes[axis] > 1 for axis in mesh.auto_axes) > 1:
        return "the mesh has several automatic axes, so the weight may be sharded"
    if tokens % devices(x, weight):
        return f"{tokens} tokens do not divide among {devices(x, weight)} devices"
    return None


def by_tokens(function: Callable[..., jax.Array], x: jax.Array, *shared: Any) -> jax.Array:
    """`function(x, *shared)`, where `x` and the result are (groups, tokens, features).

    The compiler cannot split a kernel by itself. All mesh axes must be automatic or manual.
    """
    axes, count = tuple(_open_axes(x, *shared)), devices(x, *shared)
    if count == 1 or x.shape[1] % count:
        return function(x, *shared)
    split = PartitionSpec(None, axes)
    return jax.shard_map(
        function,
        mesh=mesh_of((x, shared)),
        in_specs=(split, *[PartitionSpec()] * len(shared)),
        out_specs=split,
        axis_names=set(axes),
        check_vma=False,
    )(x, *shared)
