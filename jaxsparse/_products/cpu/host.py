"""Calling a NumPy function from a compiled program, on XLA's own buffers.

`buffer_callback` does the call. A primitive around it is needed because only lowering shows
whether the call can be made: a program may be exported, compiled for another platform, or split
over a mesh that tracing never saw.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec

from jaxsparse._core.trees import PyTree

_call = Primitive("jaxsparse_cpu_kernel")
_call.multiple_results = True


def call(
    kernel: Callable[..., None],
    shapes: PyTree,
    *args: PyTree,
    otherwise: Callable[..., PyTree] | None = None,
) -> PyTree:
    """The arrays of `shapes` that `kernel(out, *args)` fills.

    Where the kernel cannot run, the result is `otherwise(*args)`, or zeros.
    """
    leaves, arguments = jax.tree.flatten(args)
    types, results = jax.tree.flatten(shapes)

    def on_buffers(_: Any, out: Any, *buffers: Any) -> None:
        arrays = jax.tree.unflatten(arguments, map(np.asarray, buffers))
        kernel(jax.tree.unflatten(results, map(np.asarray, out)), *arrays)

    def lowered(possible: bool, *leaves: jax.Array) -> list[jax.Array]:
        from jax.experimental.buffer_callback import buffer_callback

        if possible:
            return buffer_callback(on_buffers, types)(*leaves)
        if otherwise is None:
            return [jnp.zeros(kind.shape, kind.dtype) for kind in types]
        return jax.tree.leaves(otherwise(*jax.tree.unflatten(arguments, leaves)))

    return jax.tree.unflatten(results, _call.bind(*leaves, lowered=lowered, types=tuple(types)))


@_call.def_impl
def _run(*leaves: Any, **options: Any) -> list[jax.Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_call.bind, **options))(*leaves)


@_call.def_abstract_eval
def _result_types(first: Any, *_: Any, lowered: Any, types: Any) -> list[Any]:
    """Inside `shard_map`, the results vary over the same mesh axes as the first argument."""
    common = {"weak_type": False, "sharding": first.sharding.update(spec=PartitionSpec())}
    return [first.update(shape=kind.shape, dtype=kind.dtype, **common) for kind in types]


def _lower(context: Any, *leaves: Any, lowered: Any, types: Any) -> Any:
    module, axes = context.module_context, context.module_context.axis_context
    if hasattr(axes, "mesh"):  # inside `shard_map`
        whole_arrays = set(axes.manual_axes) == set(axes.mesh.axis_names)
    else:
        whole_arrays = getattr(axes, "num_devices", 1) == 1
    on_cpu = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    return mlir.lower_fun(functools.partial(lowered, on_cpu and whole_arrays))(context, *leaves)


def _one_at_a_time(leaves: Any, axes: Any, **options: Any) -> tuple[Any, tuple[int, ...]]:
    mapped = {
        i: jnp.moveaxis(leaves[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
    }

    def member(own: dict[int, jax.Array]) -> Any:
        return _call.bind(*(own.get(i, leaf) for i, leaf in enumerate(leaves)), **options)

    return jax.lax.map(member, mapped), (0,) * len(options["types"])


mlir.register_lowering(_call, _lower)
batching.primitive_batchers[_call] = _one_at_a_time
