"""What a forward and backward pass may assume of each masked weight on the coming step."""

from typing import Any, NamedTuple

import jax
import optax

from jaxsparse._core.options import OptionError
from jaxsparse._core.trees import PyTree, arrays
from jaxsparse._masks.plan import Plan
from jaxsparse._masks.traits import traits_of
from jaxsparse._stages.sparsity import Sparsifier
from jaxsparse._stages.stage import stages_in


class MaskedWeight(NamedTuple):
    """One masked parameter. Its layout and grid are in `plan`, under its name."""

    plan: Plan
    mask: jax.Array
    needs_whole_gradient: Any  # a Python bool, unless it depends on the step


def masked_weights(
    sparsifier: Sparsifier, params: PyTree, opt_state: PyTree
) -> dict[str, MaskedWeight]:
    """The parameters that `sparsifier` masks, as its state in `opt_state` has them."""
    if not isinstance(sparsifier, Sparsifier):
        raise OptionError(
            "sparsifier", f"got {type(sparsifier).__name__}. Give the chain's sparsify(...)."
        )
    weights, errors = arrays(params), []
    for state in stages_in(opt_state):
        try:
            plans = state.sparsity and sparsifier.stage.plans(state.sparsity, weights)
        except ValueError as error:  # it may be the state of another sparsifier in the chain
            errors.append(error)
            continue
        if plans is None:
            continue
        masks = state.masks()
        found: dict[str, MaskedWeight] = {}
        for plan in plans.values():
            traits, rule = traits_of(plan, weights), plan.rule
            whole: Any = rule.algorithm.straight_through or traits.tracks_gradients
            if traits.ranks_gradients and not whole:
                whole = rule.updates.due(optax.safe_increment(state.sparsity.step))
            found |= {n: MaskedWeight(plan, masks[n], whole) for n in plan.names}
        return found
    raise errors[0] if errors else ValueError("opt_state holds no masks. Chain sparsify in tx.")
