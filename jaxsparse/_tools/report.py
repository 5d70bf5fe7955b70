"""`report`: what jaxsparse does to each parameter, and what the weights really hold."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._core.default_filter import weight_matrices
from jaxsparse._core.layout_options import parse_layout
from jaxsparse._core.layouts import Layout, transposed
from jaxsparse._core.sharding import with_automatic_axes
from jaxsparse._core.trees import PyTree, arrays
from jaxsparse._numerics.counts import count_type, counting_to
from jaxsparse._stages.stage import facts_of
from jaxsparse._tools.inference import densified
from jaxsparse._tools.table import Report, Row


def report(params: PyTree, opt_state: PyTree = None, *, axis: int | None = None) -> Report:
    """A table of the parameters. Print it, or leave it as a notebook cell's last line.

    Args:
      params: the weights.
      opt_state: adds each parameter's rule, target, trainable share and format. A state straight
        from `init` shows what a filter takes.
      axis: the input axis of the weights that no rule takes, for counting dead outputs.

    Returns:
      The table. Its `rows` hold the figures of every parameter.

    Example:
      >>> import jaxsparse
      >>> params = jaxsparse.prune({"kernel": jnp.array([[1.0, 4.0], [2.0, 3.0]])}, 0.5)
      >>> row = report(params).rows[0]
      >>> row.actual, row.dead_outputs
      (0.5, 1)
    """
    weights = arrays(densified(params))
    facts: dict[str, dict[str, Any]] = {name: {} for name in weights}
    facts |= {} if opt_state is None else facts_of(opt_state, weights)
    guessed = parse_layout(axis=axis).resolve(weight_matrices(weights), weights)

    counts = {}
    for name, weight in weights.items():
        own = facts[name]
        layout = own.get("layout", guessed.get(name)) if weight.ndim >= 2 else None
        if jnp.issubdtype(weight.dtype, jnp.number) or weight.dtype == bool:  # not a PRNG key
            with counting_to(weight.size):
                counts[name] = _count(weight, own.get("mask"), own.get("trainable"), layout)
    counts = jax.device_get(counts)
    return Report([_row(n, weights[n].shape, facts[n], counts[n]) for n in weights if n in counts])


@functools.partial(jax.jit, static_argnames="layout")
def _count(weight: jax.Array, mask: Any, trainable: Any, layout: Layout | None) -> dict[str, Any]:
    def flags(weight: jax.Array, mask: Any, trainable: Any) -> dict[str, jax.Array]:
        alive = weight != 0
        found = {"zeros": ~alive}
        if trainable is not None:
            found["trainable"] = trainable
        if mask is not None:
            found |= {
                "pruned": ~mask,
                "violations": alive & ~mask,
            }
            alive &= mask
        if layout is not None:
            inputs = [i for i in range(layout.stacked, len(layout.view)) if i != layout.outputs]
            found["dead"] = ~transposed(alive, layout.order).reshape(layout.view).any(tuple(inputs))
        return {key: flag.sum(dtype=count_type(weight.size)) for key, flag in found.items()}

    return with_automatic_axes(flags, weight, mask, trainable, like=0)


def _row(name: str, shape: tuple[int, ...], facts: dict[str, Any], counts: dict[str, Any]) -> Row:
    size, rule, target = max(math.prod(shape), 1), "dense", None
    if "mask" in facts:
        words = [facts.get(key) for key in ("algorithm", "pattern", "distribution")]
        rule = f"{facts['rule']}: {' '.join(filter(None, words))}"
        # Where layers differ in level, a parameter's own target is whatever its mask was given.
        uneven = "distribution" in facts or "ignores_level" in facts
        target = int(counts["pruned"]) / size if uneven else facts["target"]
    return Row(
        name=name,
        shape=shape,
        rule=rule,
        target=target,
        actual=int(counts["zeros"]) / size,
        trainable=int(counts.get("trainable", size)) / size,
        format=facts.get("format"),
        dead_outputs=int(counts["dead"]) if "dead" in counts else None,
        violations=int(counts.get("violations", 0)),
    )
