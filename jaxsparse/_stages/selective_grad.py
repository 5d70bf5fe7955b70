"""Selective gradients: only chosen entries of a parameter train."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxsparse._core import options as _options
from jaxsparse._core.filters import Filter, FilterSpec, parse_filter, require_floating, select
from jaxsparse._core.layouts import Layout, check_layouts, layout_of
from jaxsparse._core.options import OptionError
from jaxsparse._core.schedules import Scalar
from jaxsparse._core.sharding import sharded_as, with_automatic_axes
from jaxsparse._core.trees import Arrays, PyTree, arrays
from jaxsparse._stages import check as _check
from jaxsparse._stages import stage as _stage
from jaxsparse._stages import states as _states
from jaxsparse._stages.states import SelectiveGradState


def selective_grad(
    param_filter: FilterSpec = None,
    init_method: str | Callable[[jax.Array], jax.Array] = "outlier",
    *,
    threshold: Scalar = 2.25,
    axis: int | None = None,
    stacked_axes: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Trains chosen entries of the matched parameters, and keeps the rest bit-identical.

    Other parameters train as usual. The entries are chosen at `init`, so load the weights first.

    Args:
      param_filter: as for `static`.
      init_method: `"outlier"`, or a function from a weight to a boolean array, True to train.
      threshold: `"outlier"` trains the entries with `|w| >= threshold * std(|w|)`, where the
        sample deviation is taken across the output axis.
      axis: as for `static`.
      stacked_axes: as for `static`.

    Returns:
      An Optax transformation.

    Example:
      >>> tx = selective_grad(init_method=lambda weight: weight > 0)
      >>> params = {"kernel": jnp.array([[-1.0, 1.0]])}
      >>> tx.update(params, tx.init(params), params)[0]["kernel"].tolist()
      [[0.0, 1.0]]
    """
    chosen = parse_filter(param_filter)
    axis = _options.optional_integer("axis", axis)
    stacked_axes = _options.optional_integer("stacked_axes", stacked_axes, 0)
    if not callable(init_method):
        _options.choice("init_method", init_method, ["outlier"])
    if not isinstance(threshold, jax.core.Tracer):
        threshold = _options.number("threshold", threshold, 0)

    def init(params: PyTree) -> SelectiveGradState:
        weights = _stage.weights_of(params)
        (names,) = select([chosen], weights)
        require_floating(names, weights)
        if callable(init_method):
            trainable = {n: _checked(n, weights[n], init_method(weights[n])) for n in names}
        else:
            layouts = {name: layout_of(name, weights, axis, stacked_axes) for name in names}
            check_layouts(layouts, uses_axes=True, ranks=False)
            trainable = {n: _outliers(n, weights[n], layouts[n], threshold) for n in names}
        settled, checksum = _check.at_rest(trainable)
        return SelectiveGradState(settled, checksum, _states.mirror(params, trainable))

    update = _stage.optax_update(functools.partial(_update, chosen), lambda state: state.trainable)
    return optax.GradientTransformationExtraArgs(init, update)


def _checked(name: str, weight: jax.Array, mask: jax.Array) -> jax.Array:
    if np.shape(mask) != weight.shape or jnp.result_type(mask) != np.bool_:
        raise OptionError(
            "init_method",
            f"returned {jnp.result_type(mask)} of shape {np.shape(mask)} for {name!r}. "
            f"Return a boolean array of shape {weight.shape}.",
        )
    return sharded_as(weight, mask)


def _outliers(name: str, weight: jax.Array, layout: Layout, threshold: Scalar) -> jax.Array:
    if layout.view[layout.outputs] < 2:
        raise OptionError(
            "init_method",
            f"'outlier' takes a deviation across the outputs, and {name!r}, of shape "
            f"{weight.shape}, has only one. Leave it out with param_filter, or give a function.",
        )
    return _beyond(weight, threshold, layout)


@functools.partial(jax.jit, static_argnames="layout")
def _beyond(weight: jax.Array, threshold: Scalar, layout: Layout) -> jax.Array:
    def compare(weight: jax.Array, threshold: Scalar) -> jax.Array:
        size = jnp.abs(weight).astype(jnp.promote_types(weight.dtype, "float32"))
        size = size.reshape(layout.view)
        deviation = size.std(layout.outputs, ddof=1, keepdims=True)
        return (size >= threshold * deviation).reshape(weight.shape)

    return with_automatic_axes(compare, weight, threshold, like=weight)


def _update(
    chosen: Filter, grads: Arrays, state: SelectiveGradState, weights: Arrays
) -> tuple[Arrays, SelectiveGradState]:
    trainable = arrays(state.trainable)
    _stage.take_again([chosen], trainable, weights)
    _states.check_fit(trainable, weights)

    def frozen() -> Arrays:
        return {name: jnp.where(mask, 0, weights[name]) for name, mask in trainable.items()}

    ok, state = _check.check(state, dict, frozen, "frozen entries have moved")
    return _check.poisoned({n: jnp.where(trainable[n], g, 0) for n, g in grads.items()}, ok), state
