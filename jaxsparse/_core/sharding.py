"""Running one piece of array code on any mesh, and under `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir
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


def sharded_as(weight: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, made to depend on `weight` so that the compiler shards the two alike."""
    return value * ((weight == weight) | (weight != weight)).astype(value.dtype)


def opaquely(function: Callable[[PyTree], PyTree], value: PyTree) -> PyTree:
    """`function(value)`, in a branch that is always taken.

    XLA fuses nothing into or out of it, and puts the result in the buffers of `value`. A plain
    `optimization_barrier` is gone before the CPU compiler fuses.
    """
    return jax.lax.cond(jax.lax.optimization_barrier(True), function, lambda same: same, value)


# A program that gets its mesh from `jit(in_shardings=...)` shows none while it is traced.
_one_device = Primitive("jaxsparse_one_device")
_one_device.def_impl(lambda: np.True_)
_one_device.def_abstract_eval(lambda: jax.core.ShapedArray((), np.bool_))
mlir.register_lowering(
    _one_device,
    lambda context: [
        mlir.ir_constant(
            np.bool_(getattr(context.module_context.axis_context, "num_devices", None) == 1)
        )
    ],
)


def on_one_device() -> jax.Array:
    """Whether the enclosing program is compiled for one device. A constant to the compiler."""
    return _one_device.bind()


@jax.custom_batching.custom_vmap
def anywhere(flag: jax.Array) -> jax.Array:
    """`flag`, or under `vmap` whether any member has it set, so that `cond` stays a branch."""
    return flag


@anywhere.def_vmap
def _anywhere_in_batch(size: int, batched: list[bool], flag: jax.Array) -> tuple[jax.Array, bool]:
    return anywhere(jnp.any(flag)), False
