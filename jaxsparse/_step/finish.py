"""The second half of a step: new weights, new residuals, and the optimizer's state to match."""

from typing import Any

import jax

from jaxsparse._core.sharding import with_automatic_axes
from jaxsparse._core.trees import Arrays, PyTree
from jaxsparse._stages import check
from jaxsparse._stages.optimizer_arrays import OptimizerArrays
from jaxsparse._stages.stage import map_stages, stages_in
from jaxsparse._step.chain_order import check_chain
from jaxsparse._step.new_weights import Constraints, constrained, next_residuals
from jaxsparse._step.optimizer_state import reset_moments, restrict_copies


@jax.jit
def finish(
    weights: Arrays, updates: dict[str, Any], opt_state: PyTree, ok: jax.Array | None = None
) -> tuple[Arrays, PyTree]:
    """The new value of each constrained weight, and the new state.

    `enforce` gives the result `ok` of its check, and gets updates in place of the new values.
    """
    taken = {name: weights.get(name, 0) for state in stages_in(opt_state) for name in state.taken()}
    like = taken, map_stages(lambda state: state.replace(settled=0), opt_state)
    return with_automatic_axes(_finish, weights, updates, opt_state, ok, like=like)


def _finish(
    weights: Arrays, updates: dict[str, Any], opt_state: PyTree, ok: jax.Array | None
) -> tuple[Arrays, PyTree]:
    state, as_updates = OptimizerArrays(opt_state, weights), ok is not None
    check_chain(state, weights, hidden_weights_are_seen=as_updates or not updates)
    stages = dict(sorted(state.stages(), key=lambda found: found[1].order))
    constraints: Constraints = {}
    for place, stage in stages.items():
        for name, constraint in stage.constraints(weights).items():
            constraints.setdefault(name, {})[place] = constraint

    results: Arrays = {}
    totals, new_weights = {}, dict(weights)
    alone = {name: step for name, step in updates.items() if len(constraints.get(name, ())) == 1}
    for stage in stages.values():
        if not as_updates:
            results |= stage.apply_alone(weights, alone)
        updates = updates | stage.unpacked(updates)
    for name in sorted(constraints.keys() - results.keys()):
        weight, own = weights[name], list(constraints[name].values())
        new_weights[name], update, totals[name] = constrained(
            weight, updates.get(name), own, as_updates
        )
        results[name] = new_weights[name]
        if as_updates:
            results |= check.poisoned({name: update}, ok)
            # The very sum that the caller will compute, so that the compiler merges the two.
            new_weights[name] = (weight + results[name]).astype(weight.dtype)

    residuals = next_residuals(constraints, totals, new_weights)
    values = reset_moments(state, constraints, new_weights)
    values |= restrict_copies(state, constraints, new_weights)
    for place, stage in stages.items():
        stage = stage.with_residuals(residuals.get(place, {}))
        if as_updates:
            values[place] = check.after_enforce(stage, new_weights)
        else:
            values[place] = check.second_half(stage)
    return results, state.rebuilt(values)
