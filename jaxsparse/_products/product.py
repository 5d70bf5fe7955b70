"""The product with a masked weight, and its gradient, on any back end.

Whether a product runs sparse is settled on every step, by what the mask and the weight hold. So
masks may change and thin without a retrace, and a pruned weight that is not zero still counts.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxsparse._core.trees import PyTree

Function = Callable[..., PyTree]


@dataclasses.dataclass(frozen=True)
class Backend(abc.ABC):
    """One way to skip pruned weights. Where `transposed`, the weight is (outputs, inputs)."""

    name: ClassVar[str]
    capacity: int  # the most that a mask may keep; beyond it the dense product runs

    @abc.abstractmethod
    def index(self, weight: jax.Array, mask: jax.Array) -> tuple[PyTree, jax.Array]:
        """Where the kept weights are, and whether they fit and all others are zero."""

    @abc.abstractmethod
    def times(self, x: jax.Array, weight: jax.Array, index: Any, transposed: bool) -> jax.Array:
        """`x @ weight`."""

    @abc.abstractmethod
    def gradients(
        self, x: jax.Array, dy: jax.Array, weight: jax.Array, index: Any, transposed: bool
    ) -> tuple[jax.Array, jax.Array]:
        """The gradient of `x`, and that of the weight with zeros where it is pruned."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """What is fixed about a product when it is traced."""

    backend: Backend
    transposed: bool
    dtype: Any  # of the result
    precision: Any = None
    always_complete: bool = False

    def dense(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        """The product that the model asked for."""
        axes = ((1,), (int(self.transposed),)), ((), ())
        return jax.lax.dot_general(x, weight, axes, self.precision, self.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def multiply(
    settings: Settings, x: jax.Array, weight: jax.Array, mask: jax.Array, complete: jax.Array
) -> jax.Array:
    """`x @ weight`. The weight's gradient is zero outside `mask`, unless `complete`."""
    return _forward(settings, x, weight, mask, complete)[0]


def _forward(
    settings: Settings, x: jax.Array, weight: jax.Array, mask: jax.Array, complete: jax.Array
) -> tuple[jax.Array, PyTree]:
    index, usable = settings.backend.index(jax.lax.stop_gradient(weight), mask)

    def dense(x: jax.Array, weight: jax.Array, _: Any) -> jax.Array:
        return settings.dense(x, weight)

    def sparse(x: jax.Array, weight: jax.Array, index: Any) -> jax.Array:
        return settings.backend.times(x, weight, index, settings.transposed).astype(settings.dtype)

    y = _either(usable, sparse, dense, x, weight, index)
    return y, (x, weight, mask, complete, index, usable)


def _backward(settings: Settings, saved: PyTree, dy: jax.Array) -> tuple[Any, ...]:
    x, weight, mask, complete, index, usable = saved
    backend, transposed = settings.backend, settings.transposed

    def dense(x: Any, dy: Any, weight: Any, _: Any, mask: Any, complete: Any) -> tuple[Any, Any]:
        dx, dweight = jax.vjp(settings.dense, x, weight)[1](dy)
        return dx, dweight if settings.always_complete else jnp.where(mask | complete, dweight, 0)

    def sparse(x: Any, dy: Any, weight: Any, index: Any, *_: Any) -> tuple[Any, Any]:
        dx, dweight = backend.gradients(x, dy, weight, index, transposed)
        return dx.astype(x.dtype), dweight.astype(weight.dtype)

    def sparse_dx(x: Any, dy: Any, weight: Any, index: Any, *_: Any) -> jax.Array:
        return backend.times(dy, weight, index, not transposed).astype(x.dtype)

    operands = x, dy, weight, index, mask, complete
    if settings.always_complete:
        dx = _either(usable, sparse_dx, lambda *operands: dense(*operands)[0], *operands)
        return dx, dense(*operands)[1], None, None
    return *_either(usable & jnp.logical_not(complete), sparse, dense, *operands), None, None


multiply.defvjp(_forward, _backward)


def _either(usable: jax.Array, sparse: Function, dense: Function, *operands: Any) -> PyTree:
    return jax.lax.cond(usable, with_derivatives_of(dense, sparse), dense, *operands)


def with_derivatives_of(dense: Function, sparse: Function) -> Function:
    """`sparse`, which JAX cannot differentiate, with the derivatives of its equal `dense`."""
    function = jax.custom_jvp(sparse)
    function.defjvp(lambda at, tangents: (function(*at), jax.jvp(dense, at, tangents)[1]))
    return function
