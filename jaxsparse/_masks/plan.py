"""A rule laid over its parameters: their layouts and grids, and how much each one keeps."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsparse._core.default_filter import weight_matrices
from jaxsparse._core.filters import describe, select, share_out
from jaxsparse._core.layout_guess import SIDES, STACK, WINDOW
from jaxsparse._core.layout_options import require_clear
from jaxsparse._core.options import OptionError
from jaxsparse._core.schedules import Scalar
from jaxsparse._core.trees import Arrays
from jaxsparse._masks.rule import Rule
from jaxsparse._numerics.counts import apportion, remaining
from jaxsparse._numerics.patterns import CHANNEL, FAN_IN, Pattern, grid_of


class Terms(NamedTuple):
    """All that the ranking knows of a rule, so that rules with equal terms can share it."""

    pattern: Pattern
    distribution: str
    is_scheduled: bool
    start_is_given: bool
    prefers_kept: bool


class Plan:
    """Everything about a rule that follows from names and shapes."""

    def __init__(self, rule: Rule, names: list[str], weights: Arrays) -> None:
        self.rule, self.names = rule, names
        self.layouts = rule.layout.resolve(names, weights)
        require_clear(self.layouts, _layout_needs(rule))
        self.grids = {
            name: grid_of(name, weights[name].shape, layout, rule.pattern, rule.balance)
            for name, layout in self.layouts.items()
        }

    @property
    def terms(self) -> Terms:
        """How its scores are ranked."""
        rule, is_scheduled = self.rule, self.rule.sparsity.constant is None
        prefers_kept = rule.algorithm.prefers_kept
        return Terms(
            rule.pattern, rule.distribution, is_scheduled, rule.start_is_given, prefers_kept
        )

    @property
    def wider_sides(self) -> dict[str, int]:
        """For each parameter, the larger of its fan-in and its fan-out."""
        return {n: max(layout.size("iew"), layout.size("o")) for n, layout in self.layouts.items()}

    @property
    def largest_count(self) -> int:
        """An upper bound on any count that ranking needs."""
        if self.rule.distribution != "uniform":
            return sum(grid.units for grid in self.grids.values())
        return max(grid.layer_units for grid in self.grids.values())

    def counts(self, level: Scalar) -> dict[str, Any]:
        """For each parameter, the units to keep in each of its ranked groups."""
        if self.rule.distribution == "global":
            return dict.fromkeys(self.names, remaining(self.largest_count, level))
        if self.rule.distribution == "erk":
            return self._erk_counts(level)
        sizes = {grid.size for grid in self.grids.values()}
        by_size = {size: remaining(size, level) for size in sizes}
        return {name: by_size[grid.size] for name, grid in self.grids.items()}

    def _erk_counts(self, level: Scalar) -> dict[str, Any]:
        """Erdős-Rényi-Kernel: density in proportion to sum(dimensions) / product(dimensions)."""
        grids = self.grids.values()
        dimensions = [layout.view[layout.stacked :] for layout in self.layouts.values()]
        densities = np.array([sum(sizes) / math.prod(sizes) for sizes in dimensions])
        groups = [math.prod(grid.groups) for grid in grids]
        if self.rule.pattern == FAN_IN:  # every output keeps the same number, so totals round
            totals = apportion(level, np.array([grid.units for grid in grids]), densities)
            return {n: (totals[i] + groups[i] // 2) // groups[i] for i, n in enumerate(self.names)}
        sizes = np.repeat([grid.size for grid in grids], groups)
        counts = apportion(level, sizes, np.repeat(densities, groups))
        split: Any = np.split if isinstance(counts, np.ndarray) else jnp.split
        parts = split(counts, np.cumsum(groups)[:-1])
        return {n: part.reshape(grid.groups) for n, part, grid in zip(self.names, parts, grids)}


def _layout_needs(rule: Rule) -> set[str]:
    """What a rule's masks depend on, of the things that a guessed layout may leave in doubt."""
    pattern, needs = rule.pattern, set()
    is_lopsided = pattern.block[0] != pattern.block[1] or rule.balance != (1, 1)
    if pattern.ranks_within_outputs or pattern == CHANNEL or is_lopsided:
        needs.add(SIDES)
    if rule.start == "checkerboard":
        needs.add(SIDES)
    if rule.distribution == "erk" or rule.balance[0] > 1:
        needs.add(WINDOW)
    ranks_layers = rule.distribution != "global" and not rule.ignores_level
    if pattern.n_of_m and rule.drop_fraction is None:  # each group of M is ranked alone
        ranks_layers = False
    if ranks_layers or pattern == CHANNEL or pattern.block != (1, 1):
        needs.add(STACK)
    return needs


Plans = dict[int, Plan]  # by the index of the rule


def plans_of(rules: Sequence[Rule], taken: Sequence[list[str]], weights: Arrays) -> Plans:
    """The plan of each rule that masks some of the names that it has taken."""
    return {
        i: Plan(rule, names, weights)
        for i, (rule, names) in enumerate(zip(rules, taken))
        if names and not rule.is_dense
    }


def assign(rules: Sequence[Rule], weights: Arrays) -> list[list[str]]:
    """The names that each rule takes. Refuses a rule that earlier ones leave nothing to do."""
    matched = [select(rule.param_filter, weights, rule.layout) for rule in rules]
    taken = share_out(matched)
    matrices = set(weight_matrices(weights)) if len(rules) > 1 else set()
    for rule, found, own in zip(rules, matched, taken):
        if rule.is_dense and rule.param_filter == ("*",):
            continue
        # A dense `head.*` that is left with the bias alone has lost what it was written for.
        lost = rule.is_dense and matrices.intersection(found) and matrices.isdisjoint(own)
        if found and (lost or not own):
            problem = (
                f"{describe(rule.param_filter)} has no effect: earlier rules shadow the weights "
                "it matches. The first match wins, so move it up or remove it."
            )
            if not callable(rule.param_filter):
                raise OptionError("param_filter", problem)
            warnings.warn(f"param_filter: {problem}", stacklevel=2)  # a catch-all with no rest
    return taken
