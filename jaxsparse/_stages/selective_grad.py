"""Selective gradients: only chosen entries of a parameter train."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxsparse._core import options
from jaxsparse._core.filters import Filter, FilterSpec, parse_filter, require_floating, select
from jaxsparse._core.layout_guess import SIDES, STACK
from jaxsparse._core.layout_options import LayoutOptions, LayoutSpec, parse_layout, require_clear
from jaxsparse._core.layouts import Layout, transposed, untransposed
from jaxsparse._core.options import OptionError
from jaxsparse._core.schedules import Scalar
from jaxsparse._core.sharding import with_automatic_axes
from jaxsparse._core.trees import Arrays, PyTree, arrays, listing
from jaxsparse._core.xla import after, zero_unless
from jaxsparse._stages import check, stored
from jaxsparse._stages.interface import Constraint, StageState
from jaxsparse._stages.stage import Advanced, Stage, weights_of


def selective_grad(
    param_filter: FilterSpec = None,
    init_method: str | Callable[[jax.Array], jax.Array] = "outlier",
    *,
    threshold: Scalar = 2.25,
    layout: LayoutSpec = None,
    axis: int | None = None,
    stacked_axes: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Trains chosen entries of the matched parameters, and keeps the rest bit-identical.

    Other parameters train as usual. The entries are chosen at `init`, so load the weights first.

    Args:
      param_filter: as for `sparsify`.
      init_method: `"outlier"`, or a function from a weight to a boolean array, True to train.
      threshold: `"outlier"` trains the entries with `|w| >= threshold * std(|w|)`, where the
        sample deviation is taken across the output axis.
      layout, axis, stacked_axes: as for `sparsify`.

    Returns:
      An Optax transformation.

    Example:
      >>> tx = selective_grad(init_method=lambda weight: weight > 0)
      >>> params = {"kernel": jnp.array([[-1.0, 1.0]])}
      >>> tx.update(params, tx.init(params), params)[0]["kernel"].tolist()
      [[0.0, 1.0]]
    """
    if not callable(init_method):
        options.choice("init_method", init_method, ["outlier"])
    if not isinstance(threshold, jax.core.Tracer):
        threshold = options.number("threshold", threshold, 0)
    chosen, axes = parse_filter(param_filter), parse_layout(layout, axis, stacked_axes)
    return _SelectiveGrad(chosen, axes, init_method, threshold).transformation()


@dataclasses.dataclass
class _Frozen(Constraint):
    trainable: jax.Array

    def allow(self, update: jax.Array) -> jax.Array:
        return jnp.where(self.trainable, update, -0.0)  # adding -0.0 changes no bit

    def restrict_copy(self, copy: jax.Array, weight: jax.Array) -> jax.Array:
        return jnp.where(self.trainable, copy, weight.astype(copy.dtype))


class _Fields(NamedTuple):
    settled: jax.Array | None
    checksum: jax.Array
    trainable: PyTree


class SelectiveGradState(_Fields, StageState):  # type: ignore[misc]
    """The state of `selective_grad`."""

    __slots__ = ()
    kind, order = "selective_grad", 0

    def taken(self) -> Arrays:
        return arrays(self.trainable)

    def constraints(self, weights: Arrays) -> dict[str, Constraint]:
        return {name: _Frozen(own["trainable"]) for name, own in self.describe(weights).items()}

    def describe(self, weights: Arrays) -> dict[str, dict[str, Any]]:
        stored.check_fit(self.taken(), weights)
        return {name: {"trainable": mask} for name, mask in self.taken().items()}

    def fixed(self, weights: Arrays) -> tuple[str, Arrays]:
        stored.check_fit(self.taken(), weights)
        frozen = {name: jnp.where(mask, 0, weights[name]) for name, mask in self.taken().items()}
        return f"frozen entries have moved in some of {listing(frozen)}", frozen


class _SelectiveGrad(Stage):
    def __init__(self, chosen: Filter, layout: LayoutOptions, method: Any, threshold: Any) -> None:
        super().__init__()
        self.chosen, self.layout, self.method, self.threshold = chosen, layout, method, threshold

    def init(self, params: PyTree) -> SelectiveGradState:
        weights = weights_of(params)
        names = select(self.chosen, weights, self.layout)
        require_floating(names, weights)
        if callable(self.method):
            trainable = {n: _checked(n, weights[n], self.method(weights[n])) for n in names}
        else:
            layouts = self.layout.resolve(names, weights)
            self.layout.check(layouts, weights)
            require_clear(layouts, [SIDES, STACK])
            trainable = {n: _outliers(n, weights[n], layouts[n], self.threshold) for n in names}
        settled, checksum = check.at_init(trainable)
        return SelectiveGradState(settled, checksum, stored.shaped_like(params, trainable))

    def advance(self, grads: Arrays, state: Any, weights: Arrays, ok: Any) -> Advanced:
        trainable = state.taken()
        stored.taken_at_init([(self.chosen, self.layout)], trainable, weights)
        stored.check_fit(trainable, weights)
        passed = {name: zero_unless(trainable[name], grad) for name, grad in grads.items()}
        return passed, state, ok


def _checked(name: str, weight: jax.Array, mask: jax.Array) -> jax.Array:
    if np.shape(mask) != weight.shape or jnp.result_type(mask) != np.bool_:
        raise OptionError(
            "init_method",
            f"returned {jnp.result_type(mask)} of shape {np.shape(mask)} for {name!r}. "
            f"Return a boolean array of shape {weight.shape}.",
        )
    return after(weight, mask)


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
        size = transposed(size, layout.order).reshape(layout.view)
        deviation = size.std(layout.outputs, ddof=1, keepdims=True)
        return untransposed(size >= threshold * deviation, weight.shape, layout.order)

    return with_automatic_axes(compare, weight, threshold, like=weight)
