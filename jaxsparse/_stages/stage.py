"""A stage as an Optax transformation, and how its states are found in `opt_state`."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxsparse._core.sharding import with_automatic_axes
from jaxsparse._core.trees import Arrays, PyTree, arrays, listing, put
from jaxsparse._core.xla import after
from jaxsparse._stages import check
from jaxsparse._stages.interface import is_stage
from jaxsparse._stages.stored import mismatch

Advanced = tuple[Arrays, Any, jax.Array | None]


class Stage:
    """The first half of a step. A subclass gives `init` and `advance`."""

    def __init__(self) -> None:
        # Jitted, because its branches would otherwise compile anew on every eager call.
        self._step = jax.jit(self._step_on_any_mesh)

    def init(self, params: PyTree) -> Any:
        """The first state."""
        raise NotImplementedError

    def advance(self, grads: Arrays, state: Any, weights: Arrays, ok: Any) -> Advanced:
        """The gradients to pass on, the next state, and whether all is `ok`, as it was so far."""
        raise NotImplementedError

    def update(self, updates: PyTree, state: Any, params: PyTree = None, **_: Any) -> Any:
        """Optax's `update`."""
        weights, grads, names = weights_of(params), arrays(updates), state.taken()
        if missing := [name for name in names if name not in grads]:
            raise mismatch(f"it has an entry for {listing(missing)}, but there is no gradient")
        grads, state = self._step({name: grads[name] for name in names}, state, weights)
        return put(updates, grads), state

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        """The pair of `init` and `update`."""
        return optax.GradientTransformationExtraArgs(self.init, self.update)

    def _step_on_any_mesh(self, grads: Arrays, state: Any, weights: Arrays) -> Any:
        def step(grads: Arrays, state: Any, weights: Arrays) -> tuple[Arrays, Any]:
            ok, state = check.first_half(state, weights)
            grads, state, ok = self.advance(grads, state, weights, ok)
            return check.poisoned(grads, ok), state

        return with_automatic_axes(step, grads, state, weights, like=(grads, state))


def weights_of(params: PyTree) -> Arrays:
    """The arrays of the `params` that `init` or `update` was given."""
    if params is None:
        raise ValueError(
            "params is None, but jaxsparse needs the weights: call "
            "tx.update(grads, opt_state, params)."
        )
    if isinstance(params, optax.LookaheadParams):
        raise ValueError(
            "params are LookaheadParams. Put jaxsparse inside the wrapper: "
            "optax.lookahead(optax.chain(sparsify(...), optimizer), ...)."
        )
    if any(map(is_stage, jax.tree.leaves(params, is_stage))):
        raise ValueError(
            "params holds an optimizer state. Give the weights alone, such as a TrainState's "
            "params. apply_masks and apply_updates return both: params, opt_state = ..."
        )
    return arrays(params)


def zeros_beside(weight: jax.Array) -> jax.Array:
    """Zeros of the weight's shape and sharding, in float32 at least."""
    return after(weight, jnp.zeros(weight.shape, jnp.promote_types(weight.dtype, "float32")))


def stages_in(opt_state: PyTree) -> list[Any]:
    """Every stage's state. There must be one, and no two of one kind may share a parameter."""
    states = [node for node in jax.tree.leaves(opt_state, is_stage) if is_stage(node)]
    if not states:
        raise ValueError(
            "opt_state holds no jaxsparse state. Check the order of the arguments. It is the state "
            "of a chain with sparsify, selective_grad or compress in it; sparsify(None) gives a "
            "dense baseline. To restore a checkpoint, give tx.init(params) as its target."
        )
    taken: dict[str, set[str]] = {}
    for state in states:
        names = state.taken().keys()
        if twice := taken.setdefault(state.kind, set()) & names:
            raise ValueError(
                f"param_filter: two {state.kind} transformations both take "
                f"{listing(sorted(twice))}. Give them filters that do not overlap."
            )
        taken[state.kind] |= names
    return states


def map_stages(function: Any, opt_state: PyTree) -> PyTree:
    """`opt_state`, with `function` applied to each stage's state."""
    return jax.tree.map(lambda x: function(x) if is_stage(x) else x, opt_state, is_leaf=is_stage)


def facts_of(opt_state: PyTree, weights: Arrays) -> dict[str, dict[str, Any]]:
    """What all stages' `describe` say of each parameter. `rule` counts through all of them."""
    facts: dict[str, dict[str, Any]] = {}
    first_rule = 0
    for state in sorted(stages_in(opt_state), key=lambda state: -state.order):
        for name, own in state.describe(weights).items():
            number = {"rule": first_rule + own["rule"]} if "rule" in own else {}
            facts[name] = facts.get(name, {}) | own | number
        first_rule += 0 if state.sparsity is None else len(state.sparsity.rules())
    return facts
