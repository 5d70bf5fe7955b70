"""Reading masks and sparsity figures from `opt_state`."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._core.trees import Arrays, PyTree
from jaxsparse._numerics import mask_bits
from jaxsparse._stages.stage import stages_in


def _sparsity_states(opt_state: PyTree) -> list[Any]:
    return [state for state in stages_in(opt_state) if state.sparsity is not None]


def masks(opt_state: PyTree) -> Arrays:
    """The current sparsity masks.

    Args:
      opt_state: the state of a chain that has jaxsparse in it.

    Returns:
      A flat `{name: boolean array}`, True for kept, without the dense parameters.

    Example:
      >>> import jaxsparse
      >>> state = jaxsparse.static(0.5, init_method="topk").init({"w": jnp.array([[1.0, 2.0]])})
      >>> masks(state)["w"].tolist()
      [[False, True]]
    """
    states = _sparsity_states(opt_state)
    return {n: mask_bits.kept(bits) for state in states for n, bits in state.bits().items()}


def metrics(opt_state: PyTree) -> Arrays:
    """Sparsity figures as a flat dict of scalars, for TensorBoard or W&B. Safe under `jit`.

    Args:
      opt_state: the state of a chain that has jaxsparse in it.

    Returns:
      `sparsity/target/<index>_<algorithm>` for each rule, as of its last mask update;
      `sparsity/actual/<name>` for each masked parameter; `sparsity/total` over the masked
      parameters; and `sparsity/changed`, the share of their entries that the last mask update
      dropped or grew.

    Example:
      >>> import jaxsparse
      >>> state = jaxsparse.sparsify(0.75).init({"kernel": jnp.ones((4, 4))})
      >>> float(metrics(state)["sparsity/actual/kernel"])
      0.75
    """
    return _metrics(_sparsity_states(opt_state))


@jax.jit
def _metrics(states: list[Any]) -> Arrays:
    result, pruned, changed, size, index = {}, jnp.float32(0), jnp.float32(0), 0, 0
    for state in states:
        sparsity = state.sparsity
        for i, rule in enumerate(sparsity.rules()):
            result[f"sparsity/target/{index}_{rule['algorithm']}"] = sparsity.targets[i]
            index += 1
        # `compact` has no slot for a dropped weight, but it drops as many as it grows.
        factor = 1 if sparsity is state else 2
        for name, bits in state.bits().items():
            zeros = mask_bits.tally(~mask_bits.kept(bits))
            result[f"sparsity/actual/{name}"] = zeros / float(max(bits.size, 1))
            pruned, size = pruned + zeros, size + bits.size
            changed += factor * mask_bits.tally(mask_bits.changed(bits))
    whole = float(max(size, 1))
    return result | {"sparsity/total": pruned / whole, "sparsity/changed": changed / whole}
