"""The CPU back end, as JAX functions. Numba is imported when one of them is first traced."""

import dataclasses
import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._products.cpu.host import call
from jaxsparse._products.lists import Lists, starts_shape, to_dense
from jaxsparse._products.product import Backend, with_derivatives_of

Index = tuple[Lists, Lists]  # by row and by column


@functools.cache
def missing() -> str | None:
    """Why the kernels cannot be used, if they cannot."""
    try:
        importlib.import_module("numba")
    except ImportError as error:
        return f"Numba cannot be imported ({error}); install jaxsparse[cpu]"
    return None


def _jobs() -> Any:
    return importlib.import_module("jaxsparse._products.cpu.jobs")


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def times_listed(outputs: int, x: jax.Array, by_output: Lists) -> jax.Array:
    """Float32 `x` times a layer of `lists.from_dense`. Its derivatives use the dense matrix."""

    def dense(x: jax.Array, by_output: Lists) -> jax.Array:
        stack = by_output._replace(starts=by_output.starts[None])
        return x @ to_dense(stack, (1, outputs, x.shape[1]))[0].T

    def sparse(x: jax.Array, by_output: Lists) -> jax.Array:
        return call(_jobs().forward, _floats(len(x), outputs), x, by_output, otherwise=dense)

    return with_derivatives_of(dense, sparse)(x, by_output)


@dataclasses.dataclass(frozen=True)
class Cpu(Backend):
    """Any pattern. `capacity` counts weights."""

    name = "cpu"

    def index(self, weight: jax.Array, mask: jax.Array) -> tuple[Index, jax.Array]:
        def lists(lines: int, length: int) -> Lists:
            starts = jax.ShapeDtypeStruct(starts_shape(lines, length), jnp.int32)
            places = jax.ShapeDtypeStruct((self.capacity,), jnp.uint16)
            return Lists(starts, places, _floats(self.capacity))

        shapes = lists(*weight.shape), lists(*weight.shape[::-1]), jax.ShapeDtypeStruct((), bool)
        rows, columns, usable = call(_jobs().index, shapes, weight.astype(jnp.float32), mask)
        return (rows, columns), usable

    def times(self, x: jax.Array, weight: jax.Array, index: Index, transposed: bool) -> jax.Array:
        output_axis = 0 if transposed else 1
        shape = _floats(len(x), weight.shape[output_axis])
        return call(_jobs().forward, shape, x.astype(jnp.float32), index[output_axis])

    def gradients(
        self, x: jax.Array, dy: jax.Array, weight: jax.Array, index: Index, transposed: bool
    ) -> tuple[jax.Array, jax.Array]:
        kernel = functools.partial(_jobs().backward, transposed=transposed)
        shapes = _floats(*x.shape), _floats(*weight.shape)
        return call(kernel, shapes, x.astype(jnp.float32), dy.astype(jnp.float32), *index)
