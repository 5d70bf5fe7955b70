"""Workarounds for XLA, each under a name, so that the maths elsewhere reads as maths.

A step is cheap only while XLA updates weights, moments and masks in place. It copies a buffer
whenever it cannot prove that every reader of the old values runs before the writer of the new
ones. `tests/core/test_xla.py` names the test that fails without each of these.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxsparse._core.trees import PyTree


def unfused(function: Callable[[PyTree], PyTree], value: PyTree) -> PyTree:
    """`function(value)`, with nothing fused into it or out of it.

    The call stands in a branch that is always taken, so its result reuses the buffers of `value`.
    A plain `optimization_barrier` would not do: it is gone before the CPU compiler fuses.
    """
    return jax.lax.cond(jax.lax.optimization_barrier(True), function, lambda same: same, value)


def opaque(numbers: Sequence[np.generic]) -> list[jax.Array]:
    """`numbers`, hidden from the compiler, so that kernels that differ only in them are one."""
    return unfused(lambda _: list(numbers), list(reversed(numbers)))


@jax.jit  # traced once for each shape
def after(first: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, made to read the same entry of `first`, which orders the two and shards them alike.

    The condition is always true, but XLA does not work that out.
    """
    if jnp.issubdtype(first.dtype, jnp.floating):
        always = (first == first) | (first != first)
    else:
        always = first != jnp.iinfo(first.dtype).max  # mask bits are never all set
    return jnp.where(always, value, jnp.zeros_like(value))


@jax.custom_jvp
@jax.jit
def zero_unless(keep: jax.Array, value: jax.Array) -> jax.Array:
    """`jnp.where(keep, value, 0)`, for a `value` that comes straight from memory.

    LLVM would load the kept entries alone, and on JAX 0.7 such a masked load makes a whole Adam
    step a fifth slower. A condition that reads `value` needs them all. It lets -0.0 through.
    """
    return jnp.where(keep | (value == 0), value, 0)


# A zero that gets through must not take its tangent along.
zero_unless.defjvps(None, lambda tangent, _, keep, __: jnp.where(keep, tangent, 0))

_one_device = Primitive("jaxsparse_one_device")
_one_device.def_impl(lambda: np.True_)
_one_device.def_abstract_eval(lambda: jax.core.ShapedArray((), np.bool_))
mlir.register_lowering(
    _one_device, lambda context: [mlir.ir_constant(np.bool_(device_count(context) == 1))]
)


def device_count(context: mlir.LoweringRuleContext) -> int | None:
    """For how many devices a program is being lowered. None inside `shard_map`."""
    return getattr(context.module_context.axis_context, "num_devices", None)


def on_one_device() -> jax.Array:
    """Whether the enclosing program is compiled for one device. A constant to the compiler.

    A program that gets its mesh from `jit(in_shardings=...)` shows none while it is traced.
    """
    return _one_device.bind()


@jax.custom_batching.custom_vmap
def anywhere(flag: jax.Array) -> jax.Array:
    """`flag`, or under `vmap` whether any member has it set.

    A `cond` on a batched flag runs both branches, and so would rank the weights on every step.
    """
    return flag


@anywhere.def_vmap
def _anywhere_in_batch(size: int, batched: list[bool], flag: jax.Array) -> tuple[jax.Array, bool]:
    return anywhere(jnp.any(flag)), False
