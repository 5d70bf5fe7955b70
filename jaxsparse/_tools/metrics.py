"""Reading masks and sparsity figures from `opt_state`."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._core.layout_options import LayoutOptions
from jaxsparse._core.layouts import Layout
from jaxsparse._core.options import OptionError
from jaxsparse._core.trees import Arrays, PyTree, arrays
from jaxsparse._numerics import mask_bits
from jaxsparse._stages.stage import stages_in
from jaxsparse._stages.stored import check_fit
from jaxsparse._tools.batched import runs_of, weights_have_runs
from jaxsparse._tools.values import dead_outputs, is_nonzero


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
    found: Arrays = {}
    for state in _sparsity_states(opt_state):
        found |= _for_each_run(type(state).masks, [state])(state)
    return found


def metrics(opt_state: PyTree, params: PyTree = None) -> Arrays:
    """Sparsity figures as a flat dict of scalars, for TensorBoard or W&B. Safe under `jit`.

    Args:
      opt_state: the state of a chain that has jaxsparse in it. If `vmap` or `pmap` made it, each
        figure has an entry for each run.
      params: the weights. With them, the real zeros are counted in place of those of the masks.

    Returns:
      `sparsity/target/<index>_<algorithm>` for each rule, as of its last mask update;
      `sparsity/actual/<name>` for each masked parameter; `sparsity/total` over the masked
      parameters; and `sparsity/changed`, the share of their entries that the last mask update
      dropped or grew. With `params` there are also `sparsity/model`, over all floating-point
      parameters; `sparsity/dead_outputs/<name>`, the number of a masked matrix's outputs that
      have no weight left; and their sum, `sparsity/dead_outputs`.

    Example:
      >>> import jaxsparse
      >>> params = {"kernel": jnp.ones((4, 4)), "bias": jnp.ones(4)}
      >>> params, state = jaxsparse.apply_masks(params, jaxsparse.sparsify(0.625).init(params))
      >>> float(metrics(state)["sparsity/total"]), float(metrics(state, params)["sparsity/model"])
      (0.625, 0.5)
    """
    weights = None
    if params is not None:
        weights = {n: w for n, w in arrays(params).items() if jnp.issubdtype(w.dtype, jnp.floating)}
    return _metrics(stages_in(opt_state), weights)


def _for_each_run(function: Callable[..., Any], states: list[Any], axes: Any = 0) -> Any:
    for _ in runs_of(states):
        function = jax.vmap(function, axes)
    return function


@jax.jit
def _metrics(states: list[Any], weights: Arrays | None) -> Arrays:
    axes = 0, (0 if weights and weights_have_runs(weights, states) else None)
    return _for_each_run(_of_one_run, states, axes)(states, weights)


def _of_one_run(states: list[Any], weights: Arrays | None) -> Arrays:
    result: Arrays = {}
    dead: Arrays = {}
    pruned, changed, size, index = jnp.float32(0), jnp.float32(0), 0, 0
    zeros = {name: mask_bits.tally(~is_nonzero(weight)) for name, weight in (weights or {}).items()}
    for state in _sparsity_states(states):
        sparsity, all_bits = state.sparsity, state.bits()
        for i, rule in enumerate(sparsity.rules()):
            result[f"sparsity/target/{index}_{rule['algorithm']}"] = sparsity.targets[i]
            index += 1
        if weights is not None:
            check_fit(all_bits, weights)
            dead |= _dead_outputs(sparsity, sorted(all_bits), weights)
        # `compact` has no slot for a dropped weight, but it drops as many as it grows.
        factor = 1 if sparsity is state else 2
        for name, bits in all_bits.items():
            own = mask_bits.tally(~mask_bits.kept(bits)) if weights is None else zeros[name]
            result[f"sparsity/actual/{name}"] = own / float(max(bits.size, 1))
            pruned, size = pruned + own, size + bits.size
            changed += factor * mask_bits.tally(mask_bits.changed(bits))
    whole = float(max(size, 1))
    result |= {"sparsity/total": pruned / whole, "sparsity/changed": changed / whole}
    if weights is not None:
        model_size = float(max(sum(weight.size for weight in weights.values()), 1))
        result["sparsity/model"] = sum(zeros.values(), jnp.float32(0)) / model_size
        result["sparsity/dead_outputs"] = jnp.nansum(jnp.array([0.0, *dead.values()]))
    return result | {f"sparsity/dead_outputs/{name}": count for name, count in dead.items()}


def _dead_outputs(sparsity: Any, names: list[str], weights: Arrays) -> Arrays:
    """Which rule has a weight is traced. So it is counted under each rule's layout, to choose."""
    matrices = [name for name in names if weights[name].ndim > 1]
    options = [LayoutOptions.restored(rule) for rule in sparsity.rules()]
    distinct = {repr(each): each for each in options}
    by_options = {key: _layouts(each, matrices, weights) for key, each in distinct.items()}
    by_rule = [by_options[repr(each)] for each in options]

    dead = {}
    for place, name in enumerate(names):
        layouts = [each.get(name) for each in by_rule]
        clear = {layout for layout in layouts if layout is not None and not layout.doubts}
        counts: dict[Any, Any] = {x: dead_outputs(is_nonzero(weights[name]), x) for x in clear}
        if counts:
            choices = jnp.array([counts.get(layout, jnp.nan) for layout in layouts], jnp.float32)
            dead[name] = choices[sparsity.owners[place] if len(set(layouts)) > 1 else 0]
    return dead


def _layouts(options: LayoutOptions, names: list[str], weights: Arrays) -> dict[str, Layout]:
    """The layouts, less those of the ranks that `options` do not fit: another rule has these."""
    layouts: dict[str, Layout] = {}
    for rank in {weights[name].ndim for name in names}:
        with contextlib.suppress(OptionError):
            layouts |= options.resolve([n for n in names if weights[n].ndim == rank], weights)
    return layouts
