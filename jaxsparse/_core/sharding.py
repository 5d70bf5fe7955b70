"""Running one piece of array code on any mesh."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxsparse._core.trees import PyTree


def mesh_of(tree: PyTree) -> AbstractMesh | None:
    """The mesh of the arrays in `tree`, where their types show one."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not mesh.empty), None)


def with_automatic_axes(function: Callable[..., PyTree], *args: PyTree, like: PyTree) -> PyTree:
    """`function(*args)`, free to reshape and branch along explicitly sharded axes.

    Each result is sharded as its counterpart in `like`. A number there means replicated.
    """
    mesh = mesh_of(args)
    if mesh is None or not mesh.explicit_axes:
        return function(*args)

    def sharding(leaf: Any) -> NamedSharding:
        spec = jax.typeof(leaf).sharding.spec
        return NamedSharding(mesh, spec if any(spec) else PartitionSpec())

    with jax.sharding.use_abstract_mesh(mesh):
        out = jax.tree.map(sharding, like)
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out)(*args)
