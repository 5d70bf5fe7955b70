"""One-shot pruning."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._calibration import pruning
from jaxsparse._calibration.data import read_batches
from jaxsparse._calibration.layers import Layers
from jaxsparse._calibration.levels import kept_counts
from jaxsparse._calibration.statistics import Statistics
from jaxsparse._calibration.walk import Walk, program_layouts, require_agreement
from jaxsparse._core.options import OptionError, choice
from jaxsparse._core.trees import Arrays, PyTree, arrays, listing
from jaxsparse._masks import scores as _scores
from jaxsparse._masks.algorithm import Algorithm
from jaxsparse._masks.plan import assign, plans_of
from jaxsparse._masks.rule import NEVER, Rule
from jaxsparse._masks.validation import check_plan
from jaxsparse._stages.sparsity import Sparsity
from jaxsparse._stages.stage import weights_of
from jaxsparse._step.api import apply_masks
from jaxsparse._tools.sparsify import rules_of


def prune(
    params: PyTree,
    spec: Any = (),
    *,
    model: Callable[[PyTree, Any], Any] | None = None,
    data: Iterable[Any] | None = None,
    method: str | None = None,
    score: _scores.ScoreSpec = None,
    grads: PyTree = None,
    **options: Any,
) -> PyTree:
    """Prunes a trained model in one shot.

    With `model` and `data` it goes through the layers in order, and adjusts the kept weights so
    that each layer's outputs change least. That is far more accurate than a score alone.
    To fine-tune the result with the same zeros, use `sparsify(init_method="from_zeros")`.

    Args:
      params: the weights. They are left as they are.
      spec: as for `sparsify`, with constant levels.
      model: `model(params, batch)`, any JAX function. It also shows the weights' layouts.
      data: the batches to calibrate on, read once. A few thousand tokens will do.
      method: with data, `"admm"` (the default), `"sparsegpt"` or `"wanda"`.
      score: without data, `"magnitude"` (the default), `"random"`, `"saliency"` (|w * g|), a
        function of a `Layer`, or scores in the weights' shapes, as a tree or by name.
      grads: a gradient, for scores that need one.
      **options: as for `sparsify`.

    Returns:
      The pruned weights, in their dtypes.

    Example:
      >>> params = {"kernel": jnp.array([[1.0], [2.0]])}
      >>> prune(params, 0.5)["kernel"].tolist()
      [[0.0], [2.0]]
      >>> x = jnp.array([[10.0, 0.1]] * 100)  # on this data, the small weight matters more
      >>> pruned = prune(params, 0.5, model=lambda params, x: x @ params["kernel"], data=[x])
      >>> pruned["kernel"].round().tolist()
      [[1.0], [0.0]]
    """
    rules = [_one_shot(rule, score) for rule in rules_of(spec, options)]
    if model is None and data is None:
        if method is not None:
            raise OptionError(
                "method",
                f"got {method!r}, but a method ({', '.join(pruning.METHODS)}) needs model and "
                "data. Give both, or choose a score, such as score='magnitude'.",
            )
        gradients = _gradients(grads, arrays(params))
        return apply_masks(params, Sparsity(rules).init(params, gradients))[0]

    start = next((rule.init_method for rule in rules if rule.init_method is not None), None)
    for key, value in {"score": score, "grads": grads, "init_method": start}.items():
        if value is not None:
            raise OptionError(key, "has no say once model and data choose the mask. Leave it out.")
    method = choice("method", "admm" if method is None else method, pruning.METHODS)
    return _calibrated(params, rules, model, read_batches(model, data), method)


def _calibrated(
    params: PyTree, rules: list[Rule], model: Any, batches: list[PyTree], method: str
) -> PyTree:
    weights, found = weights_of(params), program_layouts(model, params, batches)
    read = [dataclasses.replace(rule, layout=found) for rule in rules]
    plans = plans_of(read, assign(read, weights), weights)
    for index, plan in plans.items():
        require_agreement(rules[index].layout, plan.layouts, weights)
        check_plan(plan, weights)
    plan_of = {name: plan for plan in plans.values() for name in plan.names}
    layouts = {name: plan.layouts[name] for name, plan in plan_of.items()}
    walk = Walk(model, params, batches, layouts)
    counts = kept_counts(plans.values(), walk)
    measure, solver = pruning.METHODS[method]

    def solve(layers: Layers, matrices: jax.Array, statistics: Statistics | None) -> jax.Array:
        selection = pruning.Selection.of(plan_of[layers.name].rule, layers)
        if statistics is None:
            return pruning.magnitude(selection, matrices, counts[layers])
        return solver(selection, matrices, counts[layers], statistics)

    return walk.solve(measure, solve, "Pruning")


def _gradients(grads: PyTree, weights: Arrays) -> Arrays:
    """`grads` by name, checked against the weights."""
    gradients, fix = arrays(grads), "Give what jax.grad returns for these parameters."
    if grads is not None and not gradients:
        raise OptionError("grads", f"got a {type(grads).__name__} with no arrays in it. {fix}")
    for name, gradient in gradients.items():
        if name not in weights:
            what = repr(name) if name else "a bare array"
            raise OptionError("grads", f"has {what}, but params has {listing(weights)}. {fix}")
        if gradient.shape != weights[name].shape:
            shapes = f"{gradient.shape}, but the parameter's is {weights[name].shape}"
            raise OptionError("grads", f"{name!r} has shape {shapes}. {fix}")
        if jnp.issubdtype(gradient.dtype, jnp.floating):
            finite = jnp.isfinite(gradient).all()
            if not isinstance(finite, jax.core.Tracer) and not finite:
                raise OptionError("grads", f"{name!r} holds NaN or infinity. Take another batch.")
    return gradients


def _one_shot(rule: Rule, score: _scores.ScoreSpec) -> Rule:
    if rule.sparsity.constant is None:
        raise OptionError("sparsity", "is a schedule, but prune acts once. Give a number.")
    if score is not None and rule.init_method is not None:
        raise OptionError("score", "and init_method both choose the mask. Give one.")
    if rule.is_dense:
        return rule
    scored = _scores.with_score(Algorithm("prune"), "magnitude" if score is None else score)
    if scored.track is not None:
        raise OptionError("score", f"{score!r} adds up over a run, but prune acts once.")
    assert scored.update_mask is not None
    algorithm = Algorithm("prune", first_mask=scored.update_mask, scores=scored.scores)
    return dataclasses.replace(rule, algorithm=algorithm, updates=NEVER, drop_fraction=None)
