"""`products`: which product each masked weight takes under `value_and_grad`, and why."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxsparse._core import options
from jaxsparse._core.trees import PyTree, arrays, printable, put
from jaxsparse._products.choice import BACKENDS, Choice
from jaxsparse._stages.masked_weights import masked_weights
from jaxsparse._stages.sparsity import Sparsifier
from jaxsparse._tracing.interpreter import interpret
from jaxsparse._training.handler import SparseProducts, Use, as_stored


class Row(NamedTuple):
    """One way in which a weight is multiplied."""

    name: str
    product: str  # "dense", or the name of a back end
    sparsity: float  # of the mask
    reason: str


class Products(list[Row]):
    """The result of `products`. It prints as a table."""

    def __repr__(self) -> str:
        table = [("parameter", "product", "sparsity", "reason")]
        for name, product, sparsity, reason in self:
            table.append((printable(name), product, f"{sparsity:.1%}", reason))
        width = max(len(row[0]) for row in table)
        return "\n".join(f"{a:{width}}  {b:7}  {c:>8}  {d}" for a, b, c, d in table)


def products(
    function: Callable[..., Any],
    sparsifier: Sparsifier,
    params: PyTree,
    opt_state: optax.OptState,
    *args: Any,
    backend: str = "auto",
) -> Products:
    """Tells which product `value_and_grad` takes for each masked weight at this step, and why.

    Args:
      function: as for `value_and_grad`. It is traced, and not run.
      sparsifier: as for `value_and_grad`.
      params: the weights. Call this outside `jit`.
      opt_state: the optimizer's state.
      *args: the function's other arguments.
      backend: as for `value_and_grad`.

    Returns:
      A list that prints as a table. A row has `name`, `sparsity`, `reason` and `product`, which is
      "dense", "cpu", "blocks" or "tpu". A weight that is used in several ways has several rows.

    Example:
      >>> import jaxsparse
      >>> sparsity, params = jaxsparse.sparsify(0.9), {"kernel": jnp.ones((10, 10))}
      >>> params, opt_state = jaxsparse.apply_masks(params, sparsity.init(params))
      >>> loss = lambda p, x: jnp.sum(x @ p["kernel"])
      >>> [row.product for row in products(loss, sparsity, params, opt_state, jnp.ones((4, 10)))]
      ['dense']
    """
    backend = options.choice("backend", backend, BACKENDS)
    masked, weights = masked_weights(sparsifier, params, opt_state), arrays(params)
    handler = SparseProducts(masked, backend)
    interpreted = interpret(function, handler, masked)
    jax.make_jaxpr(lambda own: interpreted(put(params, own), *args))(weights)
    rows = []
    for name, entry in masked.items():
        uses = [use for use in dict.fromkeys(handler.uses) if use.name == name]
        for use in uses or [Use(name, Choice(None, "no matrix product takes it"))]:
            product, reason = _at_this_step(use, weights[name], entry.mask)
            rows.append(Row(name, product, 1 - float(entry.mask.mean()), reason))
    return Products(dict.fromkeys(rows))


def _at_this_step(use: Use, weight: jax.Array, mask: jax.Array) -> tuple[str, str]:
    (backend, reason), layout = use.choice, use.layout
    if backend is None or layout is None:
        return "dense", reason
    weight, mask = jax.device_get((weight, mask))
    if weight[~mask].any():
        return "dense", "its pruned weights are not zero yet; apply_masks or one step does that"
    layers = zip(*(as_stored(layout, jnp.asarray(layout.to_matrices(a))) for a in (weight, mask)))
    usable = [bool(backend.index(*layer)[1]) for layer in layers]
    if all(usable):
        return backend.name, reason
    if any(usable):
        return backend.name, f"in {sum(usable)} of {len(usable)} layers; {reason}"
    return "dense", f"the mask keeps too much, or parts of blocks; {reason}"
