"""The arithmetic that holds each weight to its constraints."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsparse._core.trees import Arrays
from jaxsparse._core.xla import unfused
from jaxsparse._stages.interface import Constraint

Constraints = dict[str, dict[int, Constraint]]  # by name, then in order by the stage's place


class Result(NamedTuple):
    """One parameter after a step."""

    weight: jax.Array
    update: jax.Array  # that leads to `weight`
    total: jax.Array  # before pruning and rounding


def constrained(
    weight: jax.Array, update: Any, constraints: Sequence[Constraint], as_update: bool
) -> Result:
    """Applies `update`, which may be None. With `as_update`, the caller will add the result's."""
    residuals = [each.residual for each in constraints if each.residual is not None]
    if update is None:  # arithmetic would flush subnormal weights to zero
        carried = sum(residuals, jnp.zeros_like(weight))
        total, update = jnp.where(carried == 0, weight, weight + carried), jnp.zeros_like(weight)
    else:
        for each in constraints:
            update = each.allow(update)
        total = sum(residuals, weight) + update
    new = total
    for each in constraints:
        new = each.project(new, weight if as_update else None)
        update = each.steer(update, weight)
    new = new.astype(weight.dtype)
    if residuals:  # a narrower difference would leave the grid
        update = new.astype(total.dtype) - weight
    return Result(new, update, total)


def next_residuals(constraints: Constraints, totals: Arrays, weights: Arrays) -> dict[int, Arrays]:
    """What the new `weights` do not hold of the `totals`, for each stage that carries a part."""

    def carriers(name: str) -> list[int]:
        return [place for place, each in constraints[name].items() if each.residual is not None]

    def remainder(name: str, total: jax.Array) -> jax.Array:
        rest = total - weights[name]
        for each in constraints[name].values():
            rest = each.split(rest)[1] if each.residual is None else rest
        return rest

    totals = {name: total for name, total in totals.items() if carriers(name)}
    # Fused with the sum, this would read the old weights after the new ones are written.
    rests = unfused(lambda totals: {n: remainder(n, total) for n, total in totals.items()}, totals)
    residuals: dict[int, Arrays] = {}
    for name, rest in rests.items():
        *earlier, last = carriers(name)
        for place in earlier:
            residuals.setdefault(place, {})[name], rest = constraints[name][place].split(rest)
        residuals.setdefault(last, {})[name] = rest
    return residuals
