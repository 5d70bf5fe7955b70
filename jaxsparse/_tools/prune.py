"""One-shot pruning."""

import dataclasses
from typing import Any

from jaxsparse._core.options import OptionError
from jaxsparse._core.trees import PyTree, arrays
from jaxsparse._masks import scores as _scores
from jaxsparse._masks.algorithm import Algorithm, Chooser
from jaxsparse._masks.rule import NEVER, Rule
from jaxsparse._stages.sparsity import Sparsity
from jaxsparse._stages.stored import check_fit
from jaxsparse._step.api import apply_masks
from jaxsparse._tools.sparsify import rules_of


def prune(
    params: PyTree,
    spec: Any = (),
    *,
    score: str | Chooser | None = None,
    grads: PyTree = None,
    **options: Any,
) -> PyTree:
    """Prunes a trained model in one shot.

    To fine-tune it with the same zeros, use `sparsify(init_method="from_zeros")`.

    Args:
      params: the weights. They are left as they are.
      spec: as for `sparsify`, with constant levels.
      score: `"magnitude"` (the default), `"random"`, `"saliency"` (|w * g|), or a function of
        a `Layer`.
      grads: a gradient, for scores that need one.
      **options: as for `sparsify`.

    Returns:
      The pruned weights.

    Example:
      >>> import jax.numpy as jnp
      >>> prune({"kernel": jnp.array([[1.0, -4.0], [3.0, 2.0]])}, 0.5)["kernel"].tolist()
      [[0.0, -4.0], [3.0, 0.0]]
    """
    gradients = arrays(grads)
    check_fit(gradients, arrays(params))
    rules = [_one_shot(rule, score) for rule in rules_of(spec, options)]
    return apply_masks(params, Sparsity(rules).init(params, gradients))[0]


def _one_shot(rule: Rule, score: str | Chooser | None) -> Rule:
    if rule.sparsity.constant is None:
        raise OptionError("sparsity", "is a schedule, but prune acts once. Give a number.")
    if score is not None and rule.init_method is not None:
        raise OptionError("score", f"{score!r} and init_method both choose the mask. Give one.")
    if rule.is_dense:
        return rule
    scored = _scores.with_score(Algorithm("prune"), "magnitude" if score is None else score)
    if scored.track is not None:
        raise OptionError("score", f"{score!r} adds up over a run, but prune acts once.")
    assert scored.update_mask is not None
    algorithm = Algorithm("prune", first_mask=scored.update_mask, scores=scored.scores)
    return dataclasses.replace(rule, algorithm=algorithm, updates=NEVER, drop_fraction=None)
