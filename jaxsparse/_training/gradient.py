"""`value_and_grad`: `jax.value_and_grad`, with products that skip the pruned weights."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxsparse._core import options
from jaxsparse._core.trees import PyTree, arrays, put
from jaxsparse._products.choice import BACKENDS
from jaxsparse._stages.masked_weights import MaskedWeight, masked_weights
from jaxsparse._stages.sparsity import Sparsifier
from jaxsparse._tracing.interpreter import interpret
from jaxsparse._training.handler import SparseProducts


def value_and_grad(
    function: Callable[..., Any],
    sparsifier: Sparsifier,
    has_aux: bool = False,
    *,
    backend: str = "auto",
) -> Callable[..., tuple[Any, PyTree]]:
    """`jax.value_and_grad`, except that products with masked weights skip the pruned ones.

    Each product takes the faster of the sparse and the dense way, for its platform, pattern and
    density at that step. `products` tells which, and why.

    Args:
      function: `function(params, *args, **kwargs)`, which gives the loss.
      sparsifier: the result of `sparsify`, of an algorithm or of `group`, as the optimizer has it.
      has_aux: as for `jax.value_and_grad`.
      backend: "auto", or one of "cpu", "blocks" and "tpu" to use it even where it is slower.

    Returns:
      A function of `(params, opt_state, *args, **kwargs)` that gives the value and the gradient.
      Put it under `jit`. The gradient is exact at kept weights. At pruned ones it is zero, except
      on the steps where the algorithm reads it.

    Example:
      >>> import jaxsparse
      >>> sparsity = jaxsparse.static(0.5, init_method="topk")
      >>> params = {"kernel": jnp.array([[0.0, 2.0], [3.0, 0.0]])}
      >>> opt_state = optax.chain(sparsity, optax.sgd(0.1)).init(params)
      >>> gradient = value_and_grad(lambda p, x: jnp.sum(x @ p["kernel"]), sparsity)
      >>> loss, grads = gradient(params, opt_state, jnp.ones((1, 2)))
      >>> float(loss), grads["kernel"].tolist()
      (5.0, [[0.0, 1.0], [1.0, 0.0]])
    """
    backend = options.choice("backend", backend, BACKENDS)

    def gradient(params: PyTree, opt_state: optax.OptState, *args: Any, **kwargs: Any) -> Any:
        masked = masked_weights(sparsifier, params, opt_state)
        handler = SparseProducts(masked, backend)
        sparse = interpret(function, handler, masked)
        leaves, structure = jax.tree.flatten(params)
        trained = leaves
        if any(map(callable, leaves)):  # an Equinox model, which gets None for all but its weights
            trained = [leaf if _is_inexact_array(leaf) else None for leaf in leaves]

        def of_trained(trained: list[Any]) -> Any:
            whole = [leaf if own is None else own for own, leaf in zip(trained, leaves)]
            return sparse(jax.tree.unflatten(structure, whole), *args, **kwargs)

        value, grads = jax.value_and_grad(of_trained, has_aux=has_aux)(trained)
        grads = jax.tree.unflatten(structure, grads)
        named = arrays(grads)
        trimmed = {name: _trimmed(named[name], masked[name]) for name in sorted(handler.unmasked)}
        return value, put(grads, trimmed)

    return gradient


def _is_inexact_array(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and bool(jnp.issubdtype(leaf.dtype, jnp.inexact))


def _trimmed(grad: jax.Array, weight: MaskedWeight) -> jax.Array:
    """`grad`, with zeros at the pruned weights unless the algorithm reads them on this step."""

    def trim(grad: jax.Array) -> jax.Array:
        return jnp.where(weight.mask, grad, 0)

    if isinstance(weight.needs_whole_gradient, bool):
        return grad if weight.needs_whole_gradient else trim(grad)
    # A branch works in place. With a plain `where`, XLA holds both gradients for the mask update.
    return jax.lax.cond(weight.needs_whole_gradient, lambda same: same, trim, grad)
