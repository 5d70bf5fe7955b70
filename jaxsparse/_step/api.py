"""The three ways into the second half of a step."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxsparse._core.trees import Arrays, PyTree, arrays, listing, named, put
from jaxsparse._numerics.packing import PackedUpdate
from jaxsparse._stages import check
from jaxsparse._stages.interface import is_stage
from jaxsparse._stages.stage import map_stages, stages_in, weights_of
from jaxsparse._step.chain_order import check_not_reset
from jaxsparse._step.finish import finish


def apply_updates(params: PyTree, updates: PyTree, opt_state: PyTree) -> tuple[PyTree, PyTree]:
    """`optax.apply_updates` for a chain that has jaxsparse in it.

    Afterwards pruned weights and their moments are exact zeros, frozen entries have not moved,
    and compressed weights lie on their grid.

    Args:
      params: the weights.
      updates: from `tx.update`.
      opt_state: the new state, from the same `tx.update`.

    Returns:
      The new `params` and `opt_state`. Keep both.

    Example:
      >>> import jax.numpy as jnp, jaxsparse
      >>> tx = optax.chain(jaxsparse.sparsify(0.5), optax.adam(0.1))
      >>> params = grads = {"kernel": jnp.ones((4, 4))}
      >>> updates, opt_state = tx.update(grads, tx.init(params), params)
      >>> params, opt_state = apply_updates(params, updates, opt_state)
      >>> int((params["kernel"] == 0).sum())
      8
    """
    return _second_half(params, updates, opt_state)


def apply_masks(params: PyTree, opt_state: PyTree) -> tuple[PyTree, PyTree]:
    """Prunes and rounds the weights now, ahead of the first forward pass.

    It counts no step, and a second call changes nothing.

    Args:
      params: the weights.
      opt_state: from `tx.init`, or any later state.

    Returns:
      The new `params` and `opt_state`. Keep both.

    Example:
      >>> import jax.numpy as jnp, jaxsparse
      >>> params = {"kernel": jnp.ones((4, 4))}
      >>> params, opt_state = apply_masks(params, jaxsparse.sparsify(0.75).init(params))
      >>> int(params["kernel"].sum())
      4
    """
    return _second_half(params, jax.tree.map(lambda _: None, params), opt_state)


def enforce(tx: Any) -> optax.GradientTransformationExtraArgs:
    """Makes a chain safe for code that calls `optax.apply_updates` itself.

    That covers `TrainState`, `nnx.Optimizer` and most trainers. The result of
    `jaxsparse.apply_updates` is folded into the updates, and the state is `tx`'s own. If
    anything undoes the masks afterwards, the run stops within a few steps.

    Args:
      tx: the whole chain, with its optimizer and any wrappers: `enforce` goes outermost.

    Returns:
      An Optax transformation.

    Example:
      >>> import jax.numpy as jnp, jaxsparse
      >>> tx = enforce(optax.chain(jaxsparse.sparsify(0.5), optax.adam(0.1)))
      >>> params = grads = {"kernel": jnp.ones((4, 4))}
      >>> updates, opt_state = tx.update(grads, tx.init(params), params)
      >>> int((optax.apply_updates(params, updates)["kernel"] == 0).sum())
      8
    """

    def init(params: PyTree) -> PyTree:
        opt_state = tx.init(params)
        if jax.tree.leaves(params):
            fix = "It goes outermost: jaxsparse.enforce(optax.chain(sparsify(...), optimizer))."
            if not any(map(is_stage, jax.tree.leaves(opt_state, is_stage))):
                raise ValueError(f"tx holds no jaxsparse state for enforce to act on. {fix}")
            stages_in(opt_state)
            if not _has_optimizer(opt_state):
                raise ValueError(
                    f"tx has no optimizer in it, so enforce would act on gradients. {fix}"
                )
        return opt_state

    def update(updates: PyTree, opt_state: PyTree, params: PyTree = None, **extra: Any) -> Any:
        stages, seen = stages_in(opt_state), params
        if isinstance(params, optax.LookaheadParams):
            _, trial = jax.eval_shape(lambda: inner.update(updates, opt_state, params, **extra))
            for stage in stages_in(trial):
                check_not_reset(stage)
            weights = arrays(params.fast)
        else:
            weights = weights_of(params)
            seen = put(params, _with_hidden_weights(stages, weights))
        ok = check.before_enforce(stages, weights)
        opt_state = map_stages(lambda stage: check.handed_on(stage, weights, ok), opt_state)
        updates, opt_state = inner.update(updates, opt_state, seen, **extra)
        return _second_half(params, updates, opt_state, ok)

    inner = tx if isinstance(tx, optax.MultiSteps) else optax.with_extra_args_support(tx)
    return optax.GradientTransformationExtraArgs(init, update)


def _has_optimizer(opt_state: PyTree) -> bool:
    """Whether anything but jaxsparse has a state here, even an empty one."""
    nodes = jax.tree.leaves(opt_state, lambda x: is_stage(x) or isinstance(x, optax.EmptyState))
    return any(not is_stage(node) or hasattr(node, "inner_state") for node in nodes)


def _with_hidden_weights(stages: list[Any], weights: Arrays) -> Arrays:
    hidden = {name: values for stage in stages for name, values in stage.hidden().items()}
    return {n: jnp.add(weights[n], values).astype(weights[n].dtype) for n, values in hidden.items()}


def _is_update(node: Any) -> bool:
    return node is None or isinstance(node, PackedUpdate)


def _second_half(
    params: PyTree, updates: PyTree, opt_state: PyTree, ok: jax.Array | None = None
) -> tuple[PyTree, PyTree]:
    stages = stages_in(opt_state)
    if isinstance(params, optax.LookaheadParams):
        if any(jax.tree.leaves(stage.residual) for stage in stages):
            raise ValueError(
                "lookahead has two sets of weights, but ste and compress carry a residual for "
                "one. Use them without lookahead."
            )
        slow, _ = _second_half(params.slow, updates.slow, opt_state, ok)
        fast, opt_state = _second_half(params.fast, updates.fast, opt_state, ok)
        return optax.LookaheadParams(fast, slow), opt_state

    leaves, steps = named(params), named(updates, _is_update)
    if odd := leaves.keys() ^ {n for n, step in steps.items() if step is not None or n in leaves}:
        raise ValueError(
            f"params and updates do not both have {listing(sorted(odd))}. The order of the "
            "arguments is (params, updates, opt_state)."
        )
    steps = {name: step for name, step in steps.items() if step is not None}
    done, opt_state = finish(arrays(params), steps, opt_state, ok)
    if ok is not None:
        return put(updates, done, _is_update), opt_state
    free = {n: optax.apply_updates(leaves[n], step) for n, step in steps.items() if n not in done}
    return put(params, free | done), opt_state
