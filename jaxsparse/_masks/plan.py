"""A rule laid over its parameters: their grids, and how much each one keeps."""

import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core.filters import require_floating
from jaxsparse._core.layouts import check_layouts, layout_of
from jaxsparse._core.options import OptionError
from jaxsparse._core.schedules import Scalar
from jaxsparse._core.trees import Arrays, listing
from jaxsparse._masks.rule import Rule
from jaxsparse._numerics.counts import apportion, remaining
from jaxsparse._numerics.patterns import UNSTRUCTURED, grid_of

_UPDATES_FORESEEN = 10_000


class Plan:
    """Everything about a rule that follows from names and shapes."""

    def __init__(self, rule: Rule, names: list[str], weights: Arrays) -> None:
        self.rule, self.names = rule, names
        self.layouts = {n: layout_of(n, weights, rule.axis, rule.stacked_axes) for n in names}
        self.grids = {
            n: grid_of(n, weights[n].shape, self.layouts[n], rule.pattern, rule.balance)
            for n in names
        }

    @property
    def largest_count(self) -> int:
        """An upper bound on any count that ranking needs."""
        if self.rule.distribution != "uniform":
            return sum(grid.units for grid in self.grids.values())
        return max(g.units // max(math.prod(g.split[: g.stacked]), 1) for g in self.grids.values())

    def counts(self, level: Scalar) -> dict[str, Any]:
        """For each parameter, the units to keep in each of its ranked groups."""
        if self.rule.distribution == "global":
            return dict.fromkeys(self.names, remaining(self.largest_count, level))
        if self.rule.distribution == "erk":
            return self._erk_counts(level)
        by_size = {size: remaining(size, level) for size in {g.size for g in self.grids.values()}}
        return {name: by_size[grid.size] for name, grid in self.grids.items()}

    def _erk_counts(self, level: Scalar) -> dict[str, Any]:
        """Erdős-Rényi-Kernel: density in proportion to sum(dimensions) / product(dimensions)."""
        grids = self.grids.values()
        dims = [layout.view[layout.stacked :] for layout in self.layouts.values()]
        repeats = [math.prod(grid.groups) for grid in grids]
        counts = apportion(
            level,
            np.repeat([grid.size for grid in grids], repeats),
            np.repeat([sum(d) / math.prod(d) for d in dims], repeats),
        )
        split: Any = np.split if isinstance(counts, np.ndarray) else jnp.split
        parts = split(counts, np.cumsum(repeats)[:-1])
        return {n: part.reshape(grid.groups) for n, part, grid in zip(self.names, parts, grids)}

    def check(self, weights: Arrays) -> None:
        """Refuses, or warns of, what only the parameters reveal. It runs at `init`."""
        rule = self.rule
        require_floating(self.names, weights)
        plain = (rule.pattern, rule.balance) == (UNSTRUCTURED, (1, 1))
        check_layouts(
            self.layouts,
            uses_axes=not plain or rule.start == "checkerboard",
            ranks=not rule.start_is_given,
        )
        if rule.stacked_axes and all(x.stacked < rule.stacked_axes for x in self.layouts.values()):
            raise OptionError(
                "stacked_axes",
                f"{rule.stacked_axes} leaves no weight matrix in {listing(self.names)}. "
                "Give fewer, or leave it out.",
            )
        if isinstance(rule.start, dict):
            self._check_given_masks(rule.start, weights)
        elif rule.sparsity.peak is not None and not rule.start_is_given:
            counts = self.counts(rule.sparsity.peak)
            emptied = [name for name, count in counts.items() if not np.any(count)]
            _warn_if_emptied(emptied, f"{rule.sparsity.peak:g}")
        if rule.algorithm in ("set", "rigl") and not (rule.starts_sparse() or rule.start_is_given):
            self._check_target_is_reachable()

    def _check_given_masks(self, given: Arrays, weights: Arrays) -> None:
        for name in sorted({*given, *self.names}):
            if name not in weights:
                problem = f"has a mask for {name!r}, but the parameters are {listing(weights)}"
            elif name not in given:
                problem = f"has no mask for {name!r}. Add one, or narrow param_filter"
            elif given[name].shape != weights[name].shape:
                shapes = f"{given[name].shape}, but the parameter's is {weights[name].shape}"
                problem = f"the mask for {name!r} has shape {shapes}. Make them equal"
            elif given[name].dtype != bool and not _is_binary(given[name]):
                problem = f"the mask for {name!r} has values other than 0 and 1. Pass booleans"
            else:
                continue
            raise OptionError("init_method", problem + ".")

    def check_first_masks(self, codes: Arrays) -> None:
        """Under `global`, only the ranking shows which parameters are emptied."""
        if self.rule.distribution == "global" and not isinstance(
            codes[self.names[0]], jax.core.Tracer
        ):
            emptied = [name for name in self.names if not codes[name].any()]
            _warn_if_emptied(emptied, "the global ranking")

    def _check_target_is_reachable(self) -> None:
        """From a dense start, each update removes no more than `drop_fraction` of the weights."""
        rule = self.rule
        if rule.updates.steps is None or rule.drop_fraction is None or rule.pattern.n_of_m:
            return
        steps = sorted({*rule.updates.steps[:_UPDATES_FORESEEN], rule.sparsity.end or 0} - {0})
        with jax.ensure_compile_time_eval():
            rounds = jnp.arange(len(steps))
            drops = jax.vmap(rule.drop_fraction.at)(jnp.array(steps), rounds)
            level = rule.level(jnp.int32(steps[-1]), rounds[-1])
        if isinstance(drops, jax.core.Tracer) or isinstance(level, jax.core.Tracer):
            return
        targets = np.array([np.min(count) for count in self.counts(float(level)).values()])
        together = rule.distribution == "global"
        active = np.array([self.largest_count if together else g.size for g in self.grids.values()])
        for drop in np.asarray(drops, float).round(7):
            active = np.round((1 - drop) * active)
        if stuck := [name for name, over in zip(self.names, active > targets) if over]:
            raise OptionError(
                "update",
                f"{rule.algorithm} starts dense, since step 0 is no update step, and its "
                f"{len(steps)} updates cannot reach sparsity {float(level):g} in {listing(stuck)}. "
                "Start at step 0, update for longer, or raise drop_fraction.",
            )


def _warn_if_emptied(names: list[str], cause: str) -> None:
    if names:
        warnings.warn(
            f"sparsity: {cause} keeps no weight at all of {listing(names)}. Lower the level, or "
            "leave these out with param_filter.",
            stacklevel=2,
        )


def _is_binary(mask: jax.Array) -> bool:
    return not isinstance(mask, jax.core.Tracer) and bool(np.isin(mask, (0, 1)).all())
