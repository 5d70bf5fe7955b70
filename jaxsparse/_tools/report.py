"""`report`: what jaxsparse does to each parameter, and what the weights really hold."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsparse._core.layout_options import LayoutOptions, LayoutSpec, parse_layout
from jaxsparse._core.layouts import Layout
from jaxsparse._core.trees import Arrays, PyTree
from jaxsparse._stages.stage import facts_of, stages_in, weights_of
from jaxsparse._tools.batched import first_replica, runs_of, weights_have_runs
from jaxsparse._tools.inference import densified
from jaxsparse._tools.mx_blocks import coded, find_grid
from jaxsparse._tools.report_table import Report, Row
from jaxsparse._tools.values import dead_outputs, is_nonzero, n_of_m, on_host

_BLOCK_SIZES = (32, 16, 8)  # a grid of larger blocks is also one of 32


def report(
    params: PyTree, opt_state: PyTree = None, *, layout: LayoutSpec = None, axis: int | None = None
) -> Report:
    """A table of the parameters. Print it, or leave it as a notebook cell's last line.

    From the values alone, it counts zeros and dead outputs, and finds N:M patterns and MX grids.

    Args:
      params: the weights.
      opt_state: adds each parameter's rule, target, trainable share and format. A state straight
        from `init` shows what a filter takes. It may be replicated by `pmap`.
      layout: as for `sparsify`. It comes before the layouts of the rules. Where nothing shows a
        weight's inputs and outputs, its dead outputs and its pattern are left out.
      axis: the input axis of the weights that no rule takes.

    Returns:
      The table. Its `rows` hold the figures of every parameter.

    Example:
      >>> import jaxsparse
      >>> params = jaxsparse.prune({"kernel": jnp.array([[1.0, 4.0], [2.0, 3.0]])}, 0.5)
      >>> row = report(params).rows[0]
      >>> row.actual, row.kept, row.dead_outputs
      (0.5, 2, 1)
    """
    weights, facts = weights_of(densified(params)), {}
    if opt_state is not None:
        states = stages_in(opt_state)
        if weights_have_runs(weights, states):
            weights = first_replica(weights, runs_of(states))
        facts = facts_of(first_replica(states, runs_of(states)), weights)

    layouts = _layouts(parse_layout(layout, axis), weights, facts)
    return Report(
        [
            _row(name, on_host(weight), facts.get(name, {}), layouts.get(name))
            for name, weight in weights.items()
            if jnp.issubdtype(weight.dtype, jnp.number) or weight.dtype == bool  # not a PRNG key
        ]
    )


def _layouts(options: LayoutOptions, weights: Arrays, facts: dict[str, Any]) -> dict[str, Layout]:
    """Each matrix's layout: the one given here, or else its rule's, or else a guess."""
    names = [n for n in {*options.default_names(weights), *facts} if weights[n].ndim > 1]
    of_rules = {name: facts[name]["layout"] for name in names if "layout" in facts.get(name, {})}
    layouts = options.resolve([name for name in names if name not in of_rules], weights)
    options.check(layouts, weights)
    guessed = LayoutOptions().resolve(of_rules, weights)
    given = LayoutOptions(options.layout).resolve(of_rules, weights)
    return layouts | of_rules | {n: given[n] for n in of_rules if given[n] != guessed[n]}


def _row(name: str, weight: np.ndarray, facts: dict[str, Any], layout: Layout | None) -> Row:
    size, nonzero = max(weight.size, 1), np.asarray(is_nonzero(weight))
    alive, rule, target = nonzero, "dense", None
    if "mask" in facts:
        mask = on_host(facts["mask"])
        words = [facts.get(key) for key in ("algorithm", "pattern", "distribution")]
        alive, rule = nonzero & mask, f"{facts['rule']}: {' '.join(filter(None, words))}"
        # Where layers differ in level, a parameter's own target is whatever its mask was given.
        uneven = "distribution" in facts or "ignores_level" in facts
        target = (mask.size - np.count_nonzero(mask)) / size if uneven else facts["target"]
    trainable = np.count_nonzero(on_host(facts["trainable"])) if "trainable" in facts else size
    kept, dead, pattern = int(np.count_nonzero(nonzero)), None, None
    if layout is not None and not layout.doubts:
        dead, pattern = int(dead_outputs(alive, layout)), n_of_m(nonzero, layout)
    return Row(
        name=name,
        shape=weight.shape,
        rule=rule,
        target=target,
        actual=(weight.size - kept) / size,
        trainable=trainable / size,
        format=facts.get("format"),
        dead_outputs=dead,
        violations=kept - int(np.count_nonzero(alive)),
        kept=kept,
        pattern=pattern,
        grid=_grid(weight, facts),
    )


def _grid(weight: np.ndarray, facts: dict[str, Any]) -> str | None:
    found = coded(weight, facts["codec"]) if "codec" in facts else None
    found = found or find_grid(weight, _BLOCK_SIZES)
    if found is None:
        return None
    format, size = found.codec.format, found.codec.block_size
    return format if size == 32 else f"{format}/{size}"
