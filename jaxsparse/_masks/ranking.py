"""Turning scores into masks, for any pattern and distribution."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core.options import OptionError
from jaxsparse._core.schedules import Scalar
from jaxsparse._core.shape_loops import map_alike
from jaxsparse._masks.layers import Clock
from jaxsparse._masks.plan import Terms
from jaxsparse._numerics.counts import remaining
from jaxsparse._numerics.groups import count, count_both
from jaxsparse._numerics.patterns import UNSTRUCTURED, Grid
from jaxsparse._numerics.topk import order_keys, top

Many = Sequence[jax.Array]

_OUT, _LAST = 0, 1  # the keys of units that are out of the running, and behind every score


class Scored(NamedTuple):
    """One parameter, ready to be ranked."""

    choice: Any  # what the algorithm returned
    active: jax.Array
    newborn: jax.Array  # grown at the last step, and so yet to get a gradient
    target: Any  # how many units each ranked group keeps
    size: Any = None  # of a padded vector: how many of its entries are real


def is_pair(choice: Any) -> bool:
    """Whether an algorithm returned (drop scores, grow scores)."""
    return isinstance(choice, tuple) and len(choice) == 2


def is_mask(choice: Any) -> bool:
    """Whether an algorithm returned a ready mask."""
    return getattr(choice, "dtype", None) == np.bool_


def checked(choice: Any, grid: Grid) -> Any:
    """What an algorithm returned, if it has the parameter's shape."""
    for result in choice if is_pair(choice) else [choice]:
        shape = getattr(result, "shape", type(result).__name__)
        if shape != grid.shape:
            raise OptionError(
                "",
                f"Your update_mask, score or init_method function returned {shape} for a "
                f"parameter of shape {grid.shape}. Return an array of that shape.",
            )
    return choice


class Ranking:
    """Parameters that are ranked together: one, or all of a rule's under `global`.

    Only there does it need the `wider_sides`, each layer's larger of fan-in and fan-out.
    """

    def __init__(
        self,
        terms: Terms,
        grids: Iterable[Grid],
        layers: Sequence[Scored],
        clock: Clock,
        wider_sides: Mapping[str, int] = {},
    ) -> None:
        self.terms, self.grids, self.layers, self.clock = terms, list(grids), layers, clock
        self.wider_sides, self.together = wider_sides, terms.distribution == "global"
        self.active, self.target = self._units([layer.active for layer in layers]), layers[0].target
        self.groups = [
            tuple(range(len(g.split))) if self.together else g.ranked for g in self.grids
        ]
        level, last_level = jnp.float32(clock.level), clock.last_level
        self.level_is_binding = terms.is_scheduled or last_level is None or level > last_level
        if terms.is_scheduled and terms.start_is_given and last_level is not None:
            # A ramp that starts below the given masks leaves them be until it passes them.
            no_growth = jnp.minimum(self.target, count(self.active, self.groups))
            self.target = jnp.where(level >= last_level, no_growth, self.target)

    def masks(self) -> list[jax.Array]:
        """Reads what an algorithm returned: masks, scores, or (drop scores, grow scores)."""
        choices, drop = [layer.choice for layer in self.layers], self.clock.drop
        if is_mask(choices[0]):
            return self._ready_masks(choices)
        if is_pair(choices[0]):
            if drop is None:
                raise OptionError("", "Your function returned a pair, which only dynamic takes.")
            newborn = [layer.newborn for layer in self.layers]
            dropping, growing = (self._keys(scores) for scores in zip(*choices))
            kept = self._drop_and_grow(self._units(newborn), dropping, growing, drop)
        else:
            keys = self._keys(choices)
            if self.terms.prefers_kept:
                keys = _ahead_of_the_rest(self.active, keys)
            kept = top(self._with_every_layer_connected(keys), self.groups, self.target)
        return [grid.spread(units) for grid, units in zip(self.grids, kept)]

    def _drop_and_grow(self, newborn: Many, dropping: Many, growing: Many, drop: Scalar) -> Many:
        """Keeps the best `1 - drop` of the active units, then grows up to the target."""
        order = _first(newborn, _among(self.active, dropping))  # safe until its first gradient
        order = self._with_every_layer_connected(order)
        # Dropping within each small group would round most drop fractions to nothing or to half.
        small_groups = self.terms.pattern.ranks_within_outputs
        groups = [grid.layer_axes for grid in self.grids] if small_groups else self.groups
        active, safe = count_both(self.active, newborn, groups)
        survivors = jnp.maximum(remaining(active, drop), safe)
        if small_groups:
            allowed = top(order, self.groups, self.target)
            kept = list(map(jnp.logical_and, top(order, groups, survivors), allowed))
            survivors = count(kept, self.groups)
        else:
            # A late start at a constant level thins out by `drop` alone, as Cerebras's does.
            capped = jnp.minimum(survivors, self.target)
            survivors = jnp.where(self.level_is_binding, capped, survivors)
            kept = top(order, groups, survivors)

        vacancies = jnp.maximum(self.target - survivors, 0)
        grown = top(_among([~units for units in kept], growing), self.groups, vacancies)
        return list(map(jnp.logical_or, kept, grown))

    def _with_every_layer_connected(self, keys: Many) -> Many:
        """Puts each layer's best units first, since one ranking over all layers may empty one.

        They are as many weights as the layer's wider side, or half its even share if that is less.
        """
        if not self.together:
            return keys
        jobs = {}
        for (name, wider_side), grid, key in zip(self.wider_sides.items(), self.grids, keys):
            most = -(-wider_side // grid.unit_size)
            least = jnp.clip(remaining(grid.layer_units, self.clock.level) // 2, 1, most)
            jobs[name] = grid.layer_axes, (key, least)
        best = map_alike(lambda axes, job: top([job[0]], [axes], job[1])[0], jobs)
        return _first([units & (key > _LAST) for units, key in zip(best.values(), keys)], keys)

    def _units(self, values: Many) -> Many:
        return [grid.pool(value) for grid, value in zip(self.grids, values)]

    def _keys(self, scores: Many) -> Many:
        common = jnp.promote_types(jnp.result_type(*scores), jnp.int8)
        keys = [order_keys(units) for units in self._units([s.astype(common) for s in scores])]
        keys = [jnp.maximum(key, _LAST + 1) for key in keys]
        size = self.layers[0].size
        return keys if size is None else _among([jnp.arange(len(keys[0])) < size], keys)

    def _ready_masks(self, masks: Many) -> list[jax.Array]:
        if self.terms.pattern != UNSTRUCTURED or self.together:
            raise OptionError(
                "",
                f"Your function returned a boolean mask, which cannot be held to pattern "
                f"{self.terms.pattern.text!r} with distribution {self.terms.distribution!r}. "
                "Return scores instead.",
            )
        return list(masks)


def _among(chosen: Many, keys: Many) -> Many:
    """`keys`, with only the `chosen` units in the running."""
    return [jnp.where(units, key, _OUT) for units, key in zip(chosen, keys)]


def _ahead_of_the_rest(chosen: Many, keys: Many) -> Many:
    """`keys`, with all but the `chosen` units tied for last place."""
    return [jnp.where(units, key, jnp.minimum(key, _LAST)) for units, key in zip(chosen, keys)]


def _first(chosen: Many, keys: Many) -> Many:
    """`keys`, with the `chosen` units ahead of all others."""
    highest = keys[0].dtype.type(np.iinfo(keys[0].dtype).max)
    return [jnp.where(units, highest, key) for units, key in zip(chosen, keys)]
